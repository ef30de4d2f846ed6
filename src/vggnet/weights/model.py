"""A model as plain data, from which both the PyTorch module and the engine are made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Architecture, Layer
from vggnet.errors import VGGError
from vggnet.images.protocols import Protocol
from vggnet.weights.snapshot import Snapshot
from vggnet.weights.task import CLASSIFY, Task

Floats = NDArray[np.float32]
NORM_ROLES = "weight", "bias", "running_mean", "running_var"
"""The tensors of a batch norm that affect its output."""


@dataclass(frozen=True)
class Convention:
    """The input normalisation that weights expect: `(x - mean) / std`, for values in [0, 1].

    Both have an entry for each input channel. By default they are ImageNet's, for RGB.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not 0 < len(self.mean) == len(self.std) or not all(self.std):
            raise VGGError(f"an input convention has a mean and a nonzero deviation for each channel, unlike {self}")

    def for_channels(self, count: int) -> Self:
        """Return it for an input of `count` channels. If that is another number, each gets the average of these.

        >>> Convention((0.25, 0.5, 0.75), (1, 1, 1)).for_channels(1)
        Convention(mean=(0.5,), std=(1.0,))
        """
        if count == len(self.mean):
            return self
        return replace(self, mean=(float(np.mean(self.mean)),) * count, std=(float(np.mean(self.std)),) * count)


class Label(NamedTuple):
    """A class: the name to show, then any others that it goes by, such as synonyms and a WordNet id."""

    name: str
    aliases: tuple[str, ...] = ()


def as_labels(names: Iterable[object]) -> tuple[Label, ...]:
    """Return the labels for a user's names of classes."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise VGGError(f'labels are the names of the classes, as in ["cat", "dog"], not {names!r}')
    return tuple(name if isinstance(name, Label) else Label(str(name)) for name in names)


def imagenet_labels() -> tuple[Label, ...]:
    """Return ImageNet's 1000 classes, in the order of the scores.

    >>> imagenet_labels()[1].name
    'goldfish'
    """
    lines = (files(__package__) / "imagenet_classes.txt").read_text("utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return tuple(Label(name, (wordnet_id, *synonyms)) for wordnet_id, name, *synonyms in rows)


@dataclass(frozen=True, eq=False)
class Model:
    """An architecture with its exact float32 weights, their input normalisation and the names of the classes."""

    architecture: Architecture
    tensors: Mapping[str, Floats]
    """With the keys and shapes of `architecture.tensor_shapes`."""
    convention: Convention
    labels: tuple[Label, ...]
    """One for each class, or none if the classes have no names."""
    protocol: Protocol | None = None
    """How the model is meant to be tested on images, if not by a centre crop."""
    task: Task = CLASSIFY

    def __post_init__(self) -> None:
        if not isinstance(self.tensors, Snapshot):  # which was made from a checked model, and copies what is read
            self._check_tensors()
        if (means := len(self.convention.mean)) != (channels := self.architecture.in_channels):
            raise VGGError(f"the model's input has {channels} channel(s), and its convention is for {means}")
        if self.labels and len(self.labels) != self.architecture.class_count:
            raise VGGError(f"there are {len(self.labels)} labels for {self.architecture.class_count} classes")

    def _check_tensors(self) -> None:
        """Refuse a missing or extra tensor, or one of the wrong shape or type."""
        expected = self.architecture.tensor_shapes
        if extra := self.tensors.keys() - expected.keys():
            raise VGGError(f"the tensor {min(extra)} has no place in {self.architecture.name}")
        for key, shape in expected.items():
            if key not in self.tensors:
                raise VGGError(f"the tensor {key} is missing")
            if self.tensors[key].shape != shape:
                raise VGGError(f"the tensor {key} has shape {self.tensors[key].shape}, where {shape} is needed")
            if shape and self.tensors[key].dtype != np.float32:
                raise VGGError(f"the tensor {key} is {self.tensors[key].dtype}, where float32 is needed")

    def snapshot(self, copy: bool = True) -> Self:
        """Return the model with tensors that never change. Without `copy`, nothing else may write to them."""
        return replace(self, tensors=Snapshot.of(self.tensors, copy))

    @property
    def names(self) -> list[str]:
        """The outputs' names, which are their numbers if the model has no labels."""
        return [label.name for label in self.labels] or list(map(str, range(self.architecture.class_count)))

    @property
    def trunk(self) -> Self:
        """The model without its head."""
        return self.with_layers(self.architecture.trunk_layers)

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        """Return a part of the model, without labels. Layers that hold no tensors may be replaced by others."""
        architecture = self.architecture.with_layers(layers)
        tensors = {key: self.tensors[key] for key in architecture.tensor_shapes}
        return replace(self, architecture=architecture, tensors=tensors, labels=(), task=CLASSIFY)
