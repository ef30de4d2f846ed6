"""Makes a data set from files of labels or boxes: finds them, and reads Pascal VOC's XML and COCO's JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree

from vggnet.datasets.annotations import FileLabels, LabelRecord, build_dataset, parse_pixels, parse_size
from vggnet.datasets.columns import Reading, table_labels
from vggnet.datasets.dataset import Dataset
from vggnet.datasets.folders import SNIFFED_BYTES, data_files, read_bytes
from vggnet.datasets.image_index import ImageIndex
from vggnet.datasets.split_rules import last_split, listed_splits, mentioned_split
from vggnet.datasets.tables import names_images
from vggnet.errors import VGGError, check_choice
from vggnet.images.boxes import Box
from vggnet.utils.text import count_and_examples
from vggnet.weights.task import TASKS

BOX_PATTERNS = {
    ".xml": re.compile(rb"<annotation[\s>]"),
    ".json": re.compile(rb'"bbox"'),
    ".csv": re.compile(
        rb"""(?imx) \bPredictionString\b
        | ^(?=.*\b(x[ _]?(min|1)?|bbox[ _]?x|left)["\ ]*([,;|\t\r]|$))(?=.*\b(y[ _]?(min|1)?|bbox[ _]?y|top)\b)"""
    ),
}
"""What shows that a file has boxes, by its suffix, in order of preference."""
ROBOFLOW_TABLE = "_classes.csv"


def from_labels(
    folder: Path,
    source: Path,
    *,
    task: str | None = None,
    label_column: str | Sequence[str] | None = None,
    group_column: str | None = None,
) -> Dataset:
    """Return the images in `folder` with their labels from `source`, a file of labels or a folder of such files.

    Under the tasks `multi-label` and `regress` the result has `targets`. Under `classify`, even the cells of a column
    headed `tags` are classes. `label_column` has the headings of the labels' columns, in a list or between commas, and
    `group_column` that of the images' `groups`.
    """
    reading = Reading(task and check_choice("task", task, TASKS), label_column, group_column)
    index = ImageIndex(folder)
    if not source.is_dir():
        return _read([source], source.parent, index, listed_splits(index), reading)
    if not reading.needs_table and (files := _box_files(source, index)):
        listed = listed_splits(index, files, source) or _splits_of_other_formats(source, files, index)
        return _read(files, source, index, listed, reading)
    if files := _tables(source, index, reading):
        return _read(files, source, index, listed_splits(index, (), source), reading)
    where = source if folder == source else f"{source} for {folder}"
    if reading.needs_table or reading.task == "multi-label":
        raise VGGError(f"there is no CSV file that names the images in {where}: give a table with --labels")
    raise VGGError(
        f"there are no VOC XML, COCO JSON or CSV files with boxes in {where}: "
        "give one with --labels, or export your boxes in one of those formats"
    )


def has_boxes(folder: Path) -> bool:
    """Return whether there is a file of boxes anywhere in a folder."""
    return any(any(_sniff(folder, suffix)) for suffix in BOX_PATTERNS)


def _box_files(folder: Path, index: ImageIndex) -> list[Path]:
    """Return the files of boxes in the first format that there is, since a set often comes in several."""
    for suffix in BOX_PATTERNS:
        if files := _of_wanted_split(_sniff(folder, suffix), folder, index):
            return files if suffix == ".xml" else _one_for_each_split(files, folder, "files with boxes")
    return []


def _tables(folder: Path, index: ImageIndex, reading: Reading) -> list[Path]:
    """Return Roboflow's table in each split or, for labels that class folders cannot hold, any that name the images."""
    files = _of_wanted_split(chain(data_files(folder, ".csv"), data_files(folder, ".tsv")), folder, index)
    if named := [file for file in files if file.name == ROBOFLOW_TABLE]:
        return named
    if not reading.needs_table and reading.task != "multi-label":
        return []
    return _one_for_each_split([file for file in files if names_images(file, index)], folder, "tables")


def _of_wanted_split(files: Iterable[Path], folder: Path, index: ImageIndex) -> list[Path]:
    """Return the files below `folder`, less those of other splits if the images are one split of it."""
    wanted = index.split if index.folder != folder else None
    return [file for file in files if not wanted or _file_split(file, folder) in (None, wanted)]


def _one_for_each_split(files: list[Path], folder: Path, kind: str) -> list[Path]:
    """Return the files, or raise `VGGError` if two in one place may be versions of each other."""
    if len({(file.parent, _file_split(file, folder)) for file in files}) < len(files):
        raise VGGError(f"choose with --labels from the {kind}: {count_and_examples(files)}")
    return files


def _splits_of_other_formats(folder: Path, used: list[Path], index: ImageIndex) -> Mapping[Path, str]:
    """Return the splits that files such as train_labels.csv give, if the files in use and the folders give none."""
    is_one_split = index.split and index.folder != folder
    if is_one_split or any(_file_split(file, folder) for file in used) or any(map(index.split_of, index.paths)):
        return {}
    for suffix in (".json", ".csv"):
        files = [file for file in _sniff(folder, suffix) if _file_split(file, folder)]
        if any(_file_split(file, folder) != "train" for file in files):
            return _read(files, folder, index, {}, Reading()).splits
    return {}


