"""Class folders, and the train, val and test folders above them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from vggnet import images
from vggnet.boxes import Box, Size, iou
from vggnet.errors import VGGError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
CURVES, RECIPE = "curves.png", "recipe.toml"
"""Two of the files in a training run's folder."""


class Example(NamedTuple):
    path: Path
    label: str

    def labels(self, annotations: Mapping[Path, "Annotation"]) -> Sequence[str]:
        """Those of its objects, the largest first; without boxes, its own."""
        return annotations[self.path].labels if self.path in annotations else [self.label]


class Annotation(NamedTuple):
    """The objects in a picture, the largest first."""

    file: Path
    labels: tuple[str, ...]
    boxes: tuple[Box, ...]
    size: Size | None
    """The picture's, if the file states it."""

    def overlap(self, labels: Collection[str], box: Box) -> float:
        """The best intersection over union with an object that has one of these labels."""
        return float(iou(box, self.boxes)[[own in labels for own in self.labels]].max(initial=0))

    def flaw(self, size: Size) -> str | None:
        """Why it cannot describe an upright picture of this size. Conventions differ by a pixel, which is allowed."""
        width, height = size
        if self.size and self.size != size:
            turned = ", so it was annotated lying on its side" * (self.size == (height, width))
            return f"it is {width}x{height} pixels, but {self.size[0]}x{self.size[1]} in {self.file}{turned}"
        for box in self.boxes:
            named = f"the box ({', '.join(f'{edge:g}' for edge in box)}) in {self.file}"
            if box.xmin >= box.xmax or box.ymin >= box.ymax:
                return f"{named} is empty"
            if min(box) < -1 or box.xmax > width + 1 or box.ymax > height + 1:
                return f"{named} reaches outside its {width}x{height} pixels"
        return None


class Dataset(NamedTuple):
    examples: list[Example]
    unlabelled: list[Path]
    """Pictures in no class folder, or in no row of the table."""
    absent: Sequence[str] = ()
    """Names in the files of labels for which there is no picture."""
    annotations: Mapping[Path, Annotation] = MappingProxyType({})
    """Of the examples that have boxes. Such an example's label is that of its largest object."""
    faulty: Sequence[tuple[Path, str]] = ()
    """Files with boxes that cannot be read, each with the cause."""
    splits: Mapping[Path, str] = MappingProxyType({})
    """`train`, `val` or `test`, for the examples whose folder, file of labels or row says which."""

    def of_split(self, split: str) -> list[Example]:
        return [example for example in self.examples if self.splits.get(example.path) == split]

    @property
    def is_split(self) -> bool:
        return len(set(self.splits.values())) > 1


def splits(folder: Path) -> dict[str, Path]:
    """The folders for `train`, `val` and `test`, those that exist. Without one for `train` there are none.

    A `train` that has neither subfolders nor one of the others beside it is a class, as among vehicles.
    """
    _require_folder(folder)
    inside = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    found = {split: inside[name] for split, names in SPLIT_NAMES.items() for name in names[::-1] if name in inside}
    return found if "train" in found and (len(found) > 1 or any(found["train"].glob("*/"))) else {}


def from_folders(folder: Path) -> Dataset:
    """Each subfolder is a class, with its pictures at any depth."""
    dataset = Dataset([], [])
    for path in pictures_in(folder):
        label, *below = path.relative_to(folder).parts
        if not below and path.is_dir() and label != "lost+found":
            raise VGGError(f"the class folder {path} cannot be listed: check its permissions")
        if below:
            dataset.examples.append(Example(path, label))
        else:
            dataset.unlabelled.append(path)
    return dataset


def pictures_in(folder: Path) -> list[Path]:
    _require_folder(folder)
    # After `vgg train . --out run`, its curves would make the run's folder a class.
    pictures = [path for path in images.find([folder]) if path.name != CURVES or not path.with_name(RECIPE).exists()]
    if pictures in ([], [folder]):
        raise VGGError(f"there are no pictures to be read in {folder}")
    return pictures


def _require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise VGGError(f"{folder} is not a folder")
