"""Reads COCO's JSON."""

import json
from collections.abc import Iterator
from pathlib import Path

from vggnet.datasets.folders import read_bytes
from vggnet.datasets.records import FileLabels, LabelRecord, Reading, parse_pixels, parse_size
from vggnet.errors import VGGError
from vggnet.images.boxes import Box


def read(file: Path, reading: Reading) -> FileLabels:
    """Return the objects in COCO's JSON, and a record for each image that it lists without any."""
    return FileLabels(list(_records(file)))


def _records(file: Path) -> Iterator[LabelRecord]:
    """Yield the file's records. A crowd has no box, and only shows that its label is present."""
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
