"""The backward pass of the convolutions that Winograd's method does not fit, above all the head's.

For each tap it is a matrix product with the weights, which are transposed in cache a block at a time.
"""

from vggnet.engine.cpu.jobs import Direct
from vggnet.engine.cpu.kernels.layout import transpose
from vggnet.engine.cpu.kernels.memory import fill, floats, helper, next_position, pixel, read
from vggnet.engine.cpu.kernels.products import multiply
from vggnet.engine.cpu.target import DEPTH, PANEL, ROWS, WIDE_PANEL

POSITIONS = 8 * ROWS
"""Output positions that share one transposing."""
STEP = min(DEPTH, WIDE_PANEL)
"""Outputs in one product."""
SCRATCH_SIZE = (POSITIONS + PANEL) * DEPTH + ROWS * PANEL


def convolve_backward(address: int, task: int, scratch: int) -> None:
    """A task is one panel of the source's channels, in every pixel."""
    job = read(Direct, address)
    source, target, first = job.source, job.target, task * PANEL
    for row in range(source.images * source.height):
        for x in range(source.width):
            fill(pixel(source, row // source.height, row % source.height, x) + first, PANEL, 0.0)
    positions = target.images * target.height * target.width
    for output in range(0, target.channels, STEP):
        for start in range(0, positions, POSITIONS):
            _spread(job, first, output, start, min(POSITIONS, positions - start), scratch)


@helper
def _spread(job: Direct, first: int, output: int, start: int, count: int, scratch: int) -> None:
    """Add some positions' gradient, for STEP outputs, to a panel of the inputs in their windows."""
    source, target, taps = job.source, job.target, job.kernel**2
    inputs, outputs = min(PANEL, source.channels - first), min(STEP, target.channels - output)
    given, turned = scratch, scratch + POSITIONS * DEPTH
    sums = turned + PANEL * DEPTH
    for i in range(count):
        row, x = divmod(start + i, target.width)
        values = floats(pixel(target, row // target.height, row % target.height, x) + output)
        for lane in range(outputs):
            floats(given)[i * DEPTH + lane] = values[lane]

    for tap in range(taps):
        panel, within = divmod(output, WIDE_PANEL)
        weights = job.weights + ((panel * source.channels + first) * taps + tap) * WIDE_PANEL + within
        for lane in range(0, outputs, PANEL):
            transpose(weights + lane, taps * WIDE_PANEL, turned + lane * PANEL, PANEL, inputs, PANEL, WIDE_PANEL)
        down, across = divmod(tap, job.kernel)
        row, x = divmod(start, target.width)
        image, y = divmod(row, target.height)
        for i in range(count):
            if i % ROWS == 0:
                multiply(min(ROWS, count - i), given + i * DEPTH, turned, PANEL, outputs, sums, 0, turned)
            top, left = y * job.stride + down - job.padding, x * job.stride + across - job.padding
            if 0 <= top < source.height and 0 <= left < source.width:
                total, part = floats(pixel(source, image, top, left) + first), floats(sums + i % ROWS * PANEL)
                for channel in range(inputs):
                    total[channel] += part[channel]
            image, y, x = next_position(target, image, y, x)
