"""Convolution with a stride of 2, as a matrix product of the weights with the windows that they see.

Winograd's method would compute four outputs for each that is kept. On narrow layers that takes longer.
"""

import numpy as np

from vggnet.engine.cpu.jobs import Strided
from vggnet.engine.cpu.kernels.finish import finish_sums
from vggnet.engine.cpu.kernels.memory import floats, helper, longs, next_position, pieces, pixel, read, share
from vggnet.engine.cpu.kernels.products import FETCHED, multiply
from vggnet.engine.cpu.kernels.simd import Int, Pointer, Vector, choose, loop, routine
from vggnet.engine.cpu.kernels.worker import must_make
from vggnet.engine.cpu.target import DEPTH, LANES, LINE, PANEL, ROWS


@helper
def _is_shallow(job: Strided) -> bool:
    """Whether one product takes a whole window, as of a picture. Otherwise it takes DEPTH channels of one tap."""
    return job.source.channels == job.kernel == 3


def scratch_size(job: Strided) -> int:
    """Room for a panel's sums, the windows as [product][position][DEPTH], and each position's address in the target."""
    products = 1 if _is_shallow(job) else pieces(job.source.channels, DEPTH) * job.kernel**2
    return LINE + pieces(job.target.rows * job.target.width, job.blocks) * (PANEL + products * DEPTH + 2)


def convolve_strided(address: int, task: int, scratch: int) -> None:
    """A task is a block of output positions and a panel."""
    job = read(Strided, address)
    source, target, taps = job.source, job.target, job.kernel**2
    block, panel = divmod(task, pieces(target.channels, PANEL))
    first, count = share(target.images * target.height * target.width, job.blocks, block)
    products = 1 if _is_shallow(job) else pieces(source.channels, DEPTH) * taps
    sums, windows = scratch + LINE, scratch + LINE + count * PANEL
    places = longs(windows + products * count * DEPTH)
    if must_make(scratch, block):
        row, x = divmod(first, target.width)
        image, y = divmod(row, target.height)
        for i in range(count):
            places[i] = pixel(target, image, y, x)
            _gather(job, image, y, x, windows + i * DEPTH, count * DEPTH)
            image, y, x = next_position(target, image, y, x)

    groups, channel = pieces(count, ROWS), panel * PANEL
    rows, taller = divmod(count, groups)
    ahead = job.weights + channel * source.channels * taps
    for product in range(products):
        start, tap = product // taps * DEPTH, product % taps
        weights = job.weights + ((panel * source.channels + start) * taps + tap) * PANEL
        depth, stride = min(DEPTH, source.channels - start), taps * PANEL
        if _is_shallow(job):
            depth, stride = depth * taps, PANEL
        i, ahead = 0, max(ahead, weights + depth * stride)
        for group in range(groups):
            height, inputs = rows + (group < taller), windows + (product * count + i) * DEPTH
            multiply(height, inputs, weights, stride, depth, sums + i * PANEL, product, ahead)
            i, ahead = i + height, min(ahead + FETCHED, weights + 2 * depth * stride)
    scale, shift = job.finish.scale + channel, job.finish.shift + channel
    for i in range(count):
        finish_sums(PANEL, sums + i * PANEL, scale, shift, job.finish.relu, places[i] + channel)


@helper
def _gather(job: Strided, image: int, y: int, x: int, window: int, plane: int) -> None:
    """Copy what one output sees."""
    source, taps, tap = job.source, job.kernel**2, 0
    top, left = y * job.stride - job.padding, x * job.stride - job.padding
    for row in range(top, top + job.kernel):
        for column in range(left, left + job.kernel):
            values, inside = pixel(source, image, row, column), 0 <= row < source.height and 0 <= column < source.width
            if _is_shallow(job):
                for channel in range(3):
                    floats(window)[channel * taps + tap] = floats(values)[channel] if inside else np.float32(0)
            else:
                for start in range(0, source.channels, DEPTH):
                    place = window + (start // DEPTH * taps + tap) * plane
                    _copy(min(DEPTH, source.channels - start), values + start if inside else place, int(inside), place)
            tap += 1


@routine
def _copy(count: Int, source: Pointer, keeps: Int, target: Pointer) -> None:
    """Whole vectors, or else zeros."""
    with loop(0, count, LANES) as lane:
        target[lane] = choose(keeps, source[lane], Vector.of(0))
