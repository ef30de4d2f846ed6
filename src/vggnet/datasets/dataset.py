"""A data set: the images of a folder, with their labels, boxes and splits."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from vggnet.images.boxes import Box, Size, iou


class Example(NamedTuple):
    """One labelled image."""

    path: Path
    label: str

    def labels(self, annotations: Mapping[Path, Annotation]) -> Sequence[str]:
        """Return the labels of its objects, the largest first, or its own label if it has no boxes."""
        return annotations[self.path].labels if self.path in annotations else [self.label]


class Annotation(NamedTuple):
    """The objects in an image, the largest first."""

    file: Path
    labels: tuple[str, ...]
    boxes: tuple[Box, ...]
    size: Size | None
    """The image's, if the file states it."""

    def overlap(self, labels: Collection[str], box: Box) -> float:
        """Return the best intersection over union with an object that has one of these labels."""
        return float(iou(box, self.boxes)[[label in labels for label in self.labels]].max(initial=0))

    def flaw(self, size: Size) -> str | None:
        """Return why this cannot describe an upright image of this size, or None. A box may overhang by a pixel."""
        width, height = size
        if self.size and self.size != size:
            turned = ", so it was annotated lying on its side" if self.size == (height, width) else ""
            return f"it is {width}x{height} pixels, but {self.size[0]}x{self.size[1]} in {self.file}{turned}"
        for box in self.boxes:
            subject = f"the box ({', '.join(f'{edge:g}' for edge in box)}) in {self.file}"
            if box.xmin >= box.xmax or box.ymin >= box.ymax:
                return f"{subject} is empty"
            if min(box) < -1 or box.xmax > width + 1 or box.ymax > height + 1:
                return f"{subject} reaches outside its {width}x{height} pixels"
        return None


class Dataset(NamedTuple):
    """The labelled images of a folder, and all that had to be left out."""

    examples: list[Example]
    unlabelled: list[Path]
    """Images in no class folder, or in no row of the table."""
    absent: Sequence[str] = ()
    """Names in the files of labels for which there is no image."""
    annotations: Mapping[Path, Annotation] = MappingProxyType({})
    """The boxes of the examples that have some. Such an example's label is that of its largest object."""
    faulty: Sequence[tuple[Path, str]] = ()
    """Files with boxes that cannot be read, each with the cause."""
    splits: Mapping[Path, str] = MappingProxyType({})
    """`train`, `val` or `test`, for the images whose folder, list, file of labels or row says which."""
    notes: Sequence[str] = ()
    """What the user should know about how the labels were read."""
    others: Sequence[Path] = ()
    """Among class folders, the files that are not images and the folders that have none."""
    targets: Mapping[Path, Mapping[str, float]] = MappingProxyType({})
    """For several labels, 1.0 for each that an example has. For regression, its numbers by heading. Else empty.

    An example's own label then only shows these as text.
    """
    target_names: Sequence[str] = ()
    """All the labels or headings in `targets`, in the order of a new model's outputs."""
    groups: Mapping[Path, str] = MappingProxyType({})
    """Each example's patient, part or other group, if a column of groups was named."""

    def of_split(self, split: str | None) -> list[Example]:
        """Return the examples of a split, or with None those that have none."""
        return [example for example in self.examples if self.splits.get(example.path) == split]

    @property
    def is_split(self) -> bool:
        """Whether the examples differ in their splits, or in having one."""
        return len({self.splits.get(example.path) for example in self.examples}) > 1


def with_training_rest(dataset: Dataset) -> Dataset:
    """Return the data set with its unmarked examples in `train`, if only those to hold out are marked."""
    if not dataset.is_split or dataset.of_split("train"):
        return dataset
    return dataset._replace(splits={**dataset.splits, **{path: "train" for path, _ in dataset.of_split(None)}})
