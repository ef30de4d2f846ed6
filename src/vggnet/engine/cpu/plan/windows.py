"""Turns a convolution with a dilation or another kind of padding into a plain one, by copying its maps.

Its input is padded first. With a dilation of d, the pixels that lie d apart then form an image of their own, and the
d² such images go through the plain filters as one batch. So Winograd's method serves these layers too.

An oblong kernel's windows are copied out, each into the channels of one pixel, and go through 1x1 filters.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from vggnet.architecture import Conv, FullyConnected, Shape
from vggnet.architecture.layers import is_oblong
from vggnet.engine.cpu.kernels.jobs import Map
from vggnet.engine.cpu.kernels.memory import ceil_div
from vggnet.engine.cpu.plan.builder import add_clearing, add_copy
from vggnet.engine.cpu.runtime.program import Program


def plain_conv(conv: Conv) -> Conv:
    """Return the convolution that the kernels run for this one. Both have the same weights, in the same order."""
    if conv.has_plain_window:
        return conv
    if is_oblong(conv):
        return FullyConnected(conv.name, channels=conv.channels, bias=conv.bias)
    return replace(conv, padding=0, extra_padding=0, padding_mode="zeros", dilation=1)


def plain_form(program: Program, conv: Conv, input: Map, output: Map, panel_width: int) -> PlainForm | UnfoldedForm:
    """Return the maps and copies with which its `plain_conv` does a convolution's work."""
    if is_oblong(conv):
        return UnfoldedForm(program, conv, input, output)
    return PlainForm(program, conv, input, output, panel_width)


class UnfoldedForm:
    """As `PlainForm`, for an oblong kernel. A pixel of `input` is a whole window, ordered as a filter's weights are."""

    def __init__(self, program: Program, conv: Conv, input: Map, output: Map) -> None:
        self._program, self._input, self._kernel_shape = program, input, conv.kernel_shape
        self.conv, self.output = plain_conv(conv), output
        windows = output.shape._replace(channels=input.channels * prod(conv.kernel_shape))
        self.input = program.new_map("unfolded", input.images, windows)

    def add_input(self) -> None:
        for source, place in self._taps():
            add_copy(self._program, source, place)

    def add_output(self) -> None:
        """Add nothing, since the 1x1 filters write the real output."""

    def add_output_gradient(self) -> None:
        """Add nothing, since the 1x1 filters read the real output's gradient."""

    def add_input_gradient(self) -> None:
        add_clearing(self._program, self._input)
        for source, place in self._taps():
            add_copy(self._program, place, source, accumulate=True)

    def _taps(self) -> Iterator[tuple[Map, Map]]:
        """Yield the pixels that each tap meets, with their place in the windows."""
        windows, (rows, columns) = self.input, self._kernel_shape
        # A channel's taps lie side by side. Only the copying kernel sees this stride, and it takes any.
        first = windows._replace(channels=self._input.channels, channel_stride=rows * columns)
        for tap, (top, left) in enumerate(product(range(rows), range(columns))):
            yield (
                self._input.crop(top, left, windows.height, windows.width),
                first._replace(address=first.address + tap),
            )


class PlainForm:
    """A plain convolution `conv`, from maps `input` to maps `output`, that does the work of another on other maps."""

    def __init__(self, program: Program, conv: Conv, input: Map, output: Map, panel_width: int) -> None:
        self._program, self._original, self._input, self._output = program, conv, input, output
        self.conv = plain_conv(conv)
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
