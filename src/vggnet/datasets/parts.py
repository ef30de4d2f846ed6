"""Divides class folders into the images to train on, to validate on and to leave alone."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vggnet.datasets.dataset import Example
from vggnet.datasets.folders import images_below
from vggnet.datasets.labels import are_among, is_missing, match_labels
from vggnet.datasets.layout import from_folders, outside, splits
from vggnet.errors import VGGError
from vggnet.utils.text import count_and_examples, first_few
from vggnet.weights import Label

MAX_NAMED = 20


class Parts(NamedTuple):
    """The images that training may use."""

    train: list[Example]
    val: list[Example]
    notes: list[str]
    """Lines for the user, on all that is left out."""
    test: list[Path]


def training_parts(folder: Path, *, as_classes: bool = False) -> Parts:
    """Return the training and validation images of class folders. Test images are only listed.

    `as_classes` is the user's word that doubtful folders, such as `null`, are classes.
    """
    folders = splits(folder)
    train_folder = folders.get("train", folder)
    dataset = from_folders(train_folder, as_classes=as_classes)
    train, val = (dataset.of_split("train"), dataset.of_split("val")) if dataset.is_split else (dataset.examples, [])
    classes = sorted({example.label for example in train})
    if len(classes) < 2:
        raise VGGError(
            f"{train_folder} needs images in at least two class folders, and has {len(classes)}: "
            "sort them into a folder for each class, or give a table of their labels with --labels"
        )
    if not as_classes and (name := next(filter(is_missing, classes), None)):
        raise VGGError(
            f"the folder {name!r} in {train_folder} may be a class or hold images with no label: "
            "if a class, add --task classify; otherwise move it away"
        )
    check_trained({example.label for example in val}, classes)

    strays = [*dataset.unlabelled, *dataset.others]
    if (val_folder := folders.get("val")) and any(images_below(val_folder)):
        labels = list(map(Label, classes))
        val_set = from_folders(val_folder, partial(are_among, labels), as_classes=as_classes)
        strays += *val_set.unlabelled, *val_set.others
        names = {example.label for example in val_set.examples}
        if unknown := [name for name in names if name not in classes and not are_among(labels, [name])]:
            raise VGGError(
                f"{train_folder} has no class for the label {min(unknown)!r}, which is a folder in {val_folder}: "
                f"sort its images into the class folders ({first_few(classes)}), "
                f"or give {train_folder} as the folder, to validate on a part of it"
            )
        indices = match_labels(names, labels)
        val += [Example(path, classes[indices[label]]) for path, label in val_set.examples]

    unsplit = outside(folder, folders.values()) if folders else []
    test = sorted(images_below(folders["test"])) if "test" in folders else []
    if dataset.is_split:
        unsplit += [path for path, _ in dataset.of_split(None)]
        test += [path for path, _ in dataset.of_split("test")]
    notes = [
        *dataset.notes,
        *_subfolder_notes(train),
        *left_out("being neither a class folder nor an image in one", relative_names(folder, strays)),
        *left_out("being in no split", relative_names(folder, unsplit)),
        *left_for_testing(len(test)),
    ]
    return Parts(train, val, notes, test)


def _subfolder_notes(examples: list[Example]) -> list[str]:
    """Return a note of the classes that have images in several folders, in a list that is empty if none has."""
    counts = Counter(label for label, _ in {(label, path.parent) for path, label in examples})
    names = sorted(label for label, count in counts.items() if count > 1)
    return [f"classes that join several subfolders: {count_and_examples(names, MAX_NAMED)}"] if names else []


def check_trained(validated: set[str], classes: Collection[str]) -> None:
    """Raise `VGGError` if a validation class is not among the training classes."""
    if unknown := validated.difference(classes):
        raise VGGError(f"the class {min(unknown)!r} is among the validation images, but not the training ones")


def relative_names(folder: Path, paths: Sequence[Path]) -> list[str]:
    """Return the paths as they are shown to the user: from `folder`, with forward slashes."""
    return [path.relative_to(folder).as_posix() for path in paths]


def left_out(reason: str, names: Sequence[str]) -> list[str]:
    """Return a note that counts and names what is left out, in a list that is empty if nothing is."""
    return [f"left out for {reason}: {count_and_examples(names, MAX_NAMED)}"] if names else []


def left_for_testing(count: int) -> list[str]:
    """Return a note of the number of test images, in a list that is empty if there are none."""
    return [f"left for testing: {count:,} images"] if count else []
