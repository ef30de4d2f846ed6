"""What the commands print and write. Results go to stdout; progress and messages to stderr."""

import os
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from vggnet.errors import VGGError
from vggnet.utils.files import check_suffix, check_writable
from vggnet.utils.text import count_and_examples, printable

LOG_SECONDS = 5
MAX_REDRAWS = 2000
"""A progress bar with more items than this is redrawn ten times a second, and not after each."""


@contextmanager
def safe_streams() -> Iterator[None]:
    """Make stdout and stderr take any text, and fail without a traceback, even if they are closed or full."""
    streams = [stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr)]  # noqa: SIM115
    sys.stdout, sys.stderr = streams
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # which Python would meet again as it exits, and report with the status 120
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(text: str) -> None:
    """Print a result on stdout, clear of any progress bar."""
    try:
        bars = sys.modules.get("tqdm") if sys.stdout.isatty() else None  # importing it would cost every run 30 ms
        with bars.tqdm.external_write_mode() if bars else nullcontext():
            print(text, flush=True)
    except BrokenPipeError:  # the reader has seen enough, and Typer ends quietly
        raise
    except OSError as error:
        raise VGGError(f"cannot print the results: {error.strerror}") from error


def say(message: str) -> None:
    """Print a message on stderr, with its control characters spelt out."""
    from tqdm import tqdm

    with suppress(OSError):  # a full log is no reason to lose the work
        tqdm.write(printable(message), sys.stderr)


def warn(message: str) -> None:
    """Print a warning or an error on stderr."""
    say(f"vgg: {message}")


def warn_skipped(what: str, names: Sequence[object]) -> None:
    """Print how many things were skipped, with a few of their names, if there are any."""
    if names:
        warn(f"{what}: {count_and_examples(names)}")


def report_unreadable(failures: Iterable[tuple[object, str]]) -> None:
    """Print each path with the cause of its failure."""
    for path, cause in failures:
        warn(f"{path}: {cause}")


def failure_as_data(path: object, cause: object) -> dict[str, str]:
    """Return the entry that `--json` gives for a file that failed."""
    return {"path": str(path), "error": str(cause)}


def check_output(path: Path | None, overwrite: bool, *suffixes: str) -> None:
    """Refuse an output path that could not be written, before any work is done."""
    if path is None:
        return
    check_suffix(path, *suffixes)
    if path.exists() and not overwrite:
        raise VGGError(f"{path} exists: choose another name, or add --overwrite")
    check_writable(path)


def progress[T](items: Iterable[T], /, *, total: int, unit: str = " images") -> Generator[T]:
    """Yield the items, and show a progress bar; or, if stderr is a log file, a line now and then.

    Images arrive in batches, so the rate is right only after a batch's last one.
    """
    if total < 2:
        yield from items
        return
    from tqdm import tqdm

    if sys.stderr.isatty():
        interval = 0.1 if total > MAX_REDRAWS else 0
        bar = partial(tqdm, unit=unit, leave=False, mininterval=interval, miniters=1, smoothing=0)
        yield from bar(items, total=total)
        return
    start = logged = previous = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            say(tqdm.format_meter(done, total, previous - start, ncols=0, unit=unit))
        yield item
        previous = time.monotonic()
