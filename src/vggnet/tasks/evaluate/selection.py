"""Chooses the images that an evaluation scores, and matches their labels to a model's outputs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vggnet import datasets
from vggnet.datasets import Dataset
from vggnet.datasets.folders import HELD_OUT, data_files
from vggnet.datasets.parts import left_out, relative_names
from vggnet.datasets.split_rules import mentioned_split
from vggnet.errors import VGGError
from vggnet.tasks.classify import Classifier
from vggnet.utils.text import count_and_examples, first_few
from vggnet.weights import Label

type Reader = Callable[[Path, Path], Dataset]
"""Reads the labels of a folder's images from a path."""
type Targets = Mapping[Path, Sequence[int]]

UNNAMED = "value"
"""The heading that a table's only number gets if it has none."""


class Selection(NamedTuple):
    """The images to score, and the truth about them."""

    folder: Path
    dataset: Dataset
    targets: Targets
    """Each image's true outputs, by index: its class, the class of each of its boxes, its labels or its numbers."""


def select(root: Path, source: Path | None, column: str | None, classifier: Classifier) -> Selection:
    """Return what to score in `root`. Labels come from `source`, or else from the folder, as the model's task needs."""
    task, labels = classifier.task.name, classifier.labels
    if not source and not column and not _needs_label_files(root, classifier):
        folder, dataset = _select_by_class_folders(root, labels)
        origin = f"with no --labels, the folders in {folder} are the labels"
        return Selection(folder, dataset, _match_targets(dataset, labels, origin))
    source = source or root

    def select_by(column: str | Sequence[str] | None) -> Selection:
        folder, dataset = _select_by_labels(root, source, partial(datasets.from_labels, task=task, label_column=column))
        if task == "regress":
            dataset = _with_headings(dataset, labels, source, is_chosen=bool(column))
        elif task == "multi-label":
            dataset = _with_note_on_unmentioned(dataset, labels, source)
        return Selection(folder, dataset, _match_targets(dataset, labels, source))

    if task != "classify" and not column:
        with suppress(VGGError):  # the table may have a column for each output, among others
            return select_by(classifier.names)
    return select_by(column)


def trained_on_notes(model: str, root: Path, selection: Selection) -> list[str]:
    """Return a note if these images seem to be those of the model's own run, in a list that is otherwise empty."""
    listing = Path(model).expanduser().parent / HELD_OUT
    if not (Path(model).expanduser().is_file() and listing.is_file()):
        return []
    held_out = {root / name for name in listing.read_text("utf-8", "surrogateescape").splitlines()}
    if not held_out or not held_out < selection.targets.keys():
        return []
    return [
        f"{model} seems to have been trained on most of these images, which flatters it: "
        f"its run's own report scores only the {len(held_out):,} in {HELD_OUT}"
    ]


def _needs_label_files(root: Path, classifier: Classifier) -> bool:
    """Return whether the folder's tables or boxes are to be read, rather than its class folders."""
    if classifier.task.name == "classify":
        return any(member.predicts_boxes for member in classifier.members) and datasets.has_boxes(root)
    has_tables = any(path.suffix.lower() in (".csv", ".tsv") for path in data_files(root))
    return classifier.task.name == "regress" or has_tables or datasets.has_boxes(root)


# Choosing the images


def _select_by_class_folders(root: Path, classes: Sequence[Label]) -> tuple[Path, Dataset]:
    """Return the folder to score and its images. The model's classes settle which folders are classes."""
    splits = datasets.splits(root)
    if splits.keys() == {"train"}:
        raise VGGError(f"{root} has no val or test folder: to score the training images, give {splits['train']}")
    folder = splits.get("val") or splits.get("test", root)
    dataset = datasets.from_folders(folder, partial(datasets.are_among, classes))
    if not dataset.examples:
        raise VGGError(f"no image in {folder} has a label: put them in class folders, or give --labels")
    strays = left_out("being neither a class folder nor an image in one", relative_names(root, dataset.others))
    return folder, _held_out_part(_with_notes(dataset, *strays, *_unsplit_notes(root, splits)), folder)


