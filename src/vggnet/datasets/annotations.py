"""Matches what files of labels say, whatever their format, with the images of a folder."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from vggnet.datasets.dataset import Annotation, Dataset, Example, with_training_rest
from vggnet.datasets.image_index import ImageIndex
from vggnet.datasets.labels import ONE_OR_SEVERAL, class_names, spelling_notes
from vggnet.datasets.records import FileLabels, LabelRecord
from vggnet.datasets.split_rules import most_held_out, named_split
from vggnet.errors import PictureError, VGGError
from vggnet.images import upright_size
from vggnet.images.boxes import Box, area
from vggnet.utils.text import count_and_examples, in_natural_order

type RecordsByImage = Mapping[Path, list[LabelRecord]]


def build_dataset(
    labels: FileLabels,
    index: ImageIndex,
    by_file: Mapping[Path, str | None],
    listed: Mapping[Path, str],
    task: str | None,
) -> Dataset:
    """Return the data set that the records describe.

    `by_file` has the split in the path of each record's file, and `listed` those in lists of images or of such files.
    """
    has_targets = task in ("multi-label", "regress")
    records = [record for record in labels.records if has_targets or record.targets is None]
    by_image: dict[Path, list[LabelRecord]] = {path: [] for path in index.paths}
    absent: dict[str, None] = {}
    for record, path in _match_images(records, index, by_file):
        if path:
            by_image[path].append(record)
        else:
            absent[record.names[-1]] = None
    if task == "regress":
        dataset = _with_numbers(by_image, labels.target_names)
    elif task == "multi-label":
        dataset = _with_tags(by_image, labels.target_names)
    else:
        dataset = _with_classes({path: _in_pixels(records, path) for path, records in by_image.items()})
    labelled = {example.path for example in dataset.examples}
    # Tags and numbers cannot tell a class's folder from a split's.
    examples = [example._replace(label="") for example in dataset.examples] if has_targets else dataset.examples
    dataset = dataset._replace(
        unlabelled=[path for path in index.paths if path not in labelled],
        absent=list(absent),
        faulty=[*labels.faulty, *dataset.faulty],
        notes=[*labels.notes, *dataset.notes],
        splits=_image_splits(examples, by_image, index, by_file, {**listed, **labels.splits}),
        groups=_groups({path: by_image[path] for path, _ in examples}),
    )
    return with_training_rest(dataset)


def _in_pixels(records: list[LabelRecord], image: Path) -> list[LabelRecord]:
    """Return an image's records, with boxes that are fractions of its sides scaled to its size."""
    if not any(record.is_relative for record in records):
        return records
    try:
        size = upright_size(image)
    except PictureError as error:
        return [record._replace(box=None, fault=f"{image} cannot be read: {error}") for record in records]
    sides = np.tile(size, 2)
    return [
        record._replace(box=Box(*(sides * record.box).round(2).tolist()), size=size) if record.box else record
        for record in records
    ]


def _with_classes(by_image: RecordsByImage) -> Dataset:
    """Return each image's class and boxes. An image with a box that cannot be read keeps only its label."""
    matched = [record for records in by_image.values() for record in records]
    labels = [record.label for record in matched]
    names = class_names(labels)
    faulty = [(record.file, fault) for record in matched if (fault := _fault(record, names))]
    boxed = [record for record in matched if record.box]
    if in_fractions := bool(boxed) and all(max(record.box or ()) <= 2 for record in boxed):
        faulty.append((boxed[0].file, "the boxes are fractions of their images; give them in pixels"))

    examples, annotations = [], {}
    for path, records in by_image.items():
        named = [record._replace(label=names[record.label]) for record in records if record.label in names]
        is_sound = not in_fractions and not any(_fault(record, names) for record in records)
        if is_sound and (annotation := _annotation(named)):
            annotations[path] = annotation
            examples.append(Example(path, annotation.labels[0]))
        elif named:
            examples.append(Example(path, _only_label(named)))
    return Dataset(examples, [], annotations=annotations, faulty=faulty, notes=spelling_notes(labels, names))


def _with_tags(by_image: RecordsByImage, headings: Sequence[str]) -> Dataset:
    """Return the labels that are present in each image, in any of its rows or boxes."""
    stated = {
        path: [tag for record in records for tag in ([record.label] if record.targets is None else record.targets)]
        for path, records in by_image.items()
        if records
    }
    tags = [*headings, *(tag for image_tags in stated.values() for tag in image_tags)]
    names = class_names(tags, are_folders=bool(headings))  # people choose headings too
    target_names = dict.fromkeys([*(names[heading] for heading in headings), *in_natural_order(set(names.values()))])
    order = {name: position for position, name in enumerate(target_names)}
    targets = {
        path: dict.fromkeys(sorted((names[tag] for tag in image_tags), key=order.__getitem__), 1.0)
        for path, image_tags in stated.items()
        if all(tag in names for tag in image_tags)
    }
    notes = spelling_notes(tags, names)
    if negatives := [path.name for path, present in targets.items() if not present]:
        notes.append(f"images read as having none of the labels: {count_and_examples(negatives)}")
    examples = [Example(path, "|".join(present)) for path, present in targets.items()]
    return Dataset(examples, [], notes=notes, targets=targets, target_names=list(order))


