"""The errors that a user can fix, and the checks of arguments that raise them.

Each message is one line, with the cause and, where there is one, the fix.
"""

from collections.abc import Collection, Iterable
from math import inf
from numbers import Integral


class VGGError(ValueError):
    """The `ValueError` for a wrong call, name, model or input. The command prints it without a traceback."""


class PictureError(VGGError):
    """The `VGGError` for one image that cannot be used.

    The message gives the cause; whoever reports it adds the image's name.
    """


def check_options(names: Iterable[str], known: Collection[str]) -> None:
    """Raise `VGGError` if any of these option names is not known."""
    if unknown := set(names).difference(known):
        raise VGGError(f"{min(unknown)} is not an option: choose from {', '.join(known)}")


def check_whole(name: str, value: object, minimum: int, maximum: float = inf) -> None:
    """Raise `VGGError` unless `value` is an integer, Python's or NumPy's, within these inclusive limits."""
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        limits = f"of at least {minimum}" if maximum == inf else f"from {minimum} to {maximum}"
        raise VGGError(f"{name} must be a whole number {limits}, not {value!r}")


def check_choice(option: str, choice: str, choices: Collection[str]) -> str:
    """Return `choice` in lower case, or raise `VGGError` if that is not among `choices`."""
    if str(choice).lower() not in choices:
        raise VGGError(f"there is no {option} {choice!r}: choose from {', '.join(choices)}")
    return choice.lower()
