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
from vggnet.text import printable

T = TypeVar("T")

LOG_SECONDS = 5


def show(text: str) -> None:
    with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
        print(text, flush=True)


def complain(message: str) -> None:
    tqdm.write(f"vgg: {printable(message)}", sys.stderr)


def mention(what: str, names: Sequence[object]) -> None:
    if names:
        complain(f"{what}: {len(names):,} ({', '.join(map(str, names[:3]))}{', ...' * (len(names) > 3)})")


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


def progress(pictures: Iterable[T], /, *, total: int) -> Iterator[T]:
    """A bar with the time left; in a log file, a line now and then.

    Pictures arrive in batches, so the rate is right only after a batch's last one.
    """
    if sys.stderr.isatty():
        bar = partial(tqdm, unit=" pictures", leave=False, mininterval=0, miniters=1, smoothing=0)
        yield from bar(pictures, total=total, disable=total < 2)
        return
    start = logged = previous = time.monotonic()
    for done, picture in enumerate(pictures):
        if time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            print(
                tqdm.format_meter(done, total, previous - start, ncols=0, unit=" pictures"), file=sys.stderr, flush=True
            )
        yield picture
        previous = time.monotonic()
