"""Reads YOLO's text files, in Ultralytics's layout and in darknet's.

Each image has a file with a line for each object: the class's number, then the box's centre and size as fractions of
the image's sides. Another file names the classes.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vggnet.datasets.folders import data_files, read_text
from vggnet.datasets.image_index import VOC_PHOTOS, ImageIndex
from vggnet.datasets.records import FileLabels, LabelRecord, Reading, read_all
from vggnet.datasets.split_rules import SPLITS, images_on_line
from vggnet.errors import VGGError
from vggnet.images.boxes import Box
from vggnet.utils.text import count_and_examples

SIGN = rb"(?m)^(\xef\xbb\xbf)?[ \t]*\d+(\.0+)?(?=.*\d[.,]\d)([ \t]+-?[01]?([.,]\d+)?(?<=\d)(e-\d+)?){4}(\s|\Z)"
NAME_FILES = "*.yaml", "*.yml", "*.names", "classes.txt", "_darknet.labels", "labels.txt"
"""In order of preference."""
DESCRIPTIONS = ".yaml", ".yml", ".names", ".data", ".labels"
"""The suffixes of the files that stand for a whole data set."""
LEVELS_ABOVE = 2
"""How far above the user's folder the names may be, as for `labels/val`."""
MAX_FRACTION = 2


class Description(NamedTuple):
    """A file that names the classes, and the rest of its settings if it is Ultralytics's."""

    file: Path
    names: dict[int, str]
    settings: Mapping[str, Any]


def is_description(file: Path) -> bool:
    """Return whether a file that the user has named stands for the YOLO files around it."""
    return file.suffix.lower() in DESCRIPTIONS or file.name.lower() == "classes.txt"


def with_neighbours(files: list[Path], reading: Reading) -> list[Path]:
    """Return these files and the other images' files beside them, which are empty or faulty."""
    folders = {file.parent for file in files}
    others = (file for file in data_files(reading.root, ".txt") if file.parent in folders)
    return sorted({*files, *(file for file in others if reading.index.find(file.stem))})


def read_data_set(files: Sequence[Path], reading: Reading) -> FileLabels:
    """Return the objects in these files. The user's file names their classes, or else the one nearest to each."""
    chosen = _description(reading.source) if is_description(reading.source) else None
    by_folder = {
        folder: chosen or _nearest_description(folder, reading.root) for folder in {file.parent for file in files}
    }
    labels = read_all(lambda file, _: read(file, reading, by_folder[file.parent]), files, reading, per_image=True)
    splits: dict[Path, str] = {}
    for description in {one.file: one for one in by_folder.values() if one}.values():
        splits |= _stated_splits(description, reading.index)
    return labels._replace(splits=splits)


def read(file: Path, reading: Reading, description: Description | None = None) -> FileLabels:
    """Return the objects in one image's file. An empty file says that there are none."""
    names = reading.names_for(file)
    mirrored = [re.sub(r"(?i)(.*)\blabels(?=/)", rf"\1{folder}", names[0]) for folder in ("images", VOC_PHOTOS)]
    names = [*mirrored, *names]
    records = []
    for line, text in enumerate(read_text(file).splitlines(), 1):
        if text.strip():
            label, box = _object(text, line, description)
            records.append(LabelRecord(file, names, label, box, line=line, is_relative=True))
    notes = [] if description else ["classes are numbered, since no data.yaml, classes.txt or obj.names names them"]
    return FileLabels(records or [LabelRecord(file, names, targets={})], notes=notes)


def _object(text: str, line: int, description: Description | None) -> tuple[str, Box]:
    """Return a line's class and box. An outline gives the box around it; a confidence or key points are passed over."""
    try:
        number, *values = map(float, text.replace(",", ".").split())
    except ValueError:
        number, values = -1, []
    if len(values) < 4 or number < 0 or not number.is_integer():
        raise VGGError(f"line {line} is not a class's number and a box, such as 0 0.5 0.5 0.2 0.1")
    is_outline = len(values) > 5 and len(values) % 2 == 0 and not (description and "kpt_shape" in description.settings)
    if not all(abs(value) < MAX_FRACTION for value in (values if is_outline else values[:4])):
        raise VGGError(f"line {line} has values that are not fractions of the image's sides")
    x, y, width, height = values[:4]
    box = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    if description and number not in description.names:
        raise VGGError(f"line {line} has the class {number:g}, which {description.file} does not name (the first is 0)")
    label = description.names[int(number)] if description else f"{number:.0f}"
    return label, Box.around(values[::2], values[1::2]) if is_outline else box


def _nearest_description(folder: Path, root: Path) -> Description | None:
    """Return the nearest file that names the classes. Two in one folder must agree."""
    start = Path(os.path.normpath(folder.absolute()))
    for above in (start, *start.parents)[: len(folder.relative_to(root).parts) + LEVELS_ABOVE + 1]:
        files = [file for pattern in NAME_FILES for file in sorted(above.glob(pattern, case_sensitive=False))]
        if found := list(filter(None, (_description(file) for file in files if not file.name.startswith(".")))):
            if any(other.names != found[0].names for other in found):
                listed = count_and_examples([other.file for other in found])
                raise VGGError(f"choose with --labels from the files that name the classes differently: {listed}")
            return found[0]
    return None


def _description(file: Path) -> Description | None:
    """Return the names of the classes in a file, or None if it has none."""
    if file.suffix.lower() == ".data":  # darknet's paths start at its own folder, so the names are searched for
        return None
    text = read_text(file)
    if file.suffix.lower() not in (".yaml", ".yml"):
        names = {number: line.strip() for number, line in enumerate(text.splitlines()) if line.strip()}
        return Description(file, names, {}) if names else None
    if "names" not in text:
        return None
    import yaml

    try:
        settings = yaml.load(text, yaml.BaseLoader)  # which makes only text, so that the class `no` is not False
        if (listed := settings.get("names")) is None:
            return None
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        return Description(file, {int(number): name.strip() for number, name in pairs}, settings)
    except (yaml.YAMLError, RecursionError, AttributeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise VGGError(f"{file} does not list the classes, as in names: [cat, dog] ({cause})") from error


def _stated_splits(description: Description, index: ImageIndex) -> dict[Path, str]:
    """Return the images' splits in a data.yaml. One that covers an earlier one, as `val` may `train`, is none."""
    splits: dict[Path, str] = {}
    seen: list[set[Path]] = []
    for split in SPLITS:
        images = set(_images_in(description, split, index))
        if images and not any(earlier <= images for earlier in seen):
            splits |= dict.fromkeys(images, split)
            seen.append(images)
    return splits


def _images_in(description: Description, split: str, index: ImageIndex) -> Iterator[Path]:
    """Yield the images in a split's folders or lists. A path may begin with folders of another machine."""
    entries = description.settings.get(split) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        parts = [part for part in re.split(r"[/\\]", str(entry)) if part not in ("", ".", "..")]
        endings = (description.file.parent.joinpath(*parts[start:]) for start in range(len(parts)))
        if not (path := next(filter(os.path.exists, endings), None)):
            continue
        if path.is_dir():
            folder = path.resolve()
            parents = {image.parent for image in index.paths}
            inside = {parent for parent in parents if parent.resolve().is_relative_to(folder)}
            yield from (image for image in index.paths if image.parent in inside)
        else:
            for line in filter(None, map(str.strip, read_text(path).splitlines())):
                yield from images_on_line(line, path, split, index)