def _sniff(folder: Path, suffix: str) -> Iterator[Path]:
    """Yield the files with this suffix that seem to have boxes."""
    for file in data_files(folder, suffix):
        try:
            if BOX_PATTERNS[suffix].search(_first_and_last_bytes(file)):
                yield file
        except OSError:  # its reader will say why
            yield file


def _first_and_last_bytes(file: Path) -> bytes:
    """Return a file's two ends, which hold a table's heading or COCO's boxes, without the zeros of UTF-16."""
    with file.open("rb") as stream:
        start = stream.read(SNIFFED_BYTES)
        stream.seek(max(len(start), file.stat().st_size - SNIFFED_BYTES))
        return (start + stream.read()).replace(b"\0", b"")


def _file_split(file: Path, root: Path) -> str | None:
    """Return the split in a file's folders, or in a name such as instances_val2017.json. XML has its image's name."""
    in_name = None if file.suffix.lower() == ".xml" else mentioned_split(file.stem)
    return in_name or last_split(file.parent.relative_to(root).parts)


def _read(files: list[Path], root: Path, index: ImageIndex, listed: Mapping[Path, str], reading: Reading) -> Dataset:
    """Read files of labels below `root`, each by its suffix. `listed` has the splits from lists."""
    faulty: list[tuple[Path, str]] = []

    def labels_in(file: Path) -> FileLabels:
        if file.suffix.lower() not in (".json", ".xml"):
            return table_labels(file, index, reading)
        if reading.needs_table:
            raise VGGError(f"{file} has no columns of numbers, labels or groups to choose: give a table with --labels")
        if file.suffix.lower() == ".json":
            return FileLabels(list(_coco_records(file)))
        try:
            return FileLabels(_voc_records(file, root))
        except VGGError as error:  # which costs only one image
            faulty.append((file, str(error)))
            return FileLabels([])

    parts = list(map(labels_in, files))
    records = [record for part in parts for record in part.records]
    target_names = list(dict.fromkeys(name for part in parts for name in part.target_names))
    splits = {file: _file_split(file, root) for file in files}
    dataset = build_dataset(FileLabels(records, target_names), index, splits, listed, reading.task)
    return dataset._replace(faulty=[*faulty, *dataset.faulty])


def _voc_records(file: Path, folder: Path) -> list[LabelRecord]:
    """Return the objects in one image's VOC file. There are none in XML of another kind.

    The file's own name counts for more than the one in it, as images are often renamed after they were annotated.
    """
    content = read_bytes(file)
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise VGGError("it declares XML entities, which are not expanded") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise VGGError(f"it is not well-formed XML ({error})") from error
    parts = file.relative_to(folder).with_suffix("").parts
    stated_name = root.findtext("filename", "").strip()
    suffixes = Path(stated_name).suffix, ""  # the extension tells a photo from its mask
    names = [*("/".join(parts[start:]) + suffix for suffix in suffixes for start in range(len(parts))), stated_name]
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    if root.tag != "annotation":
        return []
    names = list(filter(None, names))
    records = []
    for element in root.iterfind("object"):
        if not (label := element.findtext("name", "").strip()):
            raise VGGError("an object has no name")
        box = Box(*(parse_pixels(element.findtext(f"bndbox/{edge}"), edge) for edge in Box._fields))
        records.append(LabelRecord(file, names, label, box, size))
    return records or [LabelRecord(file, names, targets={})]


def _coco_records(file: Path) -> Iterator[LabelRecord]:
    """Yield the objects in COCO's JSON. A crowd has no box, and only shows that its label is present."""
    content = read_bytes(file)
    location = "the file"
    try:
        data = json.loads(content, object_hook=_without_segmentation)
        images = {image["id"]: image for image in data["images"]}
        labels = {category["id"]: str(category["name"] or "").strip() for category in data["categories"]}
        if not all(labels.values()):
            raise VGGError("a category has no name")
        for number, annotation in enumerate(data["annotations"], 1):
            location = f"annotation {number}"
            if not int(annotation.get("iscrowd") or 0):
                image = images[annotation["image_id"]]
                left, top, width, height = (parse_pixels(value, "a value of bbox") for value in annotation["bbox"])
                box = Box(left, top, left + width, top + height)
                size = parse_size(image.get("width"), image.get("height"))
                yield LabelRecord(file, [str(image["file_name"])], labels[annotation["category_id"]], box, size)
            else:
                crowded = [str(images[annotation["image_id"]]["file_name"])]
                yield LabelRecord(file, crowded, targets={labels[annotation["category_id"]]: 1.0})
        location = "an image"
        annotated = {annotation["image_id"] for annotation in data["annotations"]}
        for key in images.keys() - annotated if annotated else ():
            yield LabelRecord(file, [str(images[key]["file_name"])], targets={})
    except KeyError as error:
        raise VGGError(f"{file} is not in COCO's format: {location} needs {error}, which is missing") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise VGGError(f"{file} is not in COCO's format: {location} is faulty ({error})") from error


def _without_segmentation(fields: dict[str, object]) -> dict[str, object]:
    """Drop an object's outline as it is parsed. Outlines are most of a file, and would take gigabytes."""
    fields.pop("segmentation", None)
    return fields
