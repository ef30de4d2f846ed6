"""Divides examples into parts that have alike labels and share no group, such as a patient or a set of copies."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vggnet.datasets import Example

MAX_HELD_OUT_PER_CLASS = 200


def fold_numbers(strata: Sequence[Hashable], groups: Sequence[Hashable], count: int, seed: int) -> NDArray[np.intp]:
    """Return each item's fold, from 0. There are `count` folds, or fewer if the groups are too few.

    >>> fold_numbers("aabb", groups="xyxy", count=2, seed=0).tolist() in ([0, 1, 0, 1], [1, 0, 1, 0])
    True
    """
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # which takes a second to import

    labels, units = _codes(strata), _codes(groups)
    folds = np.zeros(len(labels), np.intp)
    if (count := min(count, len(set(groups)))) > 1:
        if np.bincount(labels).max() < count:  # which scikit-learn refuses to stratify
            labels[:] = 0
        has_groups = len(set(groups)) < len(groups)
        splitter = (StratifiedGroupKFold if has_groups else StratifiedKFold)(
            count, shuffle=True, random_state=seed % 2**32
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a class is missing from some fold
            for number, (_, members) in enumerate(splitter.split(labels, labels, units if has_groups else None)):
                folds[members] = number
    return np.unique(folds, return_inverse=True)[1]  # a fold may have stayed empty


def _codes(values: Iterable[Hashable]) -> NDArray[np.intp]:
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], np.intp)


def joined_groups(groups: Mapping[Path, str], copies: Iterable[Sequence[Path]]) -> dict[Path, str]:
    """Return the groups, merged so that identical images are in one. An image without a group has its own."""
    merged: dict[str, str] = {}

    def root(name: str) -> str:
        while name in merged:
            name = merged[name]
        return name

    names = dict(groups)
    for paths in copies:
        first, *others = dict.fromkeys(root(names.setdefault(path, str(path))) for path in paths)
        merged |= dict.fromkeys(others, first)
    return {path: root(name) for path, name in names.items()}


def share_of_each_class(examples: list[Example], fraction: float, seed: int) -> set[Example]:
    """Draw that fraction of each class: at least one image, and never all."""
    generator = np.random.default_rng(seed)
    drawn = set()
    for members in group_by_class(examples):
        count = min(max(1, round(fraction * len(members))), len(members) - 1, MAX_HELD_OUT_PER_CLASS)
        drawn |= {members[index] for index in generator.permutation(len(members))[:count]}
    return drawn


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
