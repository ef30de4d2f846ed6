"""Results go to stdout; progress and messages to stderr."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

SHORT_RUN = 32


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that a file's name cannot command the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def show(text: str) -> None:
    with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
        print(text, flush=True)


def complain(message: str) -> None:
    tqdm.write(f"vgg: {printable(message)}", sys.stderr)


def progress(pictures: Iterable[T], total: int) -> Iterator[T]:
    """A bar with the time left. In a log file it is drawn rarely."""
    interval = 0.2 if sys.stderr.isatty() else 10
    yield from tqdm(
        pictures,
        total=total,
        unit=" pictures",
        disable=total <= SHORT_RUN,
        leave=False,
        mininterval=interval,
        smoothing=0,
    )
