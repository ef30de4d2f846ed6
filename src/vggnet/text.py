"""Users' text, made safe to show."""


def printable(text: object) -> str:
    """With its control characters spelt out, so that a file's name cannot command a terminal or break a picture."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
