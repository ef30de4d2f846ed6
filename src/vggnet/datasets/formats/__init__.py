"""The formats of labels and boxes: what shows that a file is in each, and its reader.

A table is split by `tables`; `columns` chooses its labels, and `cells` parses them.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vggnet.datasets.folders import SNIFFED_BYTES
from vggnet.datasets.formats import annotators, coco, columns, voc, yolo
from vggnet.datasets.records import FileReader, Reading


class Format(NamedTuple):
    """One way to store boxes."""

    name: str
    suffix: str
    sign: bytes
    """A pattern that shows a file with that suffix to have boxes in this format."""
    read: FileReader
    is_per_image: bool = False
    """Whether each image has a file of its own, with the image's name."""

    def serves(self, reading: Reading) -> bool:
        """Return whether files of boxes can give what is asked. Of the columns, VIA has a choice of labels."""
        return not (replace(reading, label_column=None) if self.read is annotators.read_via else reading).needs_table

    def matches(self, file: Path) -> bool:
        """Return whether a file seems to have boxes in this format."""
        try:
            return file.suffix.lower() == self.suffix and bool(re.search(self.sign, _first_and_last_bytes(file)))
        except OSError:  # its reader will say why
            return self.suffix != ".txt"


VOC = Format("VOC XML", ".xml", rb"<annotation[\s>]", voc.read, is_per_image=True)
COCO = Format("COCO JSON", ".json", rb'"bbox"\s*:\s*\[', coco.read)
TABLE = Format(
    "CSV",
    ".csv",
    rb"""(?imx) \bPredictionString\b
    | ^(?=.*\b(x[ _]?(min|1)?|bbox[ _]?x|left)["\ ]*([,;|\t\r]|$))(?=.*\b(y[ _]?(min|1)?|bbox[ _]?y|top)\b)""",
    columns.read,
)
YOLO = Format("YOLO", ".txt", yolo.SIGN, yolo.read, is_per_image=True)
FORMATS = (
    *(VOC, COCO, TABLE, YOLO),
    Format("CVAT", ".xml", rb"(?s)\A(?=.*<annotations[\s>]).*<(image|track) ", annotators.read_cvat),
    Format("LabelMe", ".json", rb'(?s)\A(?=.*"shapes").*"imagePath"', annotators.read_labelme, is_per_image=True),
    Format("VIA", ".json", rb'"shape_attributes"|"_via_img_metadata"|"vid_list"', annotators.read_via),
    Format("VIA", ".csv", rb"\bregion_shape_attributes\b", annotators.read_via),
)
"""In order of preference, since a set often comes in several."""


def format_of(file: Path) -> Format:
    """Return the format of a file that the user has named. Without a sign of any, its suffix decides."""
    if yolo.is_description(file):
        return YOLO
    fallback = {".xml": VOC, ".json": COCO}.get(file.suffix.lower(), TABLE)
    return next((candidate for candidate in FORMATS if candidate.matches(file)), fallback)


def _first_and_last_bytes(file: Path) -> bytes:
    """Return a file's two ends, which hold a table's heading or COCO's boxes, without the zeros of UTF-16."""
    with file.open("rb") as stream:
        start = stream.read(SNIFFED_BYTES)
        stream.seek(max(len(start), file.stat().st_size - SNIFFED_BYTES))
        return (start + stream.read()).replace(b"\0", b"")
