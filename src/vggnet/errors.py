"""Mistakes that a user can mend. Each message is one line with the cause and, where there is one, the mend."""

from collections.abc import Collection, Iterable


class VGGError(ValueError):
    """A wrong call, name, model or input. The command prints it without a traceback."""


class PictureError(VGGError):
    """One picture cannot be used. The message gives the cause; whoever reports it adds the picture's name."""


def check_options(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := set(given).difference(known):
        raise VGGError(f"{min(unknown)} is not an option: choose from {', '.join(known)}")


def chosen(option: str, choice: str, choices: Collection[str]) -> str:
    """The one of `choices` that is meant, in any letter case."""
    if str(choice).lower() not in choices:
        raise VGGError(f"there is no {option} {choice!r}: choose from {', '.join(choices)}")
    return choice.lower()
