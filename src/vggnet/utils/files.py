"""Checks of output paths, and atomic writes, in which a failure leaves the old file whole."""

import csv
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from vggnet.errors import VGGError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = (".png", ".svg", ".pdf")
WEIGHT_FORMATS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar", ".h5", ".hdf5", ".keras", ".caffemodel")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is complete and on disk."""
    target = path.resolve()
    draft = target.with_name(f".{uuid4().hex}{target.suffix}")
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


def save_figure(figure: Figure, path: str | os.PathLike[str], **options: Any) -> None:
    """Save a figure atomically, in the format that the extension names. `options` go to `savefig`."""
    target = Path(path).expanduser()
    check_suffix(target, *PLOT_FORMATS)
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
