"""Which pictures train and which validate."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from vggnet import datasets, images
from vggnet.datasets import Example
from vggnet.errors import VGGError

MOST_HELD_OUT_A_CLASS = 200


@dataclass(frozen=True)
class Data:
    folder: Path
    classes: list[str]
    train: list[Example]
    val: list[Example]
    held_out: bool
    """Whether `val` was taken from the training pictures."""
    strays: list[Path]
    """Files that are not pictures or are in no class folder, and class folders without pictures."""

    @classmethod
    def find(cls, folder: Path, holdout: float, seed: int) -> Self:
        splits = datasets.splits(folder)
        home = splits.get("train", folder)
        train, strays, _ = datasets.from_folders(home)
        classes = sorted({example.label for example in train})
        if len(classes) < 2:
            raise VGGError(f"{home} needs pictures in at least two class folders, and has {len(classes)}")
        strays += _others(home, classes)

        val: list[Example] = []
        if "val" in splits and images.find([splits["val"]]):
            val, unlabelled, _ = datasets.from_folders(splits["val"])
            strays += *unlabelled, *_others(splits["val"], {example.label for example in val})
            index = datasets.match_val(splits, (example.label for example in val), classes)
            val = [Example(path, classes[index[label]]) for path, label in val]
        if val:
            return cls(folder, classes, train, val, False, strays)
        held = _hold_out(train, holdout, seed)
        return cls(folder, classes, [example for example in train if example not in held], sorted(held), True, strays)

    @cached_property
    def indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.classes)}

    @property
    def summary(self) -> str:
        val = f"{len(self.val):,}{' held out' * self.held_out}" if self.val else "none"
        return f"{len(self.classes):,} classes: {len(self.train):,} pictures to train on, and {val} to validate on"

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def without(self, names: Collection[str]) -> Self:
        if not names:
            return self
        train, val = ([one for one in part if self.name(one.path) not in names] for part in (self.train, self.val))
        counts = Counter(example.label for example in train)
        if empty := [label for label in self.classes if not counts[label]]:
            raise VGGError(
                f"the class {empty[0]!r} has no readable picture to train on: add some, or remove its folder"
            )
        return replace(self, train=train, val=val)

    def fingerprint(self) -> str:
        """Of the files' names and lengths, which survive a copy to another machine."""
        digest = hashlib.sha256()
        for path, _ in sorted(self.train + self.val, key=lambda example: str(example.path)):
            digest.update(os.fsencode(self.name(path)))
            with suppress(OSError):
                digest.update(b"\0%d\0" % path.stat().st_size)
        return digest.hexdigest()


def by_class(examples: list[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.label].append(example)
    return list(groups.values())


def _hold_out(examples: list[Example], share: float, seed: int) -> set[Example]:
    """That share of each class, which keeps at least one picture."""
    generator, held = np.random.default_rng(seed), set()
    for members in by_class(examples) if share else ():
        count = min(max(1, round(share * len(members))), len(members) - 1, MOST_HELD_OUT_A_CLASS)
        held |= {members[i] for i in generator.permutation(len(members))[:count]}
    return held


def _others(folder: Path, classes: Collection[str]) -> Iterator[Path]:
    """Visible files that are not pictures, and folders that are not classes."""
    for entry in sorted(folder.glob("[!.]*")):
        if entry.name in classes:
            for parent, _, names in os.walk(entry):
                yield from (Path(parent, n) for n in sorted(names) if not (n.startswith(".") or images.is_picture(n)))
        elif entry.is_dir() or not images.is_picture(entry):
            yield entry
