"""The two passes of DISTS over a pair of maps: each channel's moments, and then the gradient. A task is one row."""

import numpy as np

from vggnet.engine.cpu.kernels.jobs import SimilarityJob
from vggnet.engine.cpu.kernels.memory import doubles, fill, floats, pixel, read
from vggnet.engine.cpu.kernels.simd import Int, Pointer, loop, routine
from vggnet.engine.cpu.runtime.target import LANES

SUMS = 6
"""For x, y and x - y, those of the values and of their squares."""


def add_moments(address: int, task: int, scratch: int) -> None:
    """Write a row's SUMS for each channel, as float64. The scratch holds them in float32, about the middle pixel."""
    x, y, table = read(SimilarityJob, address)
    image, row = divmod(task, x.height)
    channels = x.channels
    x_middle, y_middle = pixel(x, image, row, x.width // 2), pixel(y, image, row, x.width // 2)
    fill(scratch, SUMS * channels, 0.0)
    for column in range(x.width):
        _add_pixel(pixel(x, image, row, column), pixel(y, image, row, column), x_middle, y_middle, channels, scratch)
    sums, totals = floats(scratch), doubles(table + 2 * task * SUMS * channels)
    for channel in range(channels):
        a, b = floats(x_middle)[channel], floats(y_middle)[channel]
        for kind, middle in enumerate((a, b, a - b)):
            index, centre = 2 * kind * channels + channel, np.float64(middle)
            totals[index] = sums[index] + centre * x.width
            totals[index + channels] = sums[index + channels] + centre * (totals[index] + sums[index])


@routine
def _add_pixel(x: Pointer, y: Pointer, x_middle: Pointer, y_middle: Pointer, channels: Int, sums: Pointer) -> None:
    with loop(0, channels, LANES) as lane:
        a, b, a_middle, b_middle = x[lane], y[lane], x_middle[lane], y_middle[lane]
        for kind, value in enumerate([a - a_middle, b - b_middle, (a - b) - (a_middle - b_middle)]):
            sums[channels * (2 * kind) + lane] += value
            sums[channels * (2 * kind + 1) + lane] += value * value


def similarity_gradient(address: int, task: int, scratch: int) -> None:
    """Overwrite x with `(x - y) * gap_scale + (x - mean) * scale + shift`. The table is [image][factor][channel]."""
    x, y, table = read(SimilarityJob, address)
    image, row = divmod(task, x.height)
    for column in range(x.width):
        _combine(pixel(x, image, row, column), pixel(y, image, row, column), x.channels, table + image * 4 * x.channels)


@routine
def _combine(x: Pointer, y: Pointer, channels: Int, table: Pointer) -> None:
    with loop(0, channels, LANES) as lane:
        gap_scale, mean, scale, shift = (table[channels * row + lane] for row in range(4))
        x[lane] = (x[lane] - y[lane]) * gap_scale + ((x[lane] - mean) * scale + shift)
