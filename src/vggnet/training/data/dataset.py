"""The images of a run, with their labels, and their split into training and validation sets."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vggnet import datasets
from vggnet.datasets import Annotation, Dataset, Example
from vggnet.datasets.labels import check_cells, check_spellings
from vggnet.datasets.parts import MAX_NAMED, check_trained, left_for_testing, left_out, relative_names
from vggnet.errors import VGGError
from vggnet.training.data import splits
from vggnet.training.settings import Recipe
from vggnet.utils.text import count_and_examples, first_few
from vggnet.weights import Floats

REGRESSION_STRATA = 4
"""Numbers are split evenly within each of this many quantiles."""


@dataclass(frozen=True)
class TrainingData:
    """The names of the outputs, and the examples to train and to validate on."""

    folder: Path
    classes: list[str]
    """The classes, the labels of a multi-label task, or the names of the numbers to regress."""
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
    task: str = "classify"
    values: Mapping[Path, Mapping[str, float]] = field(default_factory=dict)
    """Every example's flags or numbers, by their names, unless the task is `classify`."""
    groups: Mapping[Path, str] = field(default_factory=dict)
    """The examples of a group are never on both sides of a split."""
    test: Sequence[Path] = ()
    """The images that are left for testing. They are read only to find copies of the training images."""

    @classmethod
    def find(cls, folder: Path, labels: Path | None, recipe: Recipe) -> Self:
        """List the examples in class folders or in `labels`."""
        needs_file = recipe.localises or not recipe.predicts_classes or recipe.label_column or recipe.group_column
        if not (labels or needs_file):
            train, val, notes, test = datasets.training_parts(folder, as_classes=recipe.labels_are_classes)
            return cls(folder, sorted({example.label for example in train}), train, val, notes, test=test)
        source = labels or folder
        dataset = datasets.from_labels(
            folder, source, task=recipe.task, label_column=recipe.label_column, group_column=recipe.group_column
        )
        data = cls.from_dataset(dataset, folder, source, recipe)
        if recipe.task is None:
            check_spellings(data.classes, source)
            if not dataset.annotations and not recipe.localises:
                check_cells((example.label for example in dataset.examples), source)
        return data

    @classmethod
    def from_dataset(cls, dataset: Dataset, folder: Path, source: Path | str, recipe: Recipe) -> Self:
        """Take the labelled images of a table, of files of boxes or of a PyTorch data set, which `source` names."""
        needs_boxes, task = recipe.localises, recipe.task or "classify"
        is_split = dataset.is_split or len(set(dataset.splits.values())) > 1  # the labels may cover only one split
        train, val = (dataset.of_split("train"), dataset.of_split("val")) if is_split else (dataset.examples, [])
        data = cls(folder, [], train, val, [], labelled_by_file=True, task=task, values=dataset.targets)
        if needs_boxes:
            train = [example for example in train if example.path in dataset.annotations]
            val = [example for example in val if example.path in dataset.annotations]
            data = replace(data, train=train, val=val, annotations=dataset.annotations, faulty=dataset.faulty)

        classes = sorted(data._labels(train)) if task == "classify" else list(dataset.target_names)
        if len(train) < 2 - needs_boxes or len(classes) < (2 if task == "classify" and not needs_boxes else 1):
            cause = "; {}: {}".format(*dataset.faulty[0]) if dataset.faulty else ""
            expected = "boxes" if needs_boxes else "two classes" if task == "classify" else "labels"
            raise VGGError(f"{source} does not give {expected} for the training images in {folder}{cause}")
        if task == "classify":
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
        _check_groups(dataset.groups, train, [*(example.path for example in val), *test], source)
        return replace(data, classes=classes, notes=notes, groups=dataset.groups, test=sorted(test))

    # Targets

    @cached_property
    def class_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.classes)}

    def targets(self, examples: Sequence[Example]) -> NDArray[np.floating]:
        """Return (N, outputs): one-hot classes, a flag for each label, or the numbers in their own unit."""
        targets = np.zeros((len(examples), len(self.classes)), float if self.task == "regress" else np.float32)
        for row, (path, label) in zip(targets, examples, strict=True):
            for name, value in ({label: 1} if self.task == "classify" else self.values[path]).items():
                row[self.class_indices[name]] = value
        return targets

    def training_targets(self, examples: Sequence[Example]) -> Floats:
        """Return the `targets` as the network learns them: numbers have a mean of 0 and a variance of 1."""
        targets = self.targets(examples)
        if self.task == "regress":
            mean, std = self.target_moments
            targets = (targets - mean) / std
        return targets.astype(np.float32, copy=False)

    @cached_property
    def target_moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and the standard deviation of each number in training. A constant's deviation counts as 1."""
        targets = self.targets(self.train)
        return targets.mean(axis=0), np.where(np.ptp(targets, axis=0) > 0, targets.std(axis=0), 1)

    def counts(self, examples: Sequence[Example]) -> NDArray[np.float64]:
        """Return the number of examples that have each class or label."""
        counts = Counter(self._each_label(examples))
        return np.array([counts[name] for name in self.classes], float)

    @property
    def summary(self) -> str:
        """A line with the numbers of outputs and images."""
        val = f"{len(self.val):,}{' held out' if self.held_out else ''}" if self.val else "none"
        images = f"{len(self.train):,} images to train on, and {val} to validate on"
        if self.task == "regress":
            return f"predicting {first_few(self.classes)}: {images}"
        by = "class" if self.task == "classify" else "label"
        counts = datasets.class_counts(self._each_label(self.train))
        return f"{describe_outputs(self.task, len(self.classes))}: {images}; by {by}, {counts}"

    # Names and files

    def relative_name(self, path: Path) -> str:
        """Return an image's name within the folder, which is the same on every machine."""
        return path.relative_to(self.folder).as_posix()

    def without(self, names: Collection[str]) -> Self:
        """Return the data less the images of these relative names. Refuse to leave a class empty."""
        if not names:
            return self
        train = [example for example in self.train if self.relative_name(example.path) not in names]
        val = [example for example in self.val if self.relative_name(example.path) not in names]
        if not train:
            raise VGGError(f"there is no readable image to train on in {self.folder}")
        remaining = self._labels(train)
        if self.annotations and remaining:  # a class may be no more than a slip in one flawed file
            val = [example for example in val if self._labels([example]) <= remaining]
            return replace(self, classes=sorted(remaining), train=train, val=val)
        if self.task == "classify" and (empty := set(self.classes) - remaining):
            raise VGGError(f"the class {min(empty)!r} has no readable image to train on: add some, or remove it")
        return replace(self, train=train, val=val)

    def fingerprint(self) -> str:
        """Hash the files' names and lengths, which survive a copy to another machine, and all that labels them."""
        digest = hashlib.sha256()
        for path, label in sorted(self.train + self.val, key=lambda example: str(example.path)):
            digest.update(os.fsencode(self.relative_name(path)))
            if self.labelled_by_file:
                digest.update(ascii((label, self.annotations.get(path, ())[1:])).encode())
            for mapping in (self.values, self.groups):
                digest.update(ascii(mapping[path]).encode() if path in mapping else b"")
            with suppress(OSError):
                digest.update(b"\0%d\0" % path.stat().st_size)
        return digest.hexdigest()

    def _each_label(self, examples: Sequence[Example]) -> list[str]:
        """Return each example's labels, once for the example."""
        if self.task == "classify":
            return [label for example in examples for label in dict.fromkeys(example.labels(self.annotations))]
        return [name for path, _ in examples for name, value in self.values[path].items() if value]

    def _labels(self, examples: Sequence[Example]) -> set[str]:
        return set(self._each_label(examples))

    # Splits

    def with_validation(self, recipe: Recipe) -> Self:
        """Return the data with images held out if it has no validation set. With folds, that set is left alone."""
        if recipe.folds:
            test = [*self.test, *(path for path, _ in self.val)]
            return replace(self, val=[], test=test, notes=[*self.notes, *left_for_testing(len(self.val))])
        if self.val or not recipe.holdout:
            return self
        if self.task == "classify" and not self.groups:
            drawn = splits.share_of_each_class(self.train, recipe.holdout, recipe.seed)
        else:
            share = min(recipe.holdout, 1 - recipe.holdout)
            folds = self.fold_numbers(self.train, round(1 / share), recipe.seed)
            is_drawn = ((folds == 0) == (share == recipe.holdout)) & folds.any()
            drawn = {self.train[index] for index in np.flatnonzero(is_drawn)}
        # A class may be in the drawn images alone: one of small objects, or of one patient.
        lost = self._labels(self.train) - self._labels([example for example in self.train if example not in drawn])
        needed = [example for example in drawn if self.task == "classify" and lost & self._labels([example])]
        held_out = replace(
            self, train=[one for one in self.train if one not in drawn], val=sorted(drawn), held_out=True
        )
        return held_out._trained_on(needed) if needed or not drawn else held_out

    def _trained_on(self, examples: Collection[Example]) -> Self:
        """Move these held-out examples, and the rest of their groups, to the training set."""
        groups = set(map(self._group, examples))
        val = [example for example in self.val if self._group(example) not in groups]
        train = sorted([*self.train, *(example for example in self.val if self._group(example) in groups)])
        return replace(self, train=train, val=val, held_out=bool(val))

    def with_copies(self, copies: Sequence[Sequence[str]]) -> tuple[Self, list[str]]:
        """Return the data with each set of identical images in one group, and notes on those that a split divides.

        A held-out image with a copy in training is trained on too. The user's own splits stay as they are.
        """
        tested = set(map(self.relative_name, self.test))
        untested = ([name for name in names if name not in tested] for names in copies)
        data, notes = self._with_copies_grouped([names for names in untested if len(names) > 1])
        trained = {self.relative_name(path) for path, _ in data.train} if copies else set()
        if divided := [names for names in copies if trained.intersection(names) and tested.intersection(names)]:
            notes.append(f"identical images in both training and testing, which flatters the test: {_named(divided)}")
        return data, notes

    def _with_copies_grouped(self, copies: Sequence[Sequence[str]]) -> tuple[Self, list[str]]:
        if not copies:
            return self, []
        trained, validated = ({self.relative_name(path) for path, _ in part} for part in (self.train, self.val))
        groups = splits.joined_groups(self.groups, ([self.folder / name for name in names] for names in copies))
        data = replace(self, groups=groups)
        divided = [names for names in copies if trained.intersection(names) and validated.intersection(names)]
        if not divided:
            return data, []
        named = _named(divided)
        if not self.held_out:
            return data, [f"identical images in both training and validation, which flatters the result: {named}"]
        used = set(map(data._group, self.train))
        leaking = [example for example in self.val if data._group(example) in used]
        return data._trained_on(leaking), [f"identical images, which are all kept in training: {named}"]

    def folds(self, count: int, seed: int) -> list[Self]:
        """Return the data of each fold of a cross-validation, whose `val` are the images that it does not train on."""
        numbers = self.fold_numbers(self.train, count, seed)
        if (possible := numbers.max() + 1) < count:
            kind = "groups" if self.groups else "images"
            raise VGGError(f"there are too few {kind} for {count} folds: they make {possible}")
        folds = []
        for number in range(count):
            train, val = (
                [self.train[i] for i in np.flatnonzero(side)] for side in (numbers != number, numbers == number)
            )
            if self.task == "classify" and (lost := set(self.classes) - self._labels(train)):
                raise VGGError(
                    f"the class {min(lost)!r} is all in one fold, so it cannot be cross-validated: "
                    "it needs at least two different images, from two groups"
                )
            folds.append(replace(self, train=train, val=val))
        return folds

    def fold_numbers(self, examples: Sequence[Example], count: int, seed: int) -> NDArray[np.intp]:
        """Return each example's fold, of at most `count` that have alike labels and divide no group."""
        strata: Sequence[Hashable] = [example.label for example in examples]
        if self.task == "regress":
            first = self.targets(examples)[:, 0]
            strata = (np.searchsorted(np.sort(first), first) * REGRESSION_STRATA // len(first)).tolist()
        return splits.fold_numbers(strata, list(map(self._group, examples)), count, seed)

    @cached_property
    def val_halves(self) -> tuple[list[Example], list[Example]]:
        """The validation examples in two parts, each of which can check a choice that the other has made."""
        if not any(example.path in self.groups for example in self.val):
            return splits.split_in_halves(self.val)
        folds = self.fold_numbers(self.val, 2, seed=0)
        return [self.val[i] for i in np.flatnonzero(folds == 0)], [self.val[i] for i in np.flatnonzero(folds)]

    def _group(self, example: Example) -> Hashable:
        return self.groups.get(example.path, example.path)


def describe_outputs(task: str, count: int) -> str:
    """Return the number of a model's outputs, with their noun.

    >>> describe_outputs("classify", 2), describe_outputs("regress", 1)
    ('2 classes', '1 number')
    """
    one, several = {"classify": ("class", "classes"), "multi-label": ("label", "labels")}.get(
        task, ("number", "numbers")
    )
    return f"{count:,} {one if count == 1 else several}"


def _named(copies: Sequence[Sequence[str]]) -> str:
    return count_and_examples([" = ".join(names) for names in copies], MAX_NAMED)


def _check_groups(groups: Mapping[Path, str], train: list[Example], others: list[Path], source: Path | str) -> None:
    """Refuse a stated split that divides a group."""
    trained = {groups[path] for path, _ in train if path in groups}
    if divided := trained.intersection(groups[path] for path in others if path in groups):
        raise VGGError(
            f"{source} has groups both among the training images and among those for validation or testing "
            f"({count_and_examples(sorted(divided))}): keep each group in one split, or leave the splits to vggnet"
        )
