"""The split of a folder's images into training and validation sets."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from vggnet import datasets
from vggnet.datasets import Annotation, Example
from vggnet.datasets.labels import check_cells, check_spellings
from vggnet.datasets.parts import check_trained, left_for_testing, left_out, relative_names
from vggnet.errors import VGGError
from vggnet.training.settings import Recipe

MAX_HELD_OUT_PER_CLASS = 200


@dataclass(frozen=True)
class TrainingData:
    """The classes, and the examples to train and to validate on."""

    folder: Path
    classes: list[str]
    train: list[Example]
    val: list[Example]
    notes: list[str]
    """Lines that tell the user what has been left out."""
    held_out: bool = False
    """Whether `val` was taken from the training images."""
    labelled_by_file: bool = False
    annotations: Mapping[Path, Annotation] = field(default_factory=dict)
    """Every example's boxes if the recipe localises, and otherwise empty."""
    faulty: Sequence[tuple[Path, str]] = ()
    """The annotations that cannot be used, each with its cause."""

    @classmethod
    def find(cls, folder: Path, labels: Path | None, recipe: Recipe) -> Self:
        """List the examples in class folders or in `labels`. Without a validation set, hold some of them out."""
        if labels or recipe.localises:
            data = cls._from_labels(folder, labels or folder, recipe)
        else:
            train, val, notes = datasets.training_parts(folder, as_classes=recipe.labels_are_classes)
            data = cls(folder, sorted({example.label for example in train}), train, val, notes)
        return data if data.val or not recipe.holdout else data._hold_out(recipe.holdout, recipe.seed)

    @classmethod
    def _from_labels(cls, folder: Path, source: Path, recipe: Recipe) -> Self:
        """List the examples that a table or files of boxes name."""
        needs_boxes = recipe.localises
        dataset = datasets.from_labels(folder, source, task=recipe.task)
        is_split = dataset.is_split or len(set(dataset.splits.values())) > 1  # the labels may cover only one split
        train, val = (dataset.of_split("train"), dataset.of_split("val")) if is_split else (dataset.examples, [])
        data = cls(folder, classes=[], train=train, val=val, notes=[], labelled_by_file=True)
        if needs_boxes:
            train = [example for example in train if example.path in dataset.annotations]
            val = [example for example in val if example.path in dataset.annotations]
            data = replace(data, train=train, val=val, annotations=dataset.annotations, faulty=dataset.faulty)

        classes = sorted(data._labels(train))
        if len(classes) < (1 if needs_boxes else 2):
            cause = "; {}: {}".format(*dataset.faulty[0]) if dataset.faulty else ""
            expected = "boxes" if needs_boxes else "two classes"
            raise VGGError(f"{source} does not give {expected} for the training images in {folder}{cause}")
        if not recipe.labels_are_classes:
            check_spellings(classes, source)
            if not dataset.annotations and not needs_boxes:
                check_cells((example.label for example in dataset.examples), source)
        check_trained(data._labels(val), classes)

        paths = {*dataset.unlabelled, *(example.path for example in dataset.examples)}
        test = {path for path in paths if dataset.splits.get(path) == "test"} if is_split else set()
        unsplit = {example.path for example in dataset.of_split(None)} if is_split else set()
        unlabelled = paths - {example.path for example in train + val} - test - unsplit
        notes = [
            *dataset.notes,
            *left_out(f"having no {'box' if needs_boxes else 'label'}", relative_names(folder, sorted(unlabelled))),
            *left_out("being in no split", relative_names(folder, sorted(unsplit))),
            *left_out("being named but not there", dataset.absent),
            *left_for_testing(len(test)),
        ]
        return replace(data, classes=classes, notes=notes)

    @cached_property
    def class_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.classes)}

    @property
    def summary(self) -> str:
        """A line with the numbers of classes and images."""
        classes = "1 class" if len(self.classes) == 1 else f"{len(self.classes):,} classes"
        val = f"{len(self.val):,}" if self.val else "none"
        if self.val and self.held_out:
            val += " held out"
        counts = datasets.class_counts(label for example in self.train for label in self._labels([example]))
        return f"{classes}: {len(self.train):,} images to train on, and {val} to validate on; by class, {counts}"

    def relative_name(self, path: Path) -> str:
        """Return an image's name within the folder, which is the same on every machine."""
        return path.relative_to(self.folder).as_posix()

    def without(self, names: Collection[str]) -> Self:
        """Return the data less the images of these relative names. Refuse to leave a class empty."""
        if not names:
            return self
        train = [example for example in self.train if self.relative_name(example.path) not in names]
        val = [example for example in self.val if self.relative_name(example.path) not in names]
        remaining = self._labels(train)
        if self.annotations and remaining:  # a class may be no more than a slip in one flawed file
            val = [example for example in val if self._labels([example]) <= remaining]
            return replace(self, classes=sorted(remaining), train=train, val=val)
        if empty := set(self.classes) - remaining:
            raise VGGError(f"the class {min(empty)!r} has no readable image to train on: add some, or remove it")
        return replace(self, train=train, val=val)

    def fingerprint(self) -> str:
        """Hash the files' names and lengths, which survive a copy to another machine, and their labels and boxes."""
        digest = hashlib.sha256()
        for path, label in sorted(self.train + self.val, key=lambda example: str(example.path)):
            digest.update(os.fsencode(self.relative_name(path)))
            if self.labelled_by_file:
                digest.update(ascii((label, self.annotations.get(path, ())[1:])).encode())
            with suppress(OSError):
                digest.update(b"\0%d\0" % path.stat().st_size)
        return digest.hexdigest()

    def _labels(self, examples: list[Example]) -> set[str]:
        return {label for example in examples for label in example.labels(self.annotations)}

    def _hold_out(self, fraction: float, seed: int) -> Self:
        """Move that fraction of each class to the validation set. Every class keeps an image to train on."""
        generator = np.random.default_rng(seed)
        val = set()
        for members in group_by_class(self.train):
            count = min(max(1, round(fraction * len(members))), len(members) - 1, MAX_HELD_OUT_PER_CLASS)
            val |= {members[index] for index in generator.permutation(len(members))[:count]}
        # With boxes an image has several labels, and a class of small objects may be in the chosen images alone.
        lost = set(self.classes) - self._labels([example for example in self.train if example not in val])
        val = {example for example in val if lost.isdisjoint(self._labels([example]))}
        train = [example for example in self.train if example not in val]
        return replace(self, train=train, val=sorted(val), held_out=bool(val))


def group_by_class(examples: list[Example]) -> list[list[Example]]:
    """Return the examples of each class, in their order."""
    groups = defaultdict(list)
    for example in examples:
        groups[example.label].append(example)
    return list(groups.values())


def split_in_halves(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split each class in the middle, so that neighbouring files, which are often near copies, stay together."""
    first: list[Example] = []
    second: list[Example] = []
    for members in group_by_class(examples):
        middle = len(members) // 2 if len(first) > len(second) else (len(members) + 1) // 2
        first += members[:middle]
        second += members[middle:]
    return first, second
