"""Counts an architecture's parameters, compute and memory: by layer, by block and in total.

MACs count convolutions and fully connected layers alone, as PyTorch's FLOP counter does.

Training memory is what autograd saves on a CPU. A ReLU keeps its output, dropout its mask, a global average pool
nothing, and the other layers their input. A max-pool also keeps an index for each output, and RepVGG's branches what
their convolutions give. Uneven padding, or any but zeros, keeps a padded copy. LRN is counted with one divisor for each
output, though PyTorch keeps more.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

from vggnet.analysis.text import share
from vggnet.architecture import Architecture, Layer, Shape
from vggnet.architecture.geometry import smallest_input, walk
from vggnet.architecture.layers import (
    LRN,
    BranchedConv,
    Conv,
    Dropout,
    GlobalMaxPool,
    GlobalPool,
    L2Pool,
    MaxPool,
    ReLU,
)

DTYPE_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
INDEX_BYTES = 8
"""PyTorch's max-pool saves each winner's place as an int64."""


@dataclass(frozen=True)
class Cost:
    """The figures of a layer, or of several in a row. Compute and activations are for the whole batch."""

    name: str
    output: Shape
    """For one image."""
    output_bytes: int
    parameters: int = 0
    macs: int = 0
    """Multiply-accumulates: one for each use of a filter's weight."""
    weight_bytes: int = 0
    """The parameters, and batch norm's running statistics."""
    inference_bytes: int = 0
    """The most that is needed at once: a layer's input and its output."""
    training_bytes: int = 0
    """What is kept for the backward pass."""
    stride: int = 1
    """The input pixels between neighbouring outputs."""
    receptive_field: int = 1
    """The side of the square of input pixels on which one output depends."""
    covers_input: bool = False
    """Whether the receptive field is at least the input's longer side."""

    @property
    def flops(self) -> int:
        """A multiplication and an addition for each MAC."""
        return 2 * self.macs

    def to_data(self) -> dict[str, Any]:
        """Return the figures for JSON."""
        return asdict(self) | {"output": list(self.output), "flops": self.flops}


@dataclass(frozen=True, repr=False)
class CostSheet:
    """An architecture's costs at one input size, batch size and number type. Index it by a layer's name."""

    architecture: Architecture
    title: str
    """The architecture's name, with what was changed."""
    input: Shape
    batch: int
    dtype: str

    @cached_property
    def _costs(self) -> tuple[Cost, ...]:
        """The input, and then each layer."""
        return tuple(_layer_costs(self.architecture.layers, self.input, self.batch, DTYPE_BYTES[self.dtype]))

    @property
    def layers(self) -> tuple[Cost, ...]:
        return self._costs[1:]

    def __getitem__(self, name: str) -> Cost:
        return self._costs[self.architecture.index(name) + 1]

    def before(self, name: str) -> Cost:
        """Return the cost of the layer, or the input, that feeds this one."""
        return self._costs[self.architecture.index(name)]

    def layer(self, name: str) -> Layer:
        """Return the layer of this name, with its settings."""
        return self.architecture.layers[self.architecture.index(name)]

    def grouped(self, *hidden: type[Layer]) -> list[Cost]:
        """Return the layers' costs for a table or a plot. Those of the `hidden` kinds count with the layer before."""
        groups: list[list[Cost]] = []
        for layer, cost in zip(self.architecture.layers, self.layers, strict=True):
            if not (groups and isinstance(layer, hidden)):
                groups.append([])
            groups[-1].append(cost)
        return [_combine(group[0].name, group) for group in groups]

    @cached_property
    def blocks(self) -> tuple[Cost, ...]:
        numbered = enumerate(self.architecture.blocks, 1)
        return tuple(_combine(f"block{number}", self._costs_of(layers)) for number, layers in numbered)

    @cached_property
    def trunk(self) -> Cost:
        return _combine("trunk", self.blocks, self._costs[len(self.architecture.trunk_layers)])

    @cached_property
    def head(self) -> Cost:
        """All zeros for a trunk alone."""
        return _combine("head", self._costs_of(self.architecture.head), self._costs[-1])

    @cached_property
    def total(self) -> Cost:
        return _combine("total", self.layers)

    @property
    def fused(self) -> Self:
        """The same for the plain form, which is what the engine runs."""
        plain = self.architecture.fused
        return replace(self, architecture=plain, title=self.title.replace(self.architecture.name, plain.name, 1))

    @property
    def parameters(self) -> int:
        return self.total.parameters

    @property
    def macs(self) -> int:
        return self.total.macs

    @property
    def flops(self) -> int:
        return self.total.flops

    @property
    def depth(self) -> int:
        """The number of layers with filters, which gives VGG-16 its name."""
        return sum(isinstance(layer, Conv) for layer in self.architecture.layers)

    @property
    def trunk_convs(self) -> list[Cost]:
        return self._costs_of(layer for layer in self.architecture.trunk_layers if isinstance(layer, Conv))

    @property
    def last_conv(self) -> Cost:
        """The trunk's last convolution; in a trunk without one, the input."""
        return (self._costs[0], *self.trunk_convs)[-1]

    @property
    def smallest_input(self) -> int:
        return smallest_input(self.architecture.layers)

    @property
    def smallest_trunk_input(self) -> int:
        return smallest_input(self.architecture.trunk_layers)

    @property
    def setting(self) -> str:
        """The input size, batch size and number type, for a heading."""
        return f"{self.input.height}x{self.input.width}, batch {self.batch}, {self.dtype}"

    def to_data(self) -> dict[str, Any]:
        """Return the totals, the parts and the layers for JSON.

        The document itself has the total's `Cost`. Each part and layer also has `parameter_share` and `mac_share`, as
        fractions. A RepVGG's training form adds the plain form's total as `fused`.
        """

        def part(cost: Cost) -> dict[str, Any]:
            parameter_share, mac_share = share(cost.parameters, self.parameters), share(cost.macs, self.macs)
            return cost.to_data() | {"parameter_share": parameter_share, "mac_share": mac_share}

        kinds = (layer["kind"] for layer in self.architecture.to_data()["layers"])
        blocks = zip(self.blocks, self.architecture.blocks, strict=True)
        fused = {"fused": self.fused.total.to_data()} if self.architecture.has_branches else {}
        return self.total.to_data() | {
            **fused,
            "name": self.title,
            "input": list(self.input),
            "batch": self.batch,
            "dtype": self.dtype,
            "depth": self.depth,
            "smallest_input": self.smallest_input,
            "smallest_trunk_input": self.smallest_trunk_input,
            "trunk": part(self.trunk),
            "head": part(self.head),
            "blocks": [part(cost) | {"layers": [layer.name for layer in layers]} for cost, layers in blocks],
            "layers": [part(cost) | {"kind": kind} for cost, kind in zip(self.layers, kinds, strict=True)],
        }

    def _costs_of(self, layers: Iterable[Layer]) -> list[Cost]:
        return [self[layer.name] for layer in layers]


