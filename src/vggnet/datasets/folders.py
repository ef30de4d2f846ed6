"""Lists and reads the files of a data folder. Every search goes through `data_files`."""

from collections.abc import Collection, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from vggnet.errors import VGGError
from vggnet.images.discovery import is_image, select_images, walk

MAX_LABEL_FILE_BYTES = 1_000_000_000
SNIFFED_BYTES = 100_000
"""How much of a file is searched for signs of its format."""

RECIPE = "recipe.toml"
"""The file that marks a training run's folder."""
RUN_RECORDS = CURVES, HISTORY, HELD_OUT = "curves.png", "history.csv", "held_out.txt"
"""The files of a run that would pass for an image, a table and a list of test images."""
REPORT_PAGE = "report.html"
"""The file that marks the folder of an evaluation's report."""
REPORT_FILES = (
    REPORT_PAGE,
    "per_class.csv",
    "roc.png",
    "precision_recall.png",
    "reliability.png",
    "confusion.png",
    "predicted_against_true.png",
    "mistakes.png",
)


def data_files(folder: Path, suffix: str | None = None, *, skip: Collection[Path] = ()) -> Iterator[Path]:
    """Yield what `walk` does, or only the files with this suffix, but none of a report or of a training run's records.

    A run's folder may lie anywhere in a data folder, or be that folder, as after `vgg train . --out .`.
    """
    for path in walk(folder, skip):
        is_wanted = suffix is None or (path.suffix.lower() == suffix and path.is_file())
        is_report = path.name in REPORT_FILES and (path.parent / REPORT_PAGE).exists()
        if is_wanted and not is_report and not (path.name in RUN_RECORDS and is_run_folder(path.parent)):
            yield path


def is_run_folder(folder: Path) -> bool:
    """Return whether a training run has written to this folder."""
    return (folder / RECIPE).exists()


def images_below(folder: Path) -> Iterator[Path]:
    """Yield a folder's images lazily, with no warning of unsupported formats."""
    return filter(is_image, data_files(folder))


def list_images(folder: Path) -> list[Path]:
    """Return a folder's images in order of name, or raise `VGGError` if it has none."""
    require_images(folder)
    return select_images(data_files(folder))


def require_images(folder: Path) -> None:
    """Raise `VGGError` unless this is a folder with an image somewhere below it."""
    require_folder(folder)
    if all(path == folder for path in images_below(folder)):
        select_images(data_files(folder))  # for its warning of unsupported formats
        raise VGGError(f"there are no images to be read in {folder}")


def require_folder(folder: Path) -> None:
    """Raise `VGGError` unless this is a folder."""
    if not folder.is_dir():
        raise VGGError(f"{folder} is not a folder")


def read_bytes(file: Path) -> bytes:
    """Return the content of a file of labels, or raise `VGGError`."""
    try:
        if file.stat().st_size > MAX_LABEL_FILE_BYTES:
            raise VGGError(f"{file} is too large for a file of labels: the limit is {MAX_LABEL_FILE_BYTES:,} bytes")
        return file.read_bytes()
    except OSError as error:
        raise VGGError(f"cannot read {file}: {error.strerror}") from error


def read_xml(file: Path) -> Element:
    """Return the root of an XML file, or raise `VGGError`. Entities are never expanded."""
    content = read_bytes(file)
    try:
        return ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise VGGError("it declares XML entities, which are not expanded") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise VGGError(f"it is not well-formed XML ({error})") from error


def read_text(file: Path) -> str:
    """Return the text of a UTF-8 file of labels, or raise `VGGError`."""
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise VGGError(
            f"{file} is not UTF-8 text: save it as UTF-8 (in Excel, with the file type CSV UTF-8)"
        ) from error
