"""Cuts images into overlapping tiles whose features, in their cores, equal those of the whole image.

With terms that add up across tiles, this gives the exact loss and gradient in bounded memory (Galerne et al., arXiv
2212.13459).
"""

import warnings
from collections.abc import Collection, Iterator
from itertools import product
from math import isqrt
from typing import NamedTuple

from torch import Tensor

from vggnet.architecture import Architecture, GlobalPool, Shape
from vggnet.architecture.geometry import receptive_field, smallest_input, walk
from vggnet.architecture.layers import check_square_kernels
from vggnet.nn.losses.terms import PIXELS

MIN_CORE = 24


class Span(NamedTuple):
    """Along one axis, in pixels: a tile's start and stop, and those of its core. The last core runs to the end."""

    start: int
    stop: int
    core_start: int
    core_stop: int | None

    def core(self, stride: int, origin: int) -> slice:
        stop = None if self.core_stop is None else (self.core_stop - origin) // stride
        return slice((self.core_start - origin) // stride, stop)


class Tile(NamedTuple):
    """A rectangle of an image: a core, whose features count, within a halo that they see."""

    rows: Span
    columns: Span

    def cut(self, x: Tensor) -> Tensor:
        return x[:, :, self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    def core(self, maps: Tensor, stride: int) -> Tensor:
        """Return the part of this tile's maps that counts."""
        return maps[:, :, self.rows.core(stride, self.rows.start), self.columns.core(stride, self.columns.start)]

    def clear_halo(self, maps: Tensor, stride: int) -> None:
        for span, view in ((self.rows, maps), (self.columns, maps.mT)):
            core = span.core(stride, span.start)
            view[:, :, : core.start].zero_()
            if core.stop is not None:
                view[:, :, core.stop :].zero_()

    def place(self, whole_maps: Tensor, stride: int) -> Tensor:
        """Return the core's place in the whole image's maps. Statistics have no positions, and are returned whole."""
        if whole_maps.ndim != 4:
            return whole_maps
        return whole_maps[:, :, self.rows.core(stride, 0), self.columns.core(stride, 0)]


class Tiler:
    """Chooses tiles for a network, as far as the deepest of some layers."""

    def __init__(self, architecture: Architecture, names: Collection[str]) -> None:
        self.layers = architecture.up_to(max((name for name in names if name != PIXELS), key=architecture.index))
        self.channels = architecture.in_channels
        check_square_kernels(self.layers, "a loss")
        self.smallest_side = smallest_input(self.layers)
        fields = {layer.name: receptive_field(self.layers[:depth]) for depth, layer in enumerate(self.layers, 1)}
        self.strides = {PIXELS: 1} | {name: field.stride for name, field in fields.items()}
        self.grid = self.strides[self.layers[-1].name]
        """Tiles start at multiples of this, so that their pools line up with the whole image's."""
        reach = max(max(-field.start, field.start + field.size - field.stride) for field in fields.values())
        self.halo = _round_up(reach, self.grid)
        """How far a position sees beyond its own square of pixels."""

    def shapes(self, height: int, width: int) -> dict[str, Shape]:
        """Return each layer's output shape for one image."""
        shape = Shape(self.channels, height, width)
        return {PIXELS: shape} | {step.layer.name: step.output for step in walk(self.layers, shape)}

    def split(self, images: int, height: int, width: int, max_pixels: int) -> tuple[list[slice], list[Tile]]:
        """Return batches of images, and the tiles of each, so that no piece has more than `max_pixels`."""
        batch_size = max(1, max_pixels // (height * width))
        batches = [slice(start, start + batch_size) for start in range(0, images, batch_size)]
        if height * width <= max_pixels or any(isinstance(layer, GlobalPool) for layer in self.layers):
            return batches, [Tile(Span(0, height, 0, None), Span(0, width, 0, None))]
        smallest = _round_up(max(MIN_CORE, self.halo // 2), self.grid)
        choices = [
            (rows, columns)
            for rows, columns in product(self._cuts(height, smallest), self._cuts(width, smallest))
            if _longest(rows) * _longest(columns) <= max_pixels
        ]
        if not choices:
            choices = [(list(self._cuts(height, smallest))[-1], list(self._cuts(width, smallest))[-1])]
            sides = "x".join(str(_longest(spans)) for spans in choices[0])
            warnings.warn(
                f"the memory budget, which counts bytes, holds {isqrt(max_pixels)}x{isqrt(max_pixels)} pixels, "
                f"but {self.layers[-1].name} needs tiles of {sides}, which are used instead",
                stacklevel=2,
            )
        rows, columns = min(choices, key=lambda choice: _total(choice[0]) * _total(choice[1]))
        return batches, [Tile(*spans) for spans in product(rows, columns)]

    def _cuts(self, side: int, smallest: int) -> Iterator[list[Span]]:
        """Yield ever finer ways to cut a side. The cores at the ends are longer, since they need only one halo."""
        yield [Span(0, side, 0, None)]
        inner, count = side - 2 * self.halo, 2
        while inner >= count * smallest:
            borders = [self.halo + inner * index // count // self.grid * self.grid for index in range(1, count)]
            yield [
                Span(max(0, start - self.halo), side if stop is None else stop + self.halo, start, stop)
                for start, stop in zip([0, *borders], [*borders, None], strict=True)
            ]
            count += 1 + count // 16


def _round_up(value: int, step: int) -> int:
    return (value + step - 1) // step * step


def _longest(spans: list[Span]) -> int:
    return max(span.stop - span.start for span in spans)


def _total(spans: list[Span]) -> int:
    return sum(span.stop - span.start for span in spans)