def _layer_costs(layers: Sequence[Layer], input_shape: Shape, batch_size: int, item_bytes: int) -> Iterator[Cost]:
    """Yield the cost of the input, named `input`, and then of each layer."""
    longer_side = max(input_shape[1:])
    yield Cost("input", input_shape, batch_size * prod(input_shape) * item_bytes, covers_input=longer_side == 1)
    input_is_saved = False  # by the ReLU before, so that it must not be counted twice
    for index, (layer, shape, output, field) in enumerate(walk(layers, input_shape)):
        input_bytes = batch_size * prod(shape) * item_bytes
        outputs = batch_size * prod(output)
        tensors = layer.parameters(shape.channels).values()
        parameters = sum(map(prod, tensors))
        statistics = sum(prod(sides) for sides in layer.statistics(shape.channels).values() if sides)
        saved_inputs = _padded_copy(layer, shape)
        if not input_is_saved and _saves_input(layer, is_first=index == 0):
            saved_inputs += prod(shape)
        yield Cost(
            layer.name,
            output,
            output_bytes=outputs * item_bytes,
            parameters=parameters,
            macs=outputs * sum(prod(sides[1:]) for sides in tensors if len(sides) == 4),
            weight_bytes=(parameters + statistics) * item_bytes,
            inference_bytes=input_bytes + outputs * item_bytes * _output_buffers(layer),
            training_bytes=batch_size * saved_inputs * item_bytes
            + outputs * _saved_bytes_per_output(layer, item_bytes),
            stride=field.stride,
            receptive_field=field.size,
            covers_input=field.size >= longer_side,
        )
        input_is_saved = isinstance(layer, ReLU) or (input_is_saved and isinstance(layer, Dropout) and not layer.rate)


def _output_buffers(layer: Layer) -> int:
    """Return how many maps of the output's size a layer holds at once in inference."""
    if isinstance(layer, BranchedConv):
        return 3  # the sum so far, and the next branch before and after its batch norm
    return 0 if isinstance(layer, Dropout) else 1


def _pads_a_copy(conv: Conv) -> bool:
    """Return whether its padding is a step of its own, since PyTorch's convolution has only zeros all round."""
    return bool(conv.extra_padding or (conv.padding and conv.padding_mode != "zeros"))


def _padded_copy(layer: Layer, shape: Shape) -> int:
    """Return the number of values in the padded copy of one input that a layer keeps in training, if it makes one."""
    if not (isinstance(layer, Conv) and _pads_a_copy(layer)):
        return 0
    return shape.channels * (shape.height + layer.total_padding) * (shape.width + layer.total_padding)


def _saves_input(layer: Layer, is_first: bool) -> bool:
    """Return whether a layer keeps its input for the backward pass."""
    if isinstance(layer, Conv) and _pads_a_copy(layer):  # only for the padding's gradient, and the image needs none
        return layer.padding_mode != "zeros" and not is_first
    return isinstance(layer, GlobalMaxPool) or not isinstance(layer, ReLU | Dropout | GlobalPool)


def _saved_bytes_per_output(layer: Layer, item_bytes: int) -> int:
    """Return what the backward pass needs beside the input: the winner's place, the output, the divisor or the mask."""
    if isinstance(layer, MaxPool | GlobalMaxPool):
        return INDEX_BYTES
    if isinstance(layer, BranchedConv):  # what its two convolutions give to their batch norms
        return 2 * item_bytes
    return item_bytes if isinstance(layer, ReLU | LRN | L2Pool) or (isinstance(layer, Dropout) and layer.rate) else 0


def _combine(name: str, costs: Sequence[Cost], last: Cost | None = None) -> Cost:
    """Return the cost of consecutive layers. Shape and field are those of `last`, by default the last of them."""
    return replace(
        last or costs[-1],
        name=name,
        parameters=sum(cost.parameters for cost in costs),
        macs=sum(cost.macs for cost in costs),
        weight_bytes=sum(cost.weight_bytes for cost in costs),
        inference_bytes=max((cost.inference_bytes for cost in costs), default=0),
        training_bytes=sum(cost.training_bytes for cost in costs),
    )
