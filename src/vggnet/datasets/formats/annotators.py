"""Reads the files of CVAT, LabelMe and the VGG Image Annotator (VIA), with globox for their boxes.

globox is given parsed shapes and never a file, since it would expand XML entities and pass over the shapes that it
does not know in silence. Here an outline gives the box around it, and any other shape is named as a fault.
"""

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import dist
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from vggnet.datasets.folders import read_bytes, read_text, read_xml
from vggnet.datasets.formats.tables import LABEL_HEADINGS
from vggnet.datasets.records import FileLabels, LabelRecord, Reading, parse_pixels, parse_size
from vggnet.datasets.split_rules import named_split
from vggnet.errors import VGGError
from vggnet.images.boxes import Box

MALFORMED = AssertionError, AttributeError, KeyError, RecursionError, TypeError, ValueError, csv.Error
"""What a file's missing or mistyped fields raise, here or in globox, which asserts a box's order."""
UNNAMED = "object"
"""The label of VIA's regions if none has an attribute."""

type Fields = Mapping[str, Any]


def read_cvat(file: Path, reading: Reading) -> FileLabels:
    """Return the shapes and tags in the format `CVAT for images`."""
    records = []
    with _parsing(file, "CVAT"):
        root = read_xml(file)
        if root.find("track") is not None:
            raise VGGError("it has a video's tracks: export the task as CVAT for images, or as COCO")
        for image in root.iterfind("image"):
            size = parse_size(image.get("width"), image.get("height"))
            blank = LabelRecord(file, [image.attrib["name"]], size=size, split=named_split(image.get("subset", "")))
            shapes = [_record(blank, shape.attrib["label"], partial(_cvat_box, shape)) for shape in image]
            records += shapes or [blank._replace(targets={})]
    return FileLabels(records)


def read_labelme(file: Path, reading: Reading) -> FileLabels:
    """Return the shapes in one image's file or, if it has none, the flags that are set."""
    with _parsing("it", "LabelMe"):
        data = json.loads(read_bytes(file))
        names = [*reading.names_for(file, Path(data["imagePath"]).suffix), data["imagePath"]]
        blank = LabelRecord(file, names, size=parse_size(data.get("imageWidth"), data.get("imageHeight")))
        shapes = [_record(blank, shape["label"], partial(_labelme_box, shape)) for shape in data["shapes"]]
        flags = [blank._replace(label=flag) for flag, is_set in (data.get("flags") or {}).items() if is_set]
    return FileLabels(shapes or flags or [blank._replace(targets={})])


def read_via(file: Path, reading: Reading) -> FileLabels:
    """Return the regions in a project or an export of VIA 1 or 2, as JSON or CSV.

    VIA lists every image that was opened, so one without regions may only be unfinished, and gets no record.
    """
    with _parsing(file, "VIA"):
        regions = list(_via_regions(file))
        key = _via_label_key({key for _, region in regions for key in region["region_attributes"]}, reading)
        return FileLabels(
            [
                _record(LabelRecord(file, [name]), label, partial(_via_box, region["shape_attributes"]))
                for name, region in regions
                for label in _via_labels(region["region_attributes"].get(key) if key else UNNAMED)
            ]
        )


@contextmanager
def _parsing(subject: Path | str, program: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise VGGError(f"{subject} cannot be read as {program}'s annotations: {cause}") from error


def _record(blank: LabelRecord, label: str, find_box: Callable[[], Box | None]) -> LabelRecord:
    """Return a shape's record. One whose box cannot be found keeps its label."""
    record = blank._replace(label=label.strip())
    try:
        return record._replace(box=find_box())
    except MALFORMED as error:
        return record._replace(fault=f"{label!r} in {blank.names[-1]} has no box that can be read ({error})")


def _from_globox(program: str, shape: Element | Fields) -> Box:
    """Return the box that globox reads in one of a program's shapes."""
    import globox  # which only these formats need

    try:
        box = getattr(globox.BoundingBox, f"from_{program}")(shape)
    except globox.ParsingError as error:
        raise VGGError("a coordinate is missing or is not a number") from error
    return Box(*map(parse_pixels, box.ltrb, Box._fields, strict=True))


def _ellipse_box(shape: Fields) -> Box:
    x, y, across, down = (parse_pixels(shape.get(key, shape.get("r")), key) for key in ("cx", "cy", "rx", "ry"))
    return Box(x - across, y - down, x + across, y + down)


def _cvat_box(shape: Element) -> Box | None:
    """Return the box of a shape, or None for a tag, which is about the whole image."""
    if float(shape.get("rotation", 0)):
        raise VGGError("it is rotated")
    match shape.tag:
        case "tag":
            return None
        case "box":
            return _from_globox("cvat", shape)
        case "polygon" | "polyline":
            values = [parse_pixels(value, "a point") for value in shape.attrib["points"].replace(";", ",").split(",")]
            return Box.around(values[::2], values[1::2])
        case "ellipse":
            return _ellipse_box(shape.attrib)
    raise VGGError(f"its shape is {shape.tag}; export the task as COCO")


def _labelme_box(shape: Fields) -> Box:
    if shape.get("shape_type") == "circle":
        (x, y), _ = shape["points"]
        return _ellipse_box({"cx": x, "cy": y, "r": dist(*shape["points"])})
    return _from_globox("labelme", shape)


def _via_box(shape: Fields) -> Box:
    if shape.get("theta"):
        raise VGGError("it is rotated")
    match shape["name"]:
        case "rect":
            return _from_globox("via_json", {"shape_attributes": shape, "region_attributes": {"label_id": ""}})
        case "polygon" | "polyline":
            return Box.around(*([parse_pixels(value, axis) for value in shape[f"all_points_{axis}"]] for axis in "xy"))
        case "circle" | "ellipse":
            return _ellipse_box(shape)
    raise VGGError(f"its shape is {shape['name']}")


def _via_regions(file: Path) -> Iterator[tuple[str, Fields]]:
    """Yield each region with its image's name."""
    if file.suffix.lower() == ".csv":
        for row in csv.DictReader(io.StringIO(read_text(file).lstrip("#"), newline=None)):
            if shape := json.loads(row["region_shape_attributes"]):
                attributes = json.loads(row["region_attributes"])
                yield row["filename"], {"shape_attributes": shape, "region_attributes": attributes}
        return
    data = json.loads(read_bytes(file))
    if "project" in data:
        raise VGGError("it is a project of VIA 3: annotate images with VIA 2, or convert it to COCO's JSON")
    for image in data.get("_via_img_metadata", data).values():
        for region in image["regions"].values() if isinstance(image["regions"], dict) else image["regions"]:
            yield image["filename"], region


def _via_label_key(keys: set[str], reading: Reading) -> str | None:
    """Return the regions' attribute that holds their labels, or None if they have no attributes."""
    wanted = reading.label_headings or [key for key in keys if len(keys) == 1 or key.lower() in LABEL_HEADINGS]
    if (keys or wanted) and (len(wanted) != 1 or wanted[0] not in keys):
        raise VGGError(f"choose the labels with --label-column from its regions' attributes: {', '.join(sorted(keys))}")
    return wanted[0] if wanted else None


def _via_labels(value: object) -> list[str]:
    """Return an attribute's text or its ticked options. One that is empty reads as `NA` does."""
    labels = [option for option, is_ticked in value.items() if is_ticked] if isinstance(value, dict) else [value]
    return [str(label) for label in labels if label is not None and str(label).strip()] or ["NA"]
