"""An architecture: a frozen stack of named layers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self
from unicodedata import category

from vggnet.architecture.geometry import smallest_sides, walk
from vggnet.architecture.layers import (
    KIND_NAMES,
    KINDS,
    MAX_NUMBER,
    OPTIONAL,
    BatchNorm,
    BranchedConv,
    Conv,
    Dropout,
    FullyConnected,
    GlobalPool,
    Layer,
    Pool,
    ReLU,
    Shape,
    Window,
    check_square_kernels,
    require_whole,
)
from vggnet.errors import VGGError

MAX_LAYERS = 2000
FUSED = "_fused"
OPTIONAL_KEYS = "image_width", "in_channels", "regression"
"""The fields that an architecture's data may leave out."""
TASKS = "classify", "multi-label", "regress"
"""What a head's scores can stand for."""
REGRESSIONS = {"none": (0, 0), "single-class": (4, 0), "per-class": (0, 4)}
"""Appendix A's box outputs: how many all classes share, and how many each class has."""


@dataclass(frozen=True, repr=False)
class Architecture:
    """A chain of named layers, which takes an image. In training that is `size` pixels high, and as a rule square."""

    name: str
    layers: tuple[Layer, ...]
    size: int = 224
    regression: str = "none"
    """Which box outputs follow the class scores in the last layer."""
    in_channels: int = 3
    """The image's channels: 3 for RGB, 1 for grey."""
    image_width: int | None = field(default=None, metadata=OPTIONAL)
    """The width of an oblong training image, whose height is `size`. It is None for a square one."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name) or {"Cc", "Cs"} & set(map(category, self.name)):
            raise VGGError(f"{self.name!r} cannot name an architecture: use one line, without control characters")
        require_whole("size", self.size)
        require_whole("in_channels", self.in_channels)
        if self.image_width is not None:
            require_whole("image_width", self.image_width)
            if self.image_width == self.size:  # so that equal architectures compare equal
                object.__setattr__(self, "image_width", None)
        if not self.layers:
            raise VGGError(f"{self.name} has no layers")
        check_depth(len(self.layers))
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise VGGError(f"{count} layers are named {name}: give each its own name")
        image = self.input_shape
        for step in walk(self.layers, image):
            step.layer.parameters(self.input_channels[step.layer.name])  # raises if its groups do not fit
            if step.field.stride > MAX_NUMBER:
                raise VGGError(f"{step.layer.name}: the strides so far multiply to more than {MAX_NUMBER:,}")
        self.check_input(image, self.layers)
        for index, layer in enumerate(self.layers):
            if isinstance(layer, GlobalPool):
                self.check_input(Shape(3, 1, 1), self.layers[index + 1 :])
        if self.regression != "none":
            outputs = self.shapes()[self.score_layer].channels
            if output_count(max(1, self.class_count), self.regression) != outputs:
                raise VGGError(f"{outputs} outputs cannot be class scores followed by {self.regression} boxes")

    def __repr__(self) -> str:
        count = len(self.layers)
        span = f"1 layer, {self.names[0]}" if count == 1 else f"{count} layers, {self.names[0]} to {self.names[-1]}"
        return f"<Architecture {self.name}: {span}, input {self.input_shape}>"

    @property
    def definition(self) -> str:
        """Every field as text. Stored runs hold a hash of this, so it must stay the same for the same architecture."""
        names = (one.name for one in fields(self) if one.metadata != OPTIONAL or getattr(self, one.name) != one.default)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def input_shape(self) -> Shape:
        """The shape of one image in training."""
        return Shape(self.in_channels, self.size, self.image_width or self.size)

    @property
    def shorter_side(self) -> int:
        """Of an image in training."""
        return min(self.input_shape[1:])

    def check_square(self, purpose: str) -> None:
        """Refuse oblong training images or kernels, for a `purpose` that takes both to be square."""
        if self.image_width:
            raise VGGError(
                f"{purpose} needs a model for square images, and {self.name} takes oblong ones of "
                f"{self.size}x{self.image_width}"
            )
        check_square_kernels(self.layers, purpose)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The layers' names, in order."""
        return tuple(layer.name for layer in self.layers)

    @cached_property
    def input_channels(self) -> dict[str, int]:
        """Each layer's number of input channels, by its name."""
        return {step.layer.name: step.input.channels for step in walk(self.layers, self.input_shape)}

    @cached_property
    def head(self) -> tuple[Layer, ...]:
        """The layers from the first fully connected one on, or from a global pool that feeds it. A trunk has none."""
        layers = [layer for layer in self.layers if not isinstance(layer, Dropout | BatchNorm | ReLU)]
        for layer, following in pairwise([*layers, None]):
            if layer and isinstance(following if isinstance(layer, GlobalPool) else layer, FullyConnected):
                return self.layers[self.index(layer.name) :]
        return ()

    @property
    def trunk_layers(self) -> tuple[Layer, ...]:
        """The layers before the head."""
        return self.layers[: len(self.layers) - len(self.head)]

    @property
    def trunk(self) -> Self:
        """The architecture without its head."""
        return self.with_layers(self.trunk_layers)

    @property
    def has_branches(self) -> bool:
        """Whether it is a RepVGG in its training form."""
        return any(isinstance(layer, BranchedConv) for layer in self.layers)

    @property
    def fused(self) -> Self:
        """The architecture with one convolution in place of each layer's branches."""
        layers = tuple(layer.fused if isinstance(layer, BranchedConv) else layer for layer in self.layers)
        return replace(self, name=self.name + FUSED, layers=layers) if self.has_branches else self

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        """Return a copy with these layers. It keeps its box outputs only if it keeps the output layer."""
        layers = tuple(layers)
        return replace(self, layers=layers, regression=self.regression if self.output_conv in layers else "none")

    @cached_property
    def blocks(self) -> tuple[tuple[Layer, ...], ...]:
        """The trunk's layers, in blocks. A block begins with a convolution that follows a pool or has a stride."""
        blocks: list[list[Layer]] = []
        has_pooled = False
        for layer in self.trunk_layers:
            if not blocks or (isinstance(layer, Conv) and (has_pooled or layer.stride > 1)):
                blocks.append([])
                has_pooled = False
            blocks[-1].append(layer)
            has_pooled = has_pooled or isinstance(layer, Pool)
        return tuple(map(tuple, blocks))

    @property
    def output_conv(self) -> Conv | None:
        """The output layer: the head's last with filters, which has one for each class. A trunk has none."""
        return next((layer for layer in reversed(self.head) if isinstance(layer, Conv)), None)

    @property
    def descriptor_layer(self) -> str:
        """The name of the output layer's input, dropout aside: relu7 in a VGG. In a trunk it is the last layer."""
        before = self.layers[: self.index(self.output_conv.name)] if self.output_conv else self.layers
        return next((layer.name for layer in reversed(before) if not isinstance(layer, Dropout)), self.names[0])

    @property
    def feature_layer(self) -> str:
        """The name of the trunk's last layer before its last pools, such as relu5_3."""
        for layer in reversed(self.trunk_layers):
            if not isinstance(layer, Pool | GlobalPool | Dropout):
                return layer.name
        raise VGGError(f"{self.name} has no convolutions whose maps could show where a class is")

    @property
    def score_layer(self) -> str:
        """The name of the layer that gives the class scores."""
        if not self.head:
            raise VGGError(f"this {self.name} is a trunk and gives no class scores: ask for its activations by name")
        return self.names[-1]

    @cached_property
    def class_count(self) -> int:
        """The number of classes, not counting any box outputs."""
        shared, per_class = _box_outputs(self.regression)
        return (self.shapes()[self.score_layer].channels - shared) // (1 + per_class)

    @cached_property
    def box_channels(self) -> list[range]:
        """For each class, the last layer's outputs that give its box."""
        _, per_class = _box_outputs(self.regression)
        starts = (self.class_count + per_class * index for index in range(self.class_count))
        return [range(start, start + 4) for start in starts]

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that a model stores, by a key such as `conv3_2.weight`."""
        return {
            f"{layer.name}.{role}": shape
            for layer, inputs in zip(self.layers, self.input_channels.values(), strict=True)
            for role, shape in (layer.parameters(inputs) | layer.statistics(inputs)).items()
        }

    def shapes(self, height: int | None = None, width: int | None = None) -> dict[str, Shape]:
        """Return each layer's output shape for one image, by default of the training size.

        >>> from vggnet.architecture import build
        >>> build("vgg16").shapes(256, 320)["pool5"]
        Shape(channels=512, height=8, width=10)
        """
        if height is None:
            height, width = self.size, self.image_width if width is None else width
        shape = Shape(self.in_channels, height, height if width is None else width)
        self.check_input(shape, self.layers)
        return {step.layer.name: step.output for step in walk(self.layers, shape)}

    def index(self, name: str) -> int:
        """Return the position of the layer with this name."""
        if name not in self.names:
            raise VGGError(f"{self.name} has no layer {name!r}: choose from {', '.join(self.names)}")
        return self.names.index(name)

    def up_to(self, name: str) -> tuple[Layer, ...]:
        """Return the layers from the first to this one."""
        return self.layers[: self.index(name) + 1]

    def input_of(self, name: str) -> str | None:
        """Return the name of the layer that feeds this one, or None if the image does."""
        index = self.index(name)
        return self.names[index - 1] if index else None

    def layers_between(self, shape: Sequence[int], names: Iterable[str], after: str | None = None) -> tuple[Layer, ...]:
        """Return the layers to run for `names`, on an (N, C, H, W) batch of images or of layer `after`'s outputs."""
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
        """Refuse an input that is too small for these layers, and name the first window that does not fit."""
        height, width = smallest_sides(layers)
        if shape.height >= height and shape.width >= width:
            return
        message = f"an input of {shape.height}x{shape.width} is too small for {layers[-1].name}"
        message += f", which needs at least {height}x{width}"
        for layer, input_shape, _, _ in walk(layers, shape):
            if not isinstance(layer, Window):
                continue
            rows, columns = layer.smallest_sides(1, 1)
            if input_shape.height < rows or input_shape.width < columns:
                fits = min(input_shape[1:]) + layer.total_padding >= layer.extent
                window = f"{rows}x{columns}" if rows != columns else f"{layer.extent}x{layer.extent}"
                part = "reflected padding" if fits else f"{window} window"
                message += f": {layer.name}'s {part} gets {input_shape.height}x{input_shape.width}"
                break
        raise VGGError(message)

    def to_data(self) -> dict[str, Any]:
        """Return the architecture as plain data, for JSON."""
        layers = [{"kind": KIND_NAMES[type(layer)], **layer.settings} for layer in self.layers]
        boxes = {} if self.regression == "none" else {"regression": self.regression}
        channels = {} if self.in_channels == 3 else {"in_channels": self.in_channels}
        width = {"image_width": self.image_width} if self.image_width else {}
        return {"name": self.name, "size": self.size, **width, **channels, **boxes, "layers": layers}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Return the architecture that `to_data` described."""
        layers = tuple(KINDS[layer.pop("kind")](**layer) for layer in map(dict, data["layers"]))
        options = {key: data[key] for key in OPTIONAL_KEYS if key in data}
        return cls(data["name"], layers, data["size"], **options)


def output_count(classes: int, regression: str) -> int:
    """Return the last layer's channel count: the class scores, and then any box outputs."""
    shared, per_class = _box_outputs(regression)
    return shared + classes * (1 + per_class)


def _box_outputs(regression: str) -> tuple[int, int]:
    if not (isinstance(regression, str) and regression in REGRESSIONS):
        raise VGGError(f"regression must be one of {', '.join(REGRESSIONS)}, not {regression!r}")
    return REGRESSIONS[regression]


def check_depth(count: int) -> None:
    """Refuse more than MAX_LAYERS layers."""
    if count > MAX_LAYERS:
        raise VGGError(f"an architecture has at most {MAX_LAYERS:,} layers, counting each ReLU and pool")


def cover_input(layer: Window, before: Sequence[Layer], size: int, width: int | None = None) -> Window:
    """Return `layer` with a window as large as its input: what the layers `before` it make of an image of `size`.

    With a `width`, the layer must be fully connected.
    """
    image = Shape(3, size, width or size)
    Architecture.check_input(image, before)
    *_, last = walk([*before, layer], image)
    if isinstance(layer, FullyConnected) and last.input.height != last.input.width:
        return replace(layer, kernel=last.input.height, kernel_width=last.input.width)
    dilation = layer.dilation if isinstance(layer, Conv) else 1
    return replace(layer, kernel=(last.input.height - 1) // dilation + 1)
