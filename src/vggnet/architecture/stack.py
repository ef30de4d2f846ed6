"""An architecture: a frozen stack of named layers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

from vggnet.architecture.layers import KINDS, Conv, FullyConnected, Layer, Shape, Window
from vggnet.errors import VGGError


@dataclass(frozen=True)
class Architecture:
    """Layers that follow one another from an RGB picture, which is `size` pixels square in training."""

    name: str
    layers: tuple[Layer, ...]
    size: int = 224

    def __post_init__(self) -> None:
        if not self.layers:
            raise VGGError(f"{self.name} has no layers")
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise VGGError(f"{count} layers are named {name}: give each its own name")
        self.check_input(Shape(3, self.size, self.size), self.layers)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    @cached_property
    def input_channels(self) -> dict[str, int]:
        """How many channels each layer takes."""
        counts, channels = {}, 3
        for layer in self.layers:
            counts[layer.name] = channels
            channels = layer.channels if isinstance(layer, Conv) else channels
        return counts

    @cached_property
    def head(self) -> tuple[Layer, ...]:
        """The layers from the first fully connected one on. A trunk has none."""
        starts = (i for i, layer in enumerate(self.layers) if isinstance(layer, FullyConnected))
        return self.layers[next(starts, len(self.layers)) :]

    @property
    def trunk(self) -> Self:
        return replace(self, layers=self.layers[: len(self.layers) - len(self.head)])

    @property
    def score_layer(self) -> str:
        if not self.head:
            raise VGGError(f"this {self.name} is a trunk and gives no class scores: ask for its activations by name")
        return self.names[-1]

    @property
    def class_count(self) -> int:
        return self.shapes()[self.score_layer].channels

    @property
    def parameter_count(self) -> int:
        shapes = (layer.parameters(self.input_channels[layer.name]) for layer in self.layers)
        return sum(prod(shape) for tensors in shapes for shape in tensors.values())

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a model of this architecture stores, by a key such as `conv3_2.weight`."""
        return {
            f"{layer.name}.{role}": shape
            for layer, inputs in zip(self.layers, self.input_channels.values(), strict=True)
            for role, shape in (layer.parameters(inputs) | layer.statistics(inputs)).items()
        }

    def shapes(self, height: int | None = None, width: int | None = None) -> dict[str, Shape]:
        """Each layer's output for one picture, by default of the training size."""
        height = self.size if height is None else height
        shape = Shape(3, height, height if width is None else width)
        self.check_input(shape, self.layers)
        return {layer.name: (shape := layer.output(shape)) for layer in self.layers}

    def index(self, name: str) -> int:
        if name not in self.names:
            raise VGGError(f"{self.name} has no layer {name!r}: choose from {', '.join(self.names)}")
        return self.names.index(name)

    def route(self, shape: Sequence[int], names: Iterable[str], after: str | None = None) -> tuple[Layer, ...]:
        """The layers to run for `names`, on a batch of this shape: pictures, or outputs of layer `after`."""
        start = 0 if after is None else self.index(after) + 1
        depths = [self.index(name) for name in names]
        if not depths:
            raise VGGError(f"name at least one layer: choose from {', '.join(self.names)}")
        if min(depths) < start:
            raise VGGError(f"{self.names[min(depths)]} does not come after {after}")
        channels = self.input_channels[self.names[start]]
        if len(shape) != 4 or shape[1] != channels:
            raise VGGError(f"expected a batch of shape (N, {channels}, height, width), not {tuple(shape)}")
        layers = self.layers[start : max(depths) + 1]
        self.check_input(Shape(*shape[1:]), layers)
        return layers

    @staticmethod
    def check_input(shape: Shape, layers: Sequence[Layer]) -> None:
        side = smallest_input(layers)
        if shape.height < side or shape.width < side:
            raise VGGError(
                f"an input of {shape.height}x{shape.width} is too small for {layers[-1].name}, "
                f"which needs at least {side}x{side}"
            )

    def to_data(self) -> dict[str, Any]:
        """A form for JSON."""
        kind_names = {kind: name for name, kind in KINDS.items()}
        layers = [{"kind": kind_names[type(layer)], **asdict(layer)} for layer in self.layers]
        return {"name": self.name, "size": self.size, "layers": layers}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        layers = (dict(layer) for layer in data["layers"])
        return cls(data["name"], tuple(KINDS[layer.pop("kind")](**layer) for layer in layers), data["size"])


def smallest_input(layers: Sequence[Layer]) -> int:
    """The shortest side that leaves the last of `layers` one position."""
    side = 1
    for layer in reversed(layers):
        if isinstance(layer, Window):
            side = layer.smallest_input(side)
    return side
