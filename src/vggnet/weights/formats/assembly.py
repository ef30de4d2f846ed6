"""Building a `Model` from another library's layers, for the readers of every foreign format.

`ModelBuilder` takes the layers in order. For a file that records only those with weights, its `add_trunk`,
`guess_trunk` and `add_head` put the ReLUs, pools and dropout where a VGG has them.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from math import isqrt, prod, sqrt
from typing import Any, Literal, NamedTuple

import numpy as np

from vggnet.architecture import Architecture, BatchNorm, Conv, Dropout, FullyConnected, GlobalPool, Layer, Pool, ReLU
from vggnet.architecture.catalog import COLUMNS
from vggnet.architecture.layers import MaxPool, Window, layer_name
from vggnet.errors import VGGError
from vggnet.images.protocols import Protocol
from vggnet.weights import conventions
from vggnet.weights.conventions import InputSpec
from vggnet.weights.model import NORM_ROLES, Floats, Model, imagenet_labels

USUAL_SIZE = 224
USUAL_BLOCKS = [[len(block) for block in COLUMNS[f"vgg{depth}"].kernels] for depth in (11, 13, 16, 19)]
NO_MAP_SHAPE = "the file does not record its shape, as a whole Keras model or an architecture for a state dict does"
SAVE_ALL = "save the whole model, not its weights alone"

MAX_ASPECT = 4
"""Of the oblong maps that a head is suspected of reading. So 3x3, 5x5 and 7x7 are never in doubt."""
MAX_SAMPLES = 100_000
MIN_LEAD, STANDARD_ERRORS = 0.01, 4
"""By how much one layout's mean correlation must exceed the others'."""


class LayerWeights(NamedTuple):
    """A convolution's or a linear layer's tensors in PyTorch's order of axes, under the file's own name for it."""

    name: str
    weight: Floats
    bias: Floats | None

    def check(self, *shape: int) -> None:
        """Refuse any weight but (outputs, *shape), and any bias but (outputs,)."""
        outputs = self.weight.shape[:1]
        check_shape(f"the weight of {self.name}", self.weight, (*outputs, *shape))
        if self.bias is not None:
            check_shape(f"the bias of {self.name}", self.bias, outputs)

    @property
    def outputs(self) -> int:
        return len(np.atleast_1d(self.weight))

    @property
    def inputs(self) -> int:
        """The number of values that each output reads."""
        return prod(self.weight.shape[1:])

    def tensors(self, *shape: int) -> dict[str, Floats]:
        """Return the tensors by their roles, with the weight as (outputs, *shape)."""
        weight = {"weight": self.weight.reshape(-1, *shape)}
        return weight if self.bias is None else weight | {"bias": self.bias}


class NormWeights(NamedTuple):
    """A batch norm's tensors, under the file's own name for it."""

    name: str
    arrays: Sequence[Floats]
    """In the order of `NORM_ROLES`."""
    epsilon: float = 1e-5

    def tensors(self, channels: int) -> dict[str, Floats]:
        """Return the tensors by their roles. Refuse any shape but (channels,)."""
        tensors = dict(zip(NORM_ROLES, self.arrays, strict=True))
        for role, array in tensors.items():
            check_shape(f"the {role} of {self.name}", array, (channels,))
        return tensors


class ModelBuilder:
    """Takes another library's layers in order, checks that they fit together, and gives them the paper's names."""

    def __init__(self, in_channels: int = 3) -> None:
        self.layers: list[Layer] = []
        self.in_channels = in_channels
        self.channels = in_channels
        """Of the last layer's output."""
        self.size: int | None = None
        """The side of a training image, if the file tells."""
        self.image_width: int | None = None
        """Its width, if the head flattens an oblong map. `size` is then its height."""
        self.asks_if_unclear = False
        """Whether to ask, rather than take the last map to be square, where the weights leave that open."""
        self._tensors: dict[str, Floats] = {}
        self._kernels: list[list[int]] = [[]]
        """The kernel sizes in each block. A pool starts a new one."""
        self._linears: list[LayerWeights] = []
        self._has_global_pool = False
        self._place = [0]
        """The numbers in the name of the last layer with weights, which the layers after it share."""

    @property
    def is_flat(self) -> bool:
        """Whether the last map has one position."""
        return self._has_global_pool or bool(self._linears)

    def add_conv(self, weights: LayerWeights, **settings: Any) -> None:
        """Add a convolution with these `settings` of a `Conv`. Without them it is a VGG's, and keeps the map's size."""
        if self.is_flat:
            raise VGGError(f"the convolution {weights.name} is in the head, unlike in a VGG")
        odd = weights.weight.shape[-1] | 1 if weights.weight.ndim == 4 else 3  # `check` refuses an even one
        settings = {"kernel": odd, "padding": odd // 2} | settings
        shape = self.channels // settings.get("groups", 1), settings["kernel"], settings["kernel"]
        weights.check(*shape)
        self._kernels[-1].append(settings["kernel"])
        self._place = [len(self._kernels), len(self._kernels[-1])]
        self.channels = weights.outputs
        layer = Conv(layer_name(Conv, *self._place), channels=self.channels, bias=weights.bias is not None, **settings)
        self._add(layer, **weights.tensors(*shape))

    def add_linear(self, weights: LayerWeights) -> None:
        """Add a linear layer, whose weight has a row or a filter for each output. The first covers the last map."""
        inputs = weights.inputs
        rows = columns = 1 if self.is_flat else max(1, isqrt(inputs // self.channels))
        if self.size and self.image_width and not self.is_flat:
            rows, columns = self.map_side(self.size), self.map_side(self.image_width)
        elif inputs != self.channels * rows * columns:
            for other in self._linears:
                if other.inputs == inputs:
                    raise two_heads_error(other.name, weights.name)
            if not self.is_flat and inputs > self.channels and inputs % self.channels == 0:
                positions = inputs // self.channels
                raise VGGError(f"{weights.name} reads an oblong map of {positions} positions, and {NO_MAP_SHAPE}")
        shape = self.channels, rows, columns
        weights.check(*shape if weights.weight.ndim == 4 else [prod(shape)])
        self._linears.append(weights)
        self._place = [5 + len(self._linears)]
        self.channels = len(weights.weight)
        name = layer_name(FullyConnected, *self._place)
        layer = FullyConnected(
            name, channels=self.channels, kernel=rows, kernel_width=columns, bias=weights.bias is not None
        )
        self._add(layer, **weights.tensors(*shape))

    def add_norm(self, norm: NormWeights) -> None:
        self._add(BatchNorm(layer_name(BatchNorm, *self._place), epsilon=norm.epsilon), **norm.tensors(self.channels))

    def add_relu(self) -> None:
        self._add(ReLU(layer_name(ReLU, *self._place)))

    def add_dropout(self, rate: float = 0.5) -> None:
        self._add(Dropout(layer_name(Dropout, *self._place), rate=rate))

    def add_pool(self, kind: type[Pool], round_up: bool, **window: int) -> None:
        """Add a pool, which ends a block. Without another `window` it is 2x2, with a stride of 2."""
        self._add(kind(layer_name(kind, len(self._kernels)), round_up=round_up, **window))
        self._kernels.append([])

    def add_global_pool(self, kind: type[GlobalPool] = GlobalPool) -> None:
        self._add(kind("average" if kind is GlobalPool else "maximum"))
        self._has_global_pool = True

    def add_trunk(self, convs: Sequence[LayerWeights], lengths: Sequence[int], pools: int, round_up: bool) -> None:
        """Add the convolutions, each with a ReLU, in blocks of these lengths. The first `pools` end in a max-pool."""
        check_first_layer(convs)
        if pools not in (len(lengths), len(lengths) - 1):
            raise VGGError(f"it has {pools} pools for {len(lengths)} blocks, so a layer is missing or it is not a VGG")
        remaining = iter(convs)
        for block, length in enumerate(lengths):
            for conv in islice(remaining, length):
                self.add_conv(conv)
                self.add_relu()
            if block < pools:
                self.add_pool(MaxPool, round_up)

    def guess_trunk(self, convs: Sequence[LayerWeights], pools: int | None, round_up: bool) -> None:
        """Add a trunk whose blocks follow from the names, or else from the numbers of convolutions and of `pools`."""
        check_first_layer(convs)
        by_width = [len(list(block)) for _, block in groupby(convs, lambda conv: conv.outputs)]
        guesses = (*USUAL_BLOCKS, by_width)
        fitting = (blocks for blocks in guesses if sum(blocks) == len(convs) and len(blocks) == (pools or 5))
        if not (lengths := blocks_by_name([conv.name for conv in convs]) or next(fitting, [])):
            raise VGGError(f"it does not record where its pools are: {SAVE_ALL}")
        pools = len(lengths) if pools is None else pools
        if pools == len(lengths):
            check_no_conv_missing(lengths)
        self.add_trunk(convs, lengths, pools, round_up)

    def add_head(self, linears: Sequence[LayerWeights], norms: Mapping[str, NormWeights] | None = None) -> None:
        """Add linear layers with ReLU and dropout between them. `norms` are by the name of the layer before each."""
        lacks_output = len(linears) == 2 and linears[0].outputs == linears[1].outputs  # they are fc6 and fc7
        for linear in linears:
            self.add_linear(linear)
            if norms and linear.name in norms:
                self.add_norm(norms[linear.name])
            if linear is not linears[-1] or lacks_output:
                self.add_relu()
                self.add_dropout()

    def build(self, spec: InputSpec | None) -> Model:
        """Return the model. Without the `spec` of its input, the layers must be a published model's."""
        if spec is None:
            self.build(conventions.ANY)  # a fault in the layers comes before the question
            spec = self._published_input()
        if not self._kernels[0]:
            raise VGGError("it does not start with a convolution, so it is not a VGG")
        layers, tensors = self.layers.copy(), self._tensors.copy()
        size = self.size or spec.size
        if head := [layer for layer in layers if isinstance(layer, FullyConnected)]:
            if layers[-1] is not head[-1]:
                raise VGGError(f"the output layer, which should follow {self._linears[-1].name}, is missing")
            if len(head) < 3:  # the output layer is always fc8
                layers[-1] = replace(head[-1], name="fc8")
                tensors = {key.replace(f"{head[-1].name}.", "fc8."): array for key, array in tensors.items()}
            if not self._has_global_pool:
                size = self._flattened_size(head[0].kernel, size, spec)
        architecture = Architecture(
            self._name(), tuple(layers), size or USUAL_SIZE, in_channels=self.in_channels, image_width=self.image_width
        )
        return make_model(architecture, tensors, spec)

    def map_side(self, side: int) -> int:
        """Return what the trunk so far leaves of an image's side."""
        for layer in self.layers:
            if isinstance(layer, Window) and not isinstance(layer, FullyConnected):
                side = layer.output_side(side)
        return side

    def _flattened_size(self, kernel: int, size: int | None, spec: InputSpec) -> int:
        """Return the training size for a head that covers the last map: `size` once checked, or else the usual one."""
        first = self._linears[0]
        usual = kernel * 2 ** (len(self._kernels) - 1)
        if size:
            if self.map_side(size) != kernel:
                raise VGGError(
                    f"{first.name} does not fit images of {size} pixels: it fits those of {usual} or a little more, "
                    "unless the layers are padded or pooled in another way than a VGG's"
                )
        elif first.weight.ndim == 2 and spec is not conventions.ANY:
            shape = _guess_map_shape(first.weight, kernel**2)
            if shape == "oblong" or (shape == "unclear" and self.asks_if_unclear):
                raise VGGError(
                    f"{first.name} may read an oblong map, and {NO_MAP_SHAPE}: if the training images were square, "
                    f"add their side to the convention, as in --convention x/255@{usual}"
                )
        return size or usual

    def _published_input(self) -> InputSpec:
        """Return the input of the published model that these layers are. For any other, ask the user."""
        first_weight = self._tensors["conv1_1.weight"]
        if spec := conventions.by_weights(first_weight, [len(linear.weight) for linear in self._linears]):
            return spec
        raise conventions.unrecognised(first_weight)

    def _add(self, layer: Layer, **tensors: Floats) -> None:
        while any(other.name == layer.name for other in self.layers):  # as with a batch norm on both sides of a pool
            layer = replace(layer, name=f"{layer.name}b")
        self.layers.append(layer)
        self._tensors |= {f"{layer.name}.{role}": array for role, array in tensors.items()}

    def _name(self) -> str:
        """Return the name of Table 1's column with these kernels, or else `vgg`."""
        kernels = tuple(tuple(block) for block in self._kernels if block)
        name = next((name for name, column in COLUMNS.items() if column.kernels == kernels), "vgg")
        return f"{name}_bn" if any(isinstance(layer, BatchNorm) for layer in self.layers) else name


def make_model(architecture: Architecture, tensors: Mapping[str, Floats], spec: InputSpec) -> Model:
    """Return a model that takes RGB, in float32. Batch norm's counters restart, and 1000 classes are ImageNet's."""
    spec = conventions.for_channels(spec, architecture.in_channels)
    first = architecture.layers[0]
    if spec.bgr and not (isinstance(first, Conv) and first.groups == 1):
        raise VGGError(f"BGR can be read only by a first convolution that sees all three colours, unlike {first.name}")
    counters = (key for key, shape in architecture.tensor_shapes.items() if not shape)
    arrays: dict[str, Any] = {key: np.zeros((), np.int64) for key in counters}
    for key, array in tensors.items():
        reads_bgr = spec.bgr and key.startswith(f"{first.name}.") and array.ndim == 4
        arrays[key] = np.ascontiguousarray(array[:, ::-1] if reads_bgr else array, np.float32)
    labels = imagenet_labels() if architecture.head and architecture.class_count == 1000 else ()
    # The usual crop of 224 from 256 is ImageNet's custom. Other classifiers are tested at their training size.
    is_imagenets = bool(labels) and architecture.input_shape[1:] == (USUAL_SIZE, USUAL_SIZE)
    protocol = None if is_imagenets or not architecture.head else Protocol.uncropped(architecture.shorter_side)
    return Model(architecture, arrays, spec.convention, labels, protocol)


def blocks_by_name(convs: Sequence[str]) -> list[int]:
    """Return the blocks' lengths if all names are like conv3_2 or block3_conv2, or else []. Refuse a gap in them."""
    matches = [re.fullmatch(r"(?:conv|block)(\d+)_(?:conv)?(\d+)", name) for name in convs]
    places = [(int(match[1]), int(match[2])) for match in matches if match]
    if len(places) < len(convs):
        return []
    lengths = [len(list(block)) for _, block in groupby(places, lambda place: place[0])]
    gapless = [(block, position + 1) for block, length in enumerate(lengths, 1) for position in range(length)]
    for name, place, gapless_place in zip(convs, places, gapless, strict=True):
        if place != gapless_place:
            raise VGGError(f"a convolution is missing before {name}")
    return lengths


def check_first_layer(layers: Sequence[LayerWeights]) -> None:
    """Refuse a first layer that no VGG has, since what a VGG has after it would be put there."""
    first = layers[0] if layers else None
    if first and first.weight.ndim == 4 and (channels := first.weight.shape[1]) != 3:
        raise VGGError(f"it takes {channels}-channel images, unlike a VGG, and does not record its padding: {SAVE_ALL}")
    if first and first.weight.shape == (3, 3, 1, 1):
        raise VGGError(
            f"its first layer, {first.name}, only converts colours, as in the normalised encoders of WCT and AdaIN, "
            "and the file does not record the padding and activations of such a network"
        )


def check_no_conv_missing(lengths: Sequence[int]) -> None:
    """Refuse blocks that are a usual VGG's but for one convolution, which the shapes would not give away."""
    for usual in USUAL_BLOCKS:
        for block, length in enumerate(usual):
            if list(lengths) == [*usual[:block], length - 1, *usual[block + 1 :]]:
                raise VGGError(f"the layer conv{block + 1}_{length} of VGG-{sum(usual) + 3} is missing")


def _guess_map_shape(weight: Floats, positions: int) -> Literal["square", "oblong", "unclear"]:
    """Judge whether a linear layer reads a square map, since 16 positions could as well be 2x8.

    `weight` is (outputs, channels * positions). Training makes the weights of neighbouring positions alike.
    """
    side = isqrt(positions)
    widths = [width for width in range(1, positions + 1) if positions % width == 0 and width != side]
    oblong_widths = [width for width in widths if positions / MAX_ASPECT <= width**2 <= positions * MAX_ASPECT]
    if not oblong_widths:
        return "square"
    samples = weight.reshape(-1, positions)[:MAX_SAMPLES]
    if len(samples) < 2:
        return "unclear"
    with np.errstate(all="ignore"):  # constant weights have no correlation, and count as unclear
        correlations = np.corrcoef(samples, rowvar=False)

    def neighbour_correlation(width: int) -> float:
        across = np.diagonal(correlations, 1)[np.arange(1, positions) % width > 0]
        return float(np.concatenate([across, np.diagonal(correlations, width)]).mean())

    lead = neighbour_correlation(side) - max(map(neighbour_correlation, oblong_widths))
    needed = max(MIN_LEAD, STANDARD_ERRORS / sqrt(samples.size))
    if lead > needed:
        return "square"
    return "oblong" if lead < -needed else "unclear"


def branch_error(layer: str, sources: Sequence[str]) -> VGGError:
    """Return the error for a layer that reads anything but the one before it."""
    return VGGError(
        f"its layer {layer} reads {' and '.join(sources)}, not just the layer before it, and a VGG is one chain: "
        "save it with one head and no branches"
    )


def two_heads_error(first: str, second: str) -> VGGError:
    """Return the error for two linear layers that read the same input."""
    return VGGError(f"{first} and {second} look like two heads, and a VGG is one chain: save it with one head")


def check_shape(what: str, array: Floats, shape: tuple[int, ...]) -> None:
    """Refuse an array that is not of floats, or has another shape."""
    if array.dtype.kind != "f":
        raise VGGError(f"{what} is {array.dtype}, and quantised weights cannot be used")
    if array.shape != shape or not array.size:
        raise VGGError(f"{what} has shape {array.shape}, where the other layers need {shape}")


def get_tensor(tensors: Mapping[str, Floats], key: str) -> Floats:
    """Return the tensor under this key, which must be there."""
    if key not in tensors:
        raise VGGError(f"the tensor {key} is missing")
    return tensors[key]
