"""The backward pass of the convolutions that Winograd's method does not fit. It reads their weights as they lie."""

import numpy as np

from vggnet.engine.cpu.jobs import Direct
from vggnet.engine.cpu.kernels.memory import fill, floats, helper, pixel, read, summing
from vggnet.engine.cpu.target import LINE, WIDE_PANEL


def convolve_backward(address: int, task: int, scratch: int) -> None:
    """A task is one cache line of the source's channels, in every pixel."""
    job = read(Direct, address)
    source, target, first = job.source, job.target, task * LINE
    for row in range(source.images * source.height):
        for x in range(source.width):
            fill(pixel(source, row // source.height, row % source.height, x) + first, LINE, 0.0)
    for output in range(0, target.channels, WIDE_PANEL):
        weights = job.weights + (output * source.channels + first * WIDE_PANEL) * job.kernel**2
        fill(scratch, WIDE_PANEL, 0.0)
        for row in range(target.images * target.height):
            image, y = divmod(row, target.height)
            for x in range(target.width):
                for lane in range(min(WIDE_PANEL, target.channels - output)):
                    floats(scratch)[lane] = floats(pixel(target, image, y, x) + output)[lane]
                _spread(job, scratch, weights, first, image, y * job.stride - job.padding, x * job.stride - job.padding)


@helper
def _spread(job: Direct, given: int, weights: int, first: int, image: int, top: int, left: int) -> None:
    """Add one position's gradient, for a panel of outputs, to the inputs in its window."""
    source = job.source
    for channel in range(min(LINE, source.channels - first)):
        for y in range(max(0, top), min(top + job.kernel, source.height)):
            for x in range(max(0, left), min(left + job.kernel, source.width)):
                tap = (channel * job.kernel + y - top) * job.kernel + x - left
                floats(pixel(source, image, y, x) + first)[channel] += _dot(given, weights + tap * WIDE_PANEL)


@summing
def _dot(first: int, second: int) -> np.float32:
    total = np.float32(0)
    for lane in range(WIDE_PANEL):
        total += floats(first)[lane] * floats(second)[lane]
    return total
