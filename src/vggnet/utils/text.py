"""Formats users' text, such as file and class names, for terminals and plots."""

import re
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    r"""Return the text with its control characters escaped, so that a file's name cannot command a terminal.

    >>> print(printable("a\tb.jpg"))
    a\tb.jpg
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def drawable(text: str, max_length: int = 28) -> str:
    """Return the text shortened for a plot. Characters that Matplotlib would draw as empty boxes are escaped."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    escaped = "".join(char if font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in printable(text))
    return shortened(escaped, max_length)


def shortened(text: str, max_length: int = 28) -> str:
    """Return the text, or its start and an ellipsis if it is too long."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_number(value: float, digits: int = 5) -> str:
    """Return a number of unknown scale with this many significant digits, or with all those before the point.

    >>> format_number(13.456789), format_number(1234567.8)
    ('13.457', '1234568')
    """
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def first_few(names: Sequence[object], limit: int = 3) -> str:
    """Return the first `limit` names with commas between them, and an ellipsis for any others."""
    return ", ".join(map(str, names if len(names) <= limit else [*names[:limit], "..."]))


def format_count(count: int, noun: str) -> str:
    """Return the count with its noun, which takes an s in the plural."""
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def count_and_examples(names: Sequence[object], limit: int = 3) -> str:
    """Return the number of names, followed by the first few.

    >>> count_and_examples(["ant", "bee", "cat", "dog"])
    '4 (ant, bee, cat, ...)'
    """
    return f"{len(names):,} ({first_few(names, limit)})"


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Return the names sorted, with numbers compared by value.

    >>> in_natural_order(["conv10", "conv2"])
    ['conv2', 'conv10']
    """
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
