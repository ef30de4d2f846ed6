"""Results go to stdout; progress and messages to stderr."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from vggnet.errors import VGGError
from vggnet.files import check_suffix, check_writable
from vggnet.text import printable, some

T = TypeVar("T")

LOG_SECONDS = 5
MOST_REDRAWS = 2000


def show(text: str) -> None:
    with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
        print(text, flush=True)


def say(message: str) -> None:
    tqdm.write(printable(message), sys.stderr)


def complain(message: str) -> None:
    say(f"vgg: {message}")


def mention(what: str, names: Sequence[object]) -> None:
    if names:
        complain(f"{what}: {some(names)}")


def report_unreadable(failures: Iterable[tuple[object, str]]) -> None:
    for picture, cause in failures:
        complain(f"{picture}: {cause}")


def failure_as_data(picture: object, cause: object) -> dict[str, str]:
    return {"path": str(picture), "error": str(cause)}


def check_output(path: Path | None, overwrite: bool, *suffixes: str) -> None:
    """Refuse now what could not be written once the work is done."""
    if path is None:
        return
    check_suffix(path, *suffixes)
    if path.exists() and not overwrite:
        raise VGGError(f"{path} exists: choose another name, or add --overwrite")
    check_writable(path)


def progress(items: Iterable[T], /, *, total: int, unit: str = " pictures") -> Iterator[T]:
    """A bar with the time left; in a log file, a line now and then.

    Pictures arrive in batches, so the rate is right only after a batch's last one.
    """
    if sys.stderr.isatty():
        bar = partial(tqdm, unit=unit, leave=False, mininterval=0.1 * (total > MOST_REDRAWS), miniters=1, smoothing=0)
        yield from bar(items, total=total, disable=total < 2)
        return
    start = logged = previous = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            print(tqdm.format_meter(done, total, previous - start, ncols=0, unit=unit), file=sys.stderr, flush=True)
        yield item
        previous = time.monotonic()
