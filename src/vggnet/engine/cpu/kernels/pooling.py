"""Pools that no convolution has fused, and their backward pass. A task is one row of the map that is written."""

from math import sqrt

import numpy as np

from vggnet.architecture.layers import L2_POOL_EPSILON
from vggnet.engine.cpu.kernels.jobs import PoolGradientJob, PoolJob, PoolWindow
from vggnet.engine.cpu.kernels.memory import ceil_div, fill, floats, helper, integers, octets, pixel, read
from vggnet.engine.cpu.kernels.simd import Accumulator, Int, Pointer, cases, loop, routine
from vggnet.engine.cpu.kernels.ties import differ_by_rounding
from vggnet.engine.cpu.runtime.target import LANES

OFFSET, PLACE, HASH, ENTRY = range(4)
"""A max-pool lists its window's pixels. An entry has the offset from the first, the place in the window, and a hash."""


def scratch_size(job: PoolJob) -> int:
    return ENTRY * job.window.kernel**2


@helper
def _extent(window: PoolWindow, position: int, side: int) -> tuple[int, int, int]:
    """Return where an output's window starts along one axis, and the first and the end of its inputs on the map."""
    start = position * window.stride - window.padding
    return start, max(start, 0), min(start + window.kernel, side)


def max_pool(address: int, task: int, scratch: int) -> None:
    """Take each window's maximum, and save its place if asked. Of tied pixels the first wins, as in PyTorch."""
    input, output, window, hashes, winners = read(PoolJob, address)
    image, y = divmod(task, output.height)
    top, first_row, end_row = _extent(window, y, input.height)
    for x in range(output.width):
        left, first_column, end_column = _extent(window, x, input.width)
        origin = pixel(input, image, first_row, first_column)
        entry = scratch
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                integers(entry)[OFFSET] = pixel(input, image, row, column) - origin
                floats(entry)[PLACE] = (row - top) * window.kernel + column - left
                if hashes.address:
                    integers(entry)[HASH] = integers(pixel(hashes, image, row, column))[0]
                    _break_tie(scratch, entry, origin, output.channels)
                entry += ENTRY
        out, places = pixel(output, image, y, x), pixel(winners, image, y, x)
        _window_maximum(scratch, entry - scratch, origin, output.channels, out, places, int(winners.address != 0))


@helper
def _break_tie(entries: int, entry: int, origin: int, channels: int) -> None:
    """Give the window's newest pixel the place of an earlier one that it is tied with."""
    values = origin + integers(entry)[OFFSET]
    for earlier in range(entries, entry, ENTRY):
        has_same_hash = integers(earlier)[HASH] == integers(entry)[HASH]
        if has_same_hash and differ_by_rounding(origin + integers(earlier)[OFFSET], values, channels):
            floats(entry)[PLACE] = floats(earlier)[PLACE]
            return


@routine
def _window_maximum(
    entries: Pointer, end: Int, origin: Pointer, channels: Int, output: Pointer, winners: Pointer, has_winners: Int
) -> None:
    for saves_winners in cases(has_winners, (0, 1)):
        with loop(0, channels, LANES) as channel:
            best, winner = Accumulator(), Accumulator()
            best.set((origin + entries.integer(OFFSET))[channel])
            winner.set(entries.splat(PLACE))
            with loop(ENTRY, end, ENTRY) as entry:
                value = (origin + entries.integer(entry + OFFSET))[channel]
                winner.set(value.where_above(best.get(), entries.splat(entry + PLACE), winner.get()))
                best.set(best.get().maximum(value))
            output[channel] = best.get()
            if saves_winners:
                winners.store_bytes(channel, winner.get())


def average_pool(address: int, task: int, scratch: int) -> None:
    """Take each window's weighted average, or for an L2 pool the root of that of the squares."""
    input, output, window, _, _ = read(PoolJob, address)
    image, y = divmod(task, output.height)
    top, first_row, end_row = _extent(window, y, input.height)
    for x in range(output.width):
        left, first_column, end_column = _extent(window, x, input.width)
        out = floats(pixel(output, image, y, x))
        fill(pixel(output, image, y, x), output.channels, 0.0)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                values = floats(pixel(input, image, row, column))
                weight = floats(window.weights)[(row - top) * window.kernel + column - left]
                for channel in range(output.channels):
                    out[channel] += weight * (values[channel] * values[channel] if window.is_l2 else values[channel])
        if window.is_l2:
            for channel in range(output.channels):
                out[channel] = sqrt(out[channel] + np.float32(L2_POOL_EPSILON))


def pool_backward(address: int, task: int, scratch: int) -> None:
    """Add each output's gradient to that of its winner, or for an average spread it over the window."""
    grad_output, grad_input, window, saved_input, saved_output, accumulate = read(PoolGradientJob, address)
    image, y = divmod(task, grad_input.height)
    is_halving = window.kernel == window.stride == 2 and not window.padding and not window.weights
    is_whole = grad_input.width == 2 * grad_output.width and y < 2 * grad_output.height
    if is_halving and is_whole and grad_output.channels % LANES == 0:
        grad, winners = pixel(grad_output, image, y // 2, 0), pixel(saved_output, image, y // 2, 0)
        strides = grad_output.pixel_stride, saved_output.pixel_stride, grad_input.pixel_stride
        out, width, channels = pixel(grad_input, image, y, 0), grad_output.width, grad_output.channels
        _unpool_row(width, channels, y % 2, grad, strides[0], winners, strides[1], out, strides[2], accumulate)
        return
    if not accumulate:
        fill(pixel(grad_input, image, y, 0), grad_input.width * grad_input.pixel_stride, 0.0)
    first_row = max(0, ceil_div(y + window.padding - window.kernel + 1, window.stride))
    end_row = min(grad_output.height, (y + window.padding) // window.stride + 1)
    for row in range(first_row, end_row):  # the outputs whose windows reach this row of the input
        for x in range(grad_output.width):
            left, first_column, end_column = _extent(window, x, grad_input.width)
            grad, saved = floats(pixel(grad_output, image, row, x)), pixel(saved_output, image, row, x)
            for column in range(first_column, end_column):
                out = floats(pixel(grad_input, image, y, column))
                place = (y + window.padding - row * window.stride) * window.kernel + column - left
                if window.weights:
                    weight, values = floats(window.weights)[place], floats(pixel(saved_input, image, y, column))
                    for channel in range(grad_output.channels):
                        derivative = weight * values[channel] / floats(saved)[channel] if window.is_l2 else weight
                        out[channel] += derivative * grad[channel]
                else:
                    for channel in range(grad_output.channels):
                        value = grad[channel]
                        out[channel] += value if octets(saved)[channel] == np.uint8(place) else np.float32(0)


@routine
def _unpool_row(
    width: Int,
    channels: Int,
    row: Int,
    grad: Pointer,
    grad_stride: Int,
    winners: Pointer,
    winners_stride: Int,
    output: Pointer,
    output_stride: Int,
    accumulate: Int,
) -> None:
    """Write the gradient of the upper or the lower row of a 2x2 max-pool's windows."""
    for adds in cases(accumulate, (0, 1)):
        with loop(0, width) as x, loop(0, channels, LANES) as lane:
            for column in (0, 1):
                out = output + (x * 2 + column) * output_stride
                value = grad[x * grad_stride + lane].where_byte_is(winners + x * winners_stride, lane, row * 2 + column)
                out[lane] = out[lane] + value if adds else value
