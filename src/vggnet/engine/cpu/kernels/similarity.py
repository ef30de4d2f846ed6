"""The two passes of DISTS over a pair of maps: each channel's moments, and then the gradient. A task is one row."""

import numpy as np

from vggnet.engine.cpu.kernels.jobs import SimilarityJob
from vggnet.engine.cpu.kernels.memory import doubles, fill, floats, pixel, read
from vggnet.engine.cpu.kernels.simd import Int, Pointer, loop, routine
from vggnet.engine.cpu.runtime.target import LANES

SUMS = 6
"""For x, y and x - y, those of the values and of their squares."""


def add_moments(address: int, task: int, scratch: int) -> None:
    """Write a row's SUMS for each channel, as float64. The scratch holds them in float32, about a pixel that counts."""
    x, y, mask, table = read(SimilarityJob, address)
    image, row = divmod(task, x.height)
    channels = x.channels
    middle_column = x.width // 2
    for column in range(x.width):
        if floats(pixel(mask, image, row, column))[0] > floats(pixel(mask, image, row, middle_column))[0]:
            middle_column = column
    x_middle, y_middle = pixel(x, image, row, middle_column), pixel(y, image, row, middle_column)
    fill(scratch, SUMS * channels, 0.0)
    count = np.float64(0)
    for column in range(x.width):
        x_pixel, y_pixel = pixel(x, image, row, column), pixel(y, image, row, column)
        weight = pixel(mask, image, row, column)
        _add_pixel(x_pixel, y_pixel, weight, x_middle, y_middle, channels, scratch)
        count += floats(weight)[0]
    sums, totals = floats(scratch), doubles(table + 2 * task * SUMS * channels)
    for channel in range(channels):
        a, b = floats(x_middle)[channel], floats(y_middle)[channel]
        for kind, middle in enumerate((a, b, a - b)):
            index, centre = 2 * kind * channels + channel, np.float64(middle)
            totals[index] = sums[index] + centre * count
            totals[index + channels] = sums[index + channels] + centre * (totals[index] + sums[index])


@routine
def _add_pixel(
    x: Pointer, y: Pointer, weight: Pointer, x_middle: Pointer, y_middle: Pointer, channels: Int, sums: Pointer
) -> None:
    with loop(0, channels, LANES) as lane:
        a, b, a_middle, b_middle = x[lane], y[lane], x_middle[lane], y_middle[lane]
        for kind, value in enumerate([a - a_middle, b - b_middle, (a - b) - (a_middle - b_middle)]):
            weighted = value * weight.splat(0)
            sums[channels * (2 * kind) + lane] += weighted
            sums[channels * (2 * kind + 1) + lane] += weighted * value


def similarity_gradient(address: int, task: int, scratch: int) -> None:
    """Overwrite x with `mask * ((x - y) * gap_scale + (x - mean) * scale + shift)`.

    The table is [image][factor][channel].
    """
    x, y, mask, table = read(SimilarityJob, address)
    image, row = divmod(task, x.height)
    factors = table + image * 4 * x.channels
    for column in range(x.width):
        weight = pixel(mask, image, row, column)
        _combine(pixel(x, image, row, column), pixel(y, image, row, column), weight, x.channels, factors)


@routine
def _combine(x: Pointer, y: Pointer, weight: Pointer, channels: Int, table: Pointer) -> None:
    with loop(0, channels, LANES) as lane:
        gap_scale, mean, scale, shift = (table[channels * row + lane] for row in range(4))
        x[lane] = ((x[lane] - y[lane]) * gap_scale + ((x[lane] - mean) * scale + shift)) * weight.splat(0)
