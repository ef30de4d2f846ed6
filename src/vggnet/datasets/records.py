"""What files of labels say, in a form that all their formats share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from vggnet.datasets.image_index import ImageIndex
from vggnet.errors import VGGError
from vggnet.images.boxes import Box, Size


@dataclass(frozen=True)
class Reading:
    """Where the images and their files of labels are, and what the user has said about the labels."""

    index: ImageIndex
    source: Path
    """The file or the folder that the user has named."""
    root: Path
    """The folder that holds all the files."""
    task: str | None = None
    label_column: str | Sequence[str] | None = None
    group_column: str | None = None

    @property
    def needs_table(self) -> bool:
        return self.task == "regress" or bool(self.label_column or self.group_column)

    @property
    def label_headings(self) -> list[str]:
        if isinstance(self.label_column, str):
            return [heading for heading in self.label_column.split(",") if heading.strip()]
        return list(self.label_column or ())

    def names_for(self, file: Path, suffix: str = "") -> list[str]:
        """Return what the image may be called that has this file to itself: the file's path, and its endings."""
        parts = file.relative_to(self.root).with_suffix("").parts
        return ["/".join(parts[start:]) + suffix for start in range(len(parts))]


class LabelRecord(NamedTuple):
    """One label of one image, or else its `targets`, as a file states it."""

    file: Path
    names: Sequence[str]
    """What the image may be called, the likeliest first."""
    label: str = ""
    box: Box | None = None
    size: Size | None = None
    line: int = 0
    split: str | None = None
    """The split that its row states."""
    fault: str = ""
    """Why its box cannot be read."""
    targets: Mapping[str, float] | None = None
    """Its numbers, or its labels if it may have several. It is empty for an image that is said to have no object."""
    group: str | None = None
    """Its cell in the column of groups, if the user has named one."""
    is_relative: bool = False
    """Whether its box is in fractions of the image's sides, as YOLO's are."""

    @property
    def location(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else str(self.file)


class FileLabels(NamedTuple):
    """What one file of labels says, or several."""

    records: Sequence[LabelRecord]
    target_names: Sequence[str] = ()
    """The headings of the columns that the records' targets come from, if each has its own."""
    notes: Sequence[str] = ()
    faulty: Sequence[tuple[Path, str]] = ()
    """The files that cannot be read, each with the cause."""
    splits: Mapping[Path, str] = MappingProxyType({})
    """The images' splits, where a description of the data set states them."""


type FileReader = Callable[[Path, Reading], FileLabels]


def read_all(read: FileReader, files: Sequence[Path], reading: Reading, *, per_image: bool = False) -> FileLabels:
    """Return what all these files say. If there is one `per_image`, a faulty file costs only its image."""
    parts, faulty = [], []
    for file in files:
        try:
            parts.append(read(file, reading))
        except VGGError as error:
            if not per_image:
                raise
            faulty.append((file, str(error)))
    target_names = list(dict.fromkeys(name for part in parts for name in part.target_names))
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    return FileLabels([record for part in parts for record in part.records], target_names, notes, faulty)


def parse_pixels(value: object, name: str) -> float:
    """Return a number that has a decimal point or comma. 1,024 is refused, since it could be a fraction or not.

    >>> parse_pixels("15,5", "xmax")
    15.5
    """
    text = str(value).strip()
    with suppress(ValueError):
        if len(text.partition(",")[2]) != 3 and isfinite(result := float(text.replace(",", ".", 1))):
            return result
    raise VGGError(f"{name} is {repr(value) if value else 'missing'}, and must be a number of pixels such as 1024.5")


def parse_size(width: object, height: object) -> Size | None:
    """Return an image's stated size, or None for the 0 that annotation programs write when they do not know it."""
    size = round(parse_pixels(width or 0, "the width")), round(parse_pixels(height or 0, "the height"))
    return size if all(size) else None