def _select_by_labels(root: Path, label_path: Path, read: Reader) -> tuple[Path, Dataset]:
    """Return the folder to score and its images: those labelled in `val`, else in `test`, else all that are.

    A file that is not named for the folder to score is matched with the images of every split, as in training, since
    the splits may number their images alike.
    """
    splits = datasets.splits(root)
    split = "val" if "val" in splits else "test"
    if split in splits and (label_path.is_dir() or mentioned_split(label_path.stem) == split):
        with suppress(VGGError):  # the labels may be of other images, or else the error recurs below
            return splits[split], _with_notes(
                _read_labels(splits[split], label_path, read), *_unsplit_notes(root, splits)
            )
    dataset = _read_labels(root, label_path, read)
    if not splits:
        return root, dataset
    paths = [path for path, _ in dataset.examples]
    if all(dataset.splits.get(path, "train") == "train" and path.is_relative_to(splits["train"]) for path in paths):
        raise VGGError(
            f"{label_path} labels only training images: give labels for val or test images or, "
            f"to score the training images, give {splits['train']} as the folder"
        )
    folder = next((folder for folder in splits.values() if all(path.is_relative_to(folder) for path in paths)), root)
    dataset = dataset._replace(unlabelled=[path for path in dataset.unlabelled if path.is_relative_to(folder)])
    return folder, dataset if folder == root else _with_notes(dataset, *_unsplit_notes(root, splits))


def _read_labels(folder: Path, label_path: Path, read: Reader) -> Dataset:
    dataset = read(folder, label_path)  # any that the model lacks are refused later
    if not dataset.examples:
        cause = " ({}: {})".format(*dataset.faulty[0]) if dataset.faulty else ""
        if dataset.absent and not cause:
            cause = ", which is about other images, or by its name or rows another split's: give this folder's labels"
        raise VGGError(f"no image in {folder} has a label in {label_path}{cause}")
    return _held_out_part(dataset, folder)


def _held_out_part(dataset: Dataset, folder: Path) -> Dataset:
    """Return the validation images of a split data set, or else its test images. Return any other set whole."""
    if not dataset.is_split:
        return dataset
    split = "val" if dataset.of_split("val") else "test"
    if not (examples := dataset.of_split(split)):
        raise VGGError(f"some images in {folder} are marked for training, and none as val or test: mark those to score")
    counts = Counter(dataset.splits.get(path, "no split") for path, _ in dataset.examples)
    others = ", ".join(f"{count:,} in {name}" for name, count in counts.items() if name != split)
    return _with_notes(dataset._replace(examples=examples), f"scoring the {split} split, and not {others}")


def _with_notes(dataset: Dataset, *notes: str) -> Dataset:
    return dataset._replace(notes=[*dataset.notes, *notes])


def _unsplit_notes(root: Path, splits: Mapping[str, Path]) -> list[str]:
    unsplit = datasets.outside(root, splits.values()) if splits else []
    return left_out("being in no split", relative_names(root, unsplit))


# Matching the labels


def _match_targets(dataset: Dataset, labels: Sequence[Label], origin: Path | str) -> Targets:
    """Match each image's labels to the model's. An error names `origin`, which is where the labels are from."""
    names = {
        example.path: dataset.targets[example.path] if dataset.targets else example.labels(dataset.annotations)
        for example in dataset.examples
    }
    try:
        indices = datasets.match_labels(chain.from_iterable(names.values()), labels)
    except VGGError as error:
        raise VGGError(f"{origin}: {error}") from None
    return {path: [indices[name] for name in own] for path, own in names.items()}


def _with_headings(dataset: Dataset, labels: Sequence[Label], source: Path, is_chosen: bool) -> Dataset:
    """Return the data set if it has each of a regression model's numbers. One that the user chose may be renamed."""
    names, headings = [label.name for label in labels], dataset.target_names
    if len(names) == len(headings) == 1 and (is_chosen or UNNAMED in (*names, *headings)):
        return dataset._replace(targets={path: {names[0]: row[headings[0]]} for path, row in dataset.targets.items()})
    if not datasets.are_among(labels, headings) or _unmentioned(dataset, labels):
        fix = "choose its column with --label-column" if len(names) == 1 else "give each a column with that heading"
        raise VGGError(f"{source} has {first_few(headings)}, and the model predicts {first_few(names)}: {fix}")
    return dataset


def _with_note_on_unmentioned(dataset: Dataset, labels: Sequence[Label], source: Path) -> Dataset:
    if unmentioned := _unmentioned(dataset, labels):
        note = f"labels that {source} never mentions count as absent from every image"
        return _with_notes(dataset, f"{note}: {count_and_examples(unmentioned)}")
    return dataset


def _unmentioned(dataset: Dataset, labels: Sequence[Label]) -> list[str]:
    """Return the model's labels that the data set does not name."""
    known = dataset.target_names
    if not datasets.are_among(labels, known):  # only then one by one, which is slow with many labels
        known = [name for name in known if datasets.are_among(labels, [name])]
    mentioned = set(datasets.match_labels(known, labels).values())
    return [label.name for index, label in enumerate(labels) if index not in mentioned]
