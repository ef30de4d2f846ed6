"""Takes a user's PyTorch `Dataset` in place of a folder. Each of its items gets a name, such as `train/17`."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import Subset

from vggnet.datasets import Dataset, Example
from vggnet.errors import VGGError
from vggnet.images import Picture
from vggnet.utils.progress import Progress

MAX_OVERSHOOT = 0.1
"""Bicubic resizing leaves values a little outside [0, 1]. Normalising leaves them far outside."""


def as_picture(image: Any) -> Picture:
    """Return a transform's or a data set's image as `images.read` takes it. A tensor is (C, H, W), or (H, W)."""
    if not isinstance(image, torch.Tensor):
        picture: Picture = image
        return picture
    if image.is_floating_point():
        low, high = map(float, image.aminmax())
        if not -MAX_OVERSHOOT <= low <= high <= 1 + MAX_OVERSHOOT:
            raise VGGError(
                f"an image's values run from {low:.3g} to {high:.3g}, and must be in [0, 1]: "
                "leave Normalize out of the transform, since the network does that"
            )
        image = (image.float().clamp(0, 1) * 255).round().byte()
    pixels: Picture = (image.movedim(0, -1).squeeze(-1) if image.ndim == 3 else image).numpy(force=True)
    return pixels


class DatasetImages:
    """The items of data sets that give an image and its label, by split."""

    def __init__(self, splits: Mapping[str, TorchDataset[Any]]) -> None:
        for dataset in splits.values():
            if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
                raise VGGError(f"train takes a folder, or a Dataset with a length, not {type(dataset).__name__}")
        self._splits: Mapping[str, Any] = splits
        self._lock = threading.Lock()  # a Dataset need not be safe for threads

    def __call__(self, path: Path) -> Picture:
        """Return the image of this name."""
        return as_picture(self._item(path)[0])

    def labelled(self, task: str | None, progress: Progress) -> Dataset:
        """Read every label: a class, a flag for each label, or numbers. A data set's `classes` names them."""
        paths = [Path(split, str(index)) for split, items in self._splits.items() for index in range(len(items))]
        examples, targets, names = [], {}, {split: _class_names(items) for split, items in self._splits.items()}
        for path in progress(paths, total=len(paths), unit=" labels"):
            label, classes = np.asarray(self._item(path)[1]).ravel(), names[path.parts[0]]
            if task in (None, "classify"):
                examples.append(Example(path, _class_name(label, classes, path)))
            else:
                targets[path] = _named_values(label, classes, path, task)
                examples.append(Example(path, str(label.tolist())))
        target_names = list(dict.fromkeys(name for values in targets.values() for name in values))
        if any(len(values) != len(target_names) for values in targets.values()):
            raise VGGError("the items of the Dataset have labels of different lengths")
        splits = {path: path.parts[0] for path in paths}
        return Dataset(examples, [], splits=splits, targets=targets, target_names=target_names)

    def _item(self, path: Path) -> tuple[Any, Any]:
        split, index = path.parts
        with self._lock:
            item = self._splits[split][int(index)]
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise VGGError(f"an item of a Dataset must be an image and its label, and {path} is not such a pair")
        return item[0], item[1]


def _class_names(dataset: Any) -> list[str]:
    while isinstance(dataset, Subset):  # as from random_split
        dataset = dataset.dataset
    return list(map(str, getattr(dataset, "classes", ())))


def _class_name(label: np.ndarray, classes: list[str], path: Path) -> str:
    if label.size != 1 or (isinstance(value := label.item(), float) and not value.is_integer()):
        raise VGGError(f'the label of {path} is not one class: pass task="multi-label" or task="regress"')
    if isinstance(value, str):
        return value
    if classes and not 0 <= value < len(classes):
        raise VGGError(f"the label of {path} is {value}, and the Dataset has {len(classes)} classes")
    return classes[int(value)] if classes else str(int(value))


def _named_values(label: np.ndarray, classes: list[str], path: Path, task: str) -> dict[str, float]:
    is_valid = (
        label.dtype.kind in "biuf" and (np.isfinite(label) if task == "regress" else np.isin(label, (0, 1))).all()
    )
    if not is_valid:
        expected = "finite numbers" if task == "regress" else "a 0 or a 1 for each label"
        raise VGGError(f"the label of {path} must be {expected}, not {label.tolist()}")
    names = classes if len(classes) == label.size else map(str, range(label.size))
    return dict(zip(names, map(float, label), strict=True))
