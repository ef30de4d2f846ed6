"""How shapes, strides and receptive fields change along a chain of layers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vggnet.architecture.layers import GlobalPool, Layer, Shape, Window

MAX_SCALE = 2048
"""The largest shorter side that an image can be resized to."""


class ReceptiveField(NamedTuple):
    """The input pixels that a map's position sees, along either axis. An oblong kernel counts as its longer side."""

    size: int = 1
    stride: int = 1
    """Pixels between the fields of neighbouring positions."""
    start: int = 0
    """The first pixel that position 0 sees. It is negative where there is padding."""

    def after(self, kernel: int, stride: int, padding: int) -> ReceptiveField:
        """Return the field behind one more window."""
        return ReceptiveField(
            size=self.size + (kernel - 1) * self.stride,
            stride=self.stride * stride,
            start=self.start - padding * self.stride,
        )


class LayerGeometry(NamedTuple):
    layer: Layer
    input: Shape
    output: Shape
    field: ReceptiveField


def walk(layers: Iterable[Layer], shape: Shape) -> Iterator[LayerGeometry]:
    """Yield each layer's shapes and receptive field, for an input of this shape.

    >>> from vggnet.architecture import build
    >>> *_, last = walk(build("vgg16").up_to("pool5"), Shape(3, 224, 224))
    >>> last.output, last.field
    (Shape(channels=512, height=7, width=7), ReceptiveField(size=212, stride=32, start=-90))
    """
    field = ReceptiveField()
    for layer in layers:
        field = field.after(*layer.window_on(shape))
        output = layer.output(shape)
        yield LayerGeometry(layer, shape, output, field)
        shape = output


class WindowStep(NamedTuple):
    """A layer's window, and the size of its output."""

    kernel: int
    stride: int
    padding: int
    height: int
    width: int


def steps_through(layers: Iterable[Layer | None], shape: Shape) -> tuple[WindowStep, ...]:
    """Return the window and output size of each layer that has a window, for an input of this shape."""
    windows = walk((layer for layer in layers if isinstance(layer, Window | GlobalPool)), shape)
    return tuple(WindowStep(*step.layer.window_on(step.input), *step.output[1:]) for step in windows)


def receptive_field(layers: Iterable[Layer]) -> ReceptiveField:
    """Return the field of the last layer for an input of any size. A global pool has none, and is passed over."""
    field = ReceptiveField()
    for layer in layers:
        if isinstance(layer, Window):
            field = field.after(layer.extent, layer.stride, layer.padding)
    return field


def smallest_sides(layers: Iterable[Layer]) -> tuple[int, int]:
    """Return the least height and width that leave the last layer one position."""
    sides = 1, 1
    for layer in reversed(tuple(layers)):
        if isinstance(layer, Window):
            sides = layer.smallest_sides(*sides)
    return sides


def smallest_input(layers: Iterable[Layer]) -> int:
    """Return the side of the smallest square that leaves the last layer one position."""
    return max(smallest_sides(layers))
