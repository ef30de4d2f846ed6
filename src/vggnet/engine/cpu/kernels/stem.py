"""A network's first convolution: 3x3 on an image's few channels, which are too few to repay Winograd's transforms.

Its output is the largest map of all. So the convolution after it can make each patch of that just as it needs it.
"""

from itertools import product

from vggnet.engine.cpu.kernels.jobs import ConvJob
from vggnet.engine.cpu.kernels.memory import ceil_div, floats, helper, job_at, pixel
from vggnet.engine.cpu.kernels.pointwise import VectorEpilogue
from vggnet.engine.cpu.kernels.simd import Accumulator, Int, Pointer, cases, keep_order, loop, routine
from vggnet.engine.cpu.kernels.transforms import pool_cell
from vggnet.engine.cpu.runtime.target import CACHE_LINE, LANES, PANEL, ROWS, VECTORS, round_up

MAX_CHANNELS = 4
PATCH_HEIGHT, PATCH_WIDTH = 18, 36
"""The most outputs in a patch."""
TASK_ROWS = 4
LINE = round_up(2 * PATCH_WIDTH + 1, CACHE_LINE)
WINDOW_SIZE = (2 * PATCH_HEIGHT + 1) * MAX_CHANNELS * LINE
"""Floats for the inputs that a patch sees, as [row][channel][LINE]."""


@helper
def scratch_size(channels: int) -> int:
    """Return the floats for a patch's inputs, and then for its outputs with this many channels."""
    return WINDOW_SIZE + PATCH_HEIGHT * PATCH_WIDTH * ceil_div(channels, PANEL) * PANEL


def convolve_stem(address: int, task: int, scratch: int) -> None:
    """Convolve, and perhaps pool. A task is TASK_ROWS rows of one image's output."""
    job = job_at(ConvJob, address)
    output, side = job.output, 1 + job.pool
    image, part = divmod(task, ceil_div(output.height, TASK_ROWS))
    y, patch = part * TASK_ROWS, scratch + WINDOW_SIZE
    height, padded = min(TASK_ROWS, output.height - y), ceil_div(output.channels, PANEL) * PANEL
    for part in range(ceil_div(output.width * side, PATCH_WIDTH)):
        x = part * PATCH_WIDTH // side
        width, out = min(PATCH_WIDTH // side, output.width - x), pixel(output, image, y, x)
        row = 2 * width * padded
        strides = (row, padded) if job.pool else (output.row_stride, output.pixel_stride)
        area = y * side, x * side, height * side, width * side
        convolve_patch(job, image, area, patch if job.pool else out, strides, scratch)
        for channel in range(0, padded if job.pool else 0, PANEL):
            pool_cell(
                patch + channel, row, padded, out + channel, output.row_stride, output.pixel_stride, height, width
            )


@helper
def convolve_patch(
    job: ConvJob, image: int, area: tuple[int, int, int, int], output: int, strides: tuple[int, int], window: int
) -> None:
    """Write the outputs in an area: its top, left, height and width. `strides` are those of their rows and pixels."""
    top, left, height, width = area
    input, first = job.input, left * job.stride - job.padding
    for row in range((height - 1) * job.stride + 3):
        y = top * job.stride - job.padding + row
        for channel in range(input.channels):
            line = floats(window + (row * MAX_CHANNELS + channel) * LINE)
            values = floats(pixel(input, image, y, first) + channel * input.channel_stride)
            for x in range((width - 1) * job.stride + 3):
                is_inside = 0 <= y < input.height and 0 <= first + x < input.width
                line[x] = values[x * input.pixel_stride] if is_inside else 0
    groups = ceil_div(width, ROWS)
    pixels, extra_pixels = divmod(width, groups)
    for row in range(height):
        x = 0
        for group in range(groups):
            count = pixels + 1 if group < extra_pixels else pixels
            _convolve_pixels(
                count,
                job.stride,
                window + (row * MAX_CHANNELS * LINE + x) * job.stride,
                input.channels,
                job.weights,
                job.output.channels,
                job.epilogue.scale,
                job.epilogue.shift,
                job.epilogue.relu,
                output + row * strides[0] + x * strides[1],
                strides[1],
            )
            x += count


@routine
def _convolve_pixels(
    count: Int,
    stride: Int,
    window: Pointer,
    inputs: Int,
    weights: Pointer,
    outputs: Int,
    scale: Pointer,
    shift: Pointer,
    relu: Int,
    output: Pointer,
    pixel_stride: Int,
) -> None:
    """Write all channels of up to ROWS outputs that lie side by side."""
    epilogue = VectorEpilogue(scale, shift, relu)
    for pixels in cases(count, range(1, ROWS + 1)):
        with loop(0, outputs, PANEL) as first:
            totals = {place: Accumulator() for place in product(range(pixels), range(VECTORS))}
            with loop(0, inputs) as channel, loop(0, 3) as y:
                taps = weights + (first * inputs * 9 + (channel * 3 + y) * (3 * PANEL))
                line = window + (y * MAX_CHANNELS + channel) * LINE
                for x in range(3):
                    columns = [taps[x * PANEL + i * LANES] for i in range(VECTORS)]
                    for place in range(pixels):
                        value = (line + stride * place).splat(x)
                        for i, column in enumerate(columns):
                            totals[place, i].add(value * column)
                    keep_order()
            for (place, i), total in totals.items():
                (output + pixel_stride * place + first)[i * LANES] = epilogue(total.get(), first + i * LANES)
