"""Turns a convolution with a dilation or another kind of padding into a plain one, by copying its maps.

Its input is padded first. With a dilation of d, the pixels that lie d apart then form an image of their own, and the
d² such images go through the plain filters as one batch. So Winograd's method serves these layers too.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from vggnet.architecture import Conv, Shape
from vggnet.engine.cpu.kernels.jobs import Map
from vggnet.engine.cpu.kernels.memory import ceil_div
from vggnet.engine.cpu.plan.builder import add_clearing, add_copy
from vggnet.engine.cpu.runtime.program import Program


class PlainForm:
    """A plain convolution `conv`, from maps `input` to maps `output`, that does the work of another on other maps."""

    def __init__(self, program: Program, conv: Conv, input: Map, output: Map, panel_width: int) -> None:
        self._program, self._original, self._input, self._output = program, conv, input, output
        self.conv = replace(conv, padding=0, extra_padding=0, padding_mode="zeros", dilation=1)
        padded = Shape(input.channels, input.height + conv.total_padding, input.width + conv.total_padding)
        self.input = self._padded = program.new_map("padded", input.images, padded)
        self.output = output
        if conv.dilation > 1:
            self._phases = list(product(*(range(min(conv.dilation, side)) for side in output.shape[1:])))
            part = Shape(input.channels, *(ceil_div(side, conv.dilation) for side in padded[1:]))
            images = input.images * len(self._phases)
            self.input = program.new_map("split input", images, part)
            self.output = program.new_map("split output", images, self.conv.output(part), panel_width)

    def add_input(self) -> None:
        """Add the steps that write the plain convolution's input."""
        if self._original.padding_mode == "zeros":
            add_clearing(self._program, self._padded)
        for source, place in self._padding_parts():
            add_copy(self._program, source, place)
        self._add_split(self._padded, self.input)

    def add_output(self) -> None:
        """Add the steps that write the real output from the plain convolution's."""
        self._add_merge(self.output, self._output)

    def add_output_gradient(self) -> None:
        """Add the reverse of `add_output`, where the maps are gradients."""
        self._add_split(self._output, self.output)

    def add_input_gradient(self) -> None:
        """Add the reverse of `add_input`, where the maps are gradients."""
        if self.input is not self._padded:
            add_clearing(self._program, self._padded)
            self._add_merge(self.input, self._padded)
        for index, (source, place) in enumerate(self._padding_parts()):
            add_copy(self._program, place, source, accumulate=index > 0)

    def _padding_parts(self) -> Iterator[tuple[Map, Map]]:
        """Yield each part of the input with a place that it has in the padded map. The first is all of it."""
        rows, columns = (self._segments(side) for side in self._input.shape[1:])
        for (top, new_top, height), (left, new_left, width) in product(rows, columns):
            yield self._input.crop(top, left, height, width), self._padded.crop(new_top, new_left, height, width)

    def _segments(self, side: int) -> list[tuple[int, int, int]]:
        """Return the start, the padded start and the length of a whole axis, and then of each line of padding."""
        conv = self._original
        segments = [(0, conv.padding, side)]
        if conv.padding_mode != "zeros":
            for line in (*range(-conv.padding, 0), *range(side, side + conv.padding + conv.extra_padding)):
                edge = min(max(line, 0), side - 1)
                segments.append((2 * edge - line if conv.padding_mode == "reflect" else edge, line + conv.padding, 1))
        return segments

    def _add_split(self, whole: Map, batch: Map) -> None:
        if batch is not whole:
            add_clearing(self._program, batch)  # since the last phases may be a line short
            for spaced, part in self._phase_parts(whole, batch):
                add_copy(self._program, spaced, part)

    def _add_merge(self, batch: Map, whole: Map) -> None:
        if batch is not whole:
            for spaced, part in self._phase_parts(whole, batch):
                add_copy(self._program, part, spaced)

    def _phase_parts(self, whole: Map, batch: Map) -> Iterator[tuple[Map, Map]]:
        """Yield each set of pixels that lie a dilation apart, with its place in the batch."""
        step = self._original.dilation
        for index, (top, left) in enumerate(self._phases):
            height, width = ceil_div(whole.height - top, step), ceil_div(whole.width - left, step)
            part = batch.image(index * whole.images)._replace(images=whole.images)
            yield whole.crop(top, left, height, width, step), part.crop(0, 0, height, width)