def _with_numbers(by_image: RecordsByImage, headings: Sequence[str]) -> Dataset:
    """Return each image's numbers. Rows that disagree about an image are refused."""
    targets: dict[Path, Mapping[str, float]] = {}
    for path, records in by_image.items():
        for record in records:
            if not record.targets:
                continue
            if missing := [heading for heading in headings if heading not in record.targets]:
                raise VGGError(f"{record.file} has no column {missing[0]!r}, as other tables do: head them alike")
            if targets.setdefault(path, record.targets) != record.targets:
                raise VGGError(
                    f"{record.location}: {record.names[-1]} has other numbers in {records[0].location}; keep one row"
                )
    examples = [Example(path, ", ".join(f"{value:g}" for value in row.values())) for path, row in targets.items()]
    return Dataset(examples, [], targets=targets, target_names=headings)


def _groups(by_image: RecordsByImage) -> dict[Path, str]:
    """Return each image's group, if the records have groups. An image with none, or with two, is refused."""
    names = class_names(record.group for records in by_image.values() for record in records if record.group)
    groups = {}
    for path, records in by_image.items():
        if records[0].group is not None:
            stated = sorted({names[record.group] for record in records if record.group in names})
            if len(stated) != 1:
                fault = f"is in two groups, {stated[0]!r} and {stated[1]!r}" if stated else "has no group"
                raise VGGError(f"{records[-1].location}: {path.name} {fault}; give each image exactly one")
            groups[path] = stated[0]
    return groups


def _match_images(
    records: Iterable[LabelRecord], index: ImageIndex, by_file: Mapping[Path, str | None]
) -> list[tuple[LabelRecord, Path | None]]:
    """Return each record with its image, or with None. One split's record never labels a namesake in another.

    It may label another split's image whose name is unique, as when `val` was moved out of `train`. But if more
    names are shared than moved, the splits are numbered alike, and the record's own image is only missing.
    """
    matches, moved, shared_count = [], [], 0
    for record in records:
        split = record.split or by_file[record.file]
        path = _find_image(record, index, split)
        if path and (split := split or named_split(record.file.parent.name)):
            splits = index.splits_with(next(filter(index.find, record.names)), split)
            shared_count += split in splits and len(splits) > 1
            if index.folder_split_of(path) not in (None, split):
                if split not in splits:
                    moved.append((record, path))
                    continue
                path = None
        matches.append((record, path))
    return matches + [(record, None if shared_count > len(moved) else path) for record, path in moved]


def _fault(record: LabelRecord, names: Mapping[str, str]) -> str:
    """Return why a record's box cannot be used, or an empty string."""
    if record.box and record.label not in names:
        return f"a box of {record.names[-1]} has no label, only {record.label!r}"
    return record.fault


def _image_splits(
    examples: list[Example],
    by_image: RecordsByImage,
    index: ImageIndex,
    by_file: Mapping[Path, str | None],
    listed: Mapping[Path, str],
) -> dict[Path, str]:
    """Return each image's split. Rows and lists decide, but cannot move an image from a held-out folder to training."""
    stated, implied = {}, {}
    for path in index.paths:
        records = by_image.get(path, [])
        file_split = most_held_out(by_file[record.file] for record in records)
        row_split = most_held_out([listed.get(path), *(record.split or listed.get(record.file) for record in records)])
        folder_split = index.split_of(path)
        if row_split:
            stated[path] = folder_split if folder_split and row_split == "train" else row_split
        elif split := folder_split if folder_split in ("val", "test") else file_split or folder_split:
            implied[path] = split

    # Splits share their classes, which tells a split's folder from that of the class train, or test_tube.
    if not stated and not implied:
        hinted = {path: split for path in index.paths if (split := index.mentioned_split_of(path))}
        trained = {label for path, label in examples if hinted.get(path) == "train"}
        held_out = {label for path, label in examples if hinted.get(path) in ("val", "test")}
        return hinted if trained & held_out else {}
    inside = {label for path, label in examples if path in implied}
    rest = {label for path, label in examples if path not in implied}
    is_class = rest and inside and inside.isdisjoint(rest) and len(set(implied.values())) == 1
    return stated if is_class else implied | stated


def _find_image(record: LabelRecord, index: ImageIndex, split: str | None) -> Path | None:
    """Return the image that a record names, or None if there is none. A name that fits several is refused."""
    matches = next(filter(None, (index.nearest(name, record.file, split) for name in record.names)), [])
    if len(matches) > 1:
        raise VGGError(
            f"{record.location}: {record.names[-1]} could be {matches[0]} or {matches[1]}; "
            "give its path there, or a folder with only one of them"
        )
    return matches[0] if matches else None


def _annotation(records: list[LabelRecord]) -> Annotation | None:
    """Return the boxes in one image's records, if there are any. Files that disagree are refused."""
    objects_by_file = defaultdict(set)
    for record in records:
        if record.box:
            objects_by_file[record.file].add((record.label, record.box))
    if not objects_by_file:
        return None
    (file, objects), *others = objects_by_file.items()
    for other, other_objects in others:
        if other_objects != objects:
            raise VGGError(f"{file} and {other} give different boxes for {records[0].names[-1]}: keep one")
    labels, boxes = zip(*sorted(objects, key=lambda pair: (-area(np.array(pair[1])), pair)), strict=True)
    return Annotation(file, labels, boxes, next((record.size for record in records if record.size), None))


def _only_label(records: list[LabelRecord]) -> str:
    """Return the label of an image with no usable boxes. Two different ones are refused."""
    first = records[0]
    for record in records:
        if record.label != first.label and not (record.box or record.fault):
            both = f"{record.label!r}, but {first.label!r} on line {first.line}"
            raise VGGError(f"{record.location}: {record.names[-1]} is {both}; {ONE_OR_SEVERAL}")
    return first.label
