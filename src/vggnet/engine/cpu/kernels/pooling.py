"""Pools that no convolution absorbs, and their backward passes. A task is one row of the map that is written."""

from math import inf, sqrt

import numpy as np

from vggnet.architecture.layers import L2_POOL_EPSILON
from vggnet.engine.cpu.jobs import Pooling
from vggnet.engine.cpu.kernels.memory import fill, floats, helper, longs, octets, pieces, pixel, read
from vggnet.engine.cpu.kernels.ties import are_tied


@helper
def _inside(job: Pooling, output: int, side: int) -> tuple[int, int, int]:
    """Along one axis: where an output's window starts, and the first and the end of its inputs on the map."""
    start = output * job.stride - job.padding
    return start, max(start, 0), min(start + job.kernel, side)


@helper
def _rows_that_see(job: Pooling, y: int) -> tuple[int, int]:
    first = pieces(y + job.padding - job.kernel + 1, job.stride)
    return max(0, first), min(job.target.height, (y + job.padding) // job.stride + 1)


def scratch_size(job: Pooling) -> int:
    """Room for an address and a place, as 64-bit integers, for each pixel of a window."""
    return 4 * job.kernel**2


def max_pool(address: int, task: int, scratch: int) -> None:
    """It notes each winner's place in the window if there is a tape. Of tied pixels the first wins, as in PyTorch."""
    job = read(Pooling, address)
    source, target, channels, seen = job.source, job.target, job.target.channels, longs(scratch)
    image, y = divmod(task, target.height)
    top, first_row, end_row = _inside(job, y, source.height)
    for x in range(target.width):
        left, first_column, end_column = _inside(job, x, source.width)
        out, winners, count = floats(pixel(target, image, y, x)), octets(pixel(job.kept_target, image, y, x)), 0
        fill(pixel(target, image, y, x), channels, -inf)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                here, place = pixel(source, image, row, column), (row - top) * job.kernel + column - left
                values = floats(here)
                if job.kept_target.address:
                    for earlier in range(count):
                        if are_tied(seen[2 * earlier], here, channels):
                            place = seen[2 * earlier + 1]
                            break
                    seen[2 * count], seen[2 * count + 1], count = here, place, count + 1
                    for channel in range(channels):
                        loses = (count > 1) & (values[channel] <= out[channel])
                        winners[channel] = winners[channel] if loses else np.uint8(place)
                for channel in range(channels):
                    value, best = values[channel], out[channel]
                    out[channel] = value if (value > best) | (value != value) else best


def average_pool(address: int, task: int, scratch: int) -> None:
    job = read(Pooling, address)
    source, target, channels = job.source, job.target, job.target.channels
    image, y = divmod(task, target.height)
    top, first_row, end_row = _inside(job, y, source.height)
    for x in range(target.width):
        left, first_column, end_column = _inside(job, x, source.width)
        out = floats(pixel(target, image, y, x))
        fill(pixel(target, image, y, x), channels, 0.0)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                values = floats(pixel(source, image, row, column))
                weight = floats(job.window)[(row - top) * job.kernel + column - left]
                for channel in range(channels):
                    out[channel] += weight * (values[channel] * values[channel] if job.squares else values[channel])
        if job.squares:
            for channel in range(channels):
                out[channel] = sqrt(out[channel] + np.float32(L2_POOL_EPSILON))


def max_pool_backward(address: int, task: int, scratch: int) -> None:
    job = read(Pooling, address)
    image, y = _begin_row(job, task)
    for row in range(*_rows_that_see(job, y)):
        for x in range(job.target.width):
            left, first_column, end_column = _inside(job, x, job.source.width)
            given, winners = floats(pixel(job.target, image, row, x)), octets(pixel(job.kept_target, image, row, x))
            for column in range(first_column, end_column):
                out = floats(pixel(job.source, image, y, column))
                place = np.uint8((y + job.padding - row * job.stride) * job.kernel + column - left)
                for channel in range(job.target.channels):
                    value = given[channel]
                    out[channel] += value if winners[channel] == place else np.float32(0)


def average_pool_backward(address: int, task: int, scratch: int) -> None:
    job = read(Pooling, address)
    image, y = _begin_row(job, task)
    for row in range(*_rows_that_see(job, y)):
        for x in range(job.target.width):
            left, first_column, end_column = _inside(job, x, job.source.width)
            given, pooled = floats(pixel(job.target, image, row, x)), floats(pixel(job.kept_target, image, row, x))
            for column in range(first_column, end_column):
                out = floats(pixel(job.source, image, y, column))
                taken = floats(pixel(job.kept_source, image, y, column))
                weight = floats(job.window)[(y + job.padding - row * job.stride) * job.kernel + column - left]
                for channel in range(job.target.channels):
                    slope = weight * taken[channel] / pooled[channel] if job.squares else weight
                    out[channel] += slope * given[channel]


@helper
def _begin_row(job: Pooling, task: int) -> tuple[int, int]:
    image, y = divmod(task, job.source.height)
    if not job.adds:
        fill(pixel(job.source, image, y, 0), job.source.width * job.source.pixel_stride, 0.0)
    return image, y
