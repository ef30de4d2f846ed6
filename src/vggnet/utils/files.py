"""Checks of output paths, and atomic writes, in which a failure leaves the old file whole."""

import csv
import io
import os
import platform
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from zlib import crc32

from vggnet.errors import VGGError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = (".png", ".svg", ".pdf")
PICTURE_FORMATS = (*PLOT_FORMATS, ".jpg", ".jpeg")
"""For a figure that is mostly photos, which JPEG suits."""
WEIGHT_FORMATS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar", ".h5", ".hdf5", ".keras", ".caffemodel")
DRAFT_PATTERN = "." + "[0-9a-f]" * 32 + ".*"
"""Matches what `replacing` and `write_tensors` leave if their process is killed."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is complete and on disk."""
    target = path.resolve()
    prefix = f".{crc32(os.fsencode(f'{platform.node()}/{target.name}')):08x}"  # a process id holds on one machine
    draft = target.with_name(f"{prefix}{os.getpid():08x}{uuid4().hex[-16:]}{target.suffix}")
    _remove_abandoned_drafts(target.parent, prefix)
    try:
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode  # some writers make their file private
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except OSError as error:
        raise VGGError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if draft.exists():
            draft.unlink()


def _remove_abandoned_drafts(folder: Path, prefix: str) -> None:
    """Remove the drafts of one file whose processes were killed. They are hidden, and may be as large as a model."""
    for draft in (draft for draft in _drafts_in(folder) if draft.name.startswith(prefix)):
        import psutil

        with suppress(OSError, OverflowError):
            if not psutil.pid_exists(int(draft.name.removeprefix(prefix)[:8], 16)):
                remove(draft)


@cache
def _drafts_in(folder: Path) -> list[Path]:
    """List a folder's drafts once, however many files are then written there."""
    return list(folder.glob(DRAFT_PATTERN))


def remove(path: Path) -> None:
    """Remove a file, or a folder with all that it holds."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def save_figure(
    figure: Figure, path: str | os.PathLike[str], formats: tuple[str, ...] = PLOT_FORMATS, **options: Any
) -> None:
    """Save a figure atomically, in the format that the extension names. `options` go to `savefig`."""
    target = Path(path).expanduser()
    check_suffix(target, *formats)
    content = io.BytesIO()  # Matplotlib's PDF writer fails in its own ways on a full disk
    figure.savefig(content, format=target.suffix[1:].lower(), **options)
    with replacing(target) as draft:
        draft.write_bytes(content.getbuffer())


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write a table atomically, so that a spreadsheet reads it as UTF-8 and runs none of its text as a formula.

    The `columns` are by default the first row's keys.
    """
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            if not number:
                columns = columns or list(row)
                writer.writerow(map(_csv_cell, columns))
            writer.writerow(_csv_cell(row.get(column)) for column in columns)


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.8g}"
    is_formula = isinstance(value, str | Path) and str(value).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def check_suffix(path: Path, *suffixes: str) -> None:
    """Raise `VGGError` unless the path ends in one of these suffixes, in any letter case."""
    if path.suffix.lower() not in suffixes:
        raise VGGError(f"{path} must end in {' or '.join(suffixes)}")


def check_writable(path: Path) -> None:
    """Raise `VGGError` unless a file can be created at this path. Nothing is left behind."""
    try:
        if path.is_dir():
            raise VGGError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise VGGError(f"cannot write {path}: there is no folder {path.parent}")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise VGGError(f"cannot write {path}: {error.strerror}") from error
