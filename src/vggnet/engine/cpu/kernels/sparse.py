"""Direct convolution over the nonzero inputs only: the head, tiny maps, and what Winograd's method does not fit.

After a ReLU most inputs are zero, so one image reads only a sixth of fc6's weights. For a batch this is a sparse
matrix product that fetches each block of weights once.
"""

from vggnet.engine.cpu.kernels.jobs import ConvJob, Map
from vggnet.engine.cpu.kernels.memory import (
    ceil_div,
    fill,
    floats,
    helper,
    integers,
    job_at,
    longs,
    pixel,
    position,
    split_range,
)
from vggnet.engine.cpu.kernels.pointwise import store_sums
from vggnet.engine.cpu.kernels.products import multiply_sparse, multiply_unpacked, prefetch_rows, prefetch_wide_panel
from vggnet.engine.cpu.runtime.target import LANES, PANEL, SPARSE_DEPTH, WIDE_PANEL

MAX_SELECTIVE_IMAGES, MAX_SELECTIVE_POSITIONS = 6, 16
"""Up to these, so many weights go unused that it pays to prefetch only those that the lists name."""
IMAGE, ROW, COLUMN, NEXT_LIST = range(4)
"""What a task keeps for each of its output positions, as 64-bit integers."""


@helper
def _list_size(channels: int) -> int:
    """Return the floats in one list: a count, and then pairs of a weight offset and a value."""
    return 1 + 2 * min(channels, SPARSE_DEPTH)


@helper
def _row_size(job: ConvJob) -> int:
    """Return the floats from one tap's weights to the next tap's."""
    return 1 if job.unpacked else job.panel_width >> job.bfloat16


def lists_size(input: Map) -> int:
    """Return the floats for all the lists, as [image][y][x][channel block]."""
    return input.rows * input.width * ceil_div(input.channels, SPARSE_DEPTH) * _list_size(input.channels)


def scratch_size(job: ConvJob) -> int:
    """Return the floats for each position's sums, and for its four integers."""
    return ceil_div(job.output.rows * job.output.width, job.blocks) * (WIDE_PANEL + 2 * 4)


def list_nonzeros(address: int, task: int, scratch: int) -> None:
    """List each pixel's nonzero channels, in shared memory. A task is one row of the input."""
    job = job_at(ConvJob, address)
    input = job.input
    image, y = divmod(task, input.height)
    size, step = _list_size(input.channels), job.kernel**2 * _row_size(job)
    entries = job.shared + task * input.width * ceil_div(input.channels, SPARSE_DEPTH) * size
    for x in range(input.width):
        for first in range(0, input.channels, SPARSE_DEPTH):
            values, count = floats(pixel(input, image, y, x) + first), 0
            for channel in range(min(SPARSE_DEPTH, input.channels - first)):
                # Writing every value and counting only some avoids a branch that cannot be predicted.
                integers(entries)[1 + 2 * count] = channel * step
                floats(entries)[2 + 2 * count] = values[channel]
                count += int(values[channel] != 0)
            integers(entries)[0] = count
            entries += size


def convolve_sparse(address: int, task: int, scratch: int) -> None:
    """Multiply the listed inputs with their weights. A task is a block of output positions and one wide panel."""
    job = job_at(ConvJob, address)
    input, output = job.input, job.output
    panel, block = divmod(task, job.blocks)
    first, count = split_range(output.images * output.height * output.width, job.blocks, block)
    sums, positions = scratch, longs(scratch + count * WIDE_PANEL)
    fill(sums, count * WIDE_PANEL, 0.0)
    for i in range(count):
        positions[4 * i + IMAGE], positions[4 * i + ROW], positions[4 * i + COLUMN] = position(output, first + i)
        positions[4 * i + NEXT_LIST] = 0

    parts, taps = ceil_div(input.channels, SPARSE_DEPTH), job.kernel**2
    weights = job.weights + panel * input.channels * taps * (WIDE_PANEL >> job.bfloat16)
    last_weights = 0
    gap = PANEL if job.panel_width == WIDE_PANEL else input.channels * taps * PANEL
    for turn in range(parts * taps + 1):  # each fetches its weights, and multiplies those that the last one fetched
        part, tap = divmod(turn, taps)
        down, across = divmod(tap, job.kernel)
        next_weights = weights + (part * SPARSE_DEPTH * taps + tap) * _row_size(job)
        for i in range(count):
            entries = positions[4 * i + NEXT_LIST]
            positions[4 * i + NEXT_LIST] = 0
            if part < parts:
                y = positions[4 * i + ROW] * job.stride + down - job.padding
                x = positions[4 * i + COLUMN] * job.stride + across - job.padding
                if 0 <= y < input.height and 0 <= x < input.width:
                    index = ((positions[4 * i + IMAGE] * input.height + y) * input.width + x) * parts + part
                    positions[4 * i + NEXT_LIST] = job.shared + index * _list_size(input.channels)
                if output.images > MAX_SELECTIVE_IMAGES or count > MAX_SELECTIVE_POSITIONS:
                    for channel in range(SPARSE_DEPTH * i // count, SPARSE_DEPTH * (i + 1) // count):
                        prefetch_wide_panel(next_weights + channel * taps * _row_size(job), gap, job.bfloat16)
                elif positions[4 * i + NEXT_LIST]:
                    _prefetch_listed(positions[4 * i + NEXT_LIST], next_weights, gap, job.bfloat16)
            if entries:
                multiply_sparse(entries, last_weights, gap, job.bfloat16, sums + i * WIDE_PANEL)
        last_weights = next_weights

    channel = panel * WIDE_PANEL
    scale, shift = job.epilogue.scale + channel, job.epilogue.shift + channel
    for i in range(count):
        out = pixel(output, positions[4 * i + IMAGE], positions[4 * i + ROW], positions[4 * i + COLUMN]) + channel
        store_sums(WIDE_PANEL, sums + i * WIDE_PANEL, scale, shift, job.epilogue.relu, out)


@helper
def _prefetch_listed(entries: int, weights: int, gap: int, bfloat16: int) -> None:
    for entry in range(integers(entries)[0]):
        prefetch_wide_panel(weights + integers(entries)[1 + 2 * entry], gap, bfloat16)


def convolve_unpacked(address: int, task: int, scratch: int) -> None:
    """Run a fully connected layer on (O, I, k, k) weights where they lie. A task is LANES output channels.

    It adds up in the order of `convolve_sparse`, so packing the weights later changes no result.
    """
    job = job_at(ConvJob, address)
    input, output = job.input, job.output
    parts, taps, channel = ceil_div(input.channels, SPARSE_DEPTH), job.kernel**2, task * LANES
    weights, odd_bytes = divmod(longs(job.weights)[task], 4)  # in a mapped file they can start at any byte
    rows, sums = scratch, scratch + LANES
    for lane in range(LANES):
        integers(rows)[lane] = odd_bytes + 4 * input.channels * taps * min(lane, output.channels - 1 - channel)
    fill(sums, output.images * output.height * output.width * LANES, 0.0)
    for turn in range(parts * taps):
        part, tap = divmod(turn, taps)
        prefetch_rows(weights + (turn + max(taps, 4)) * SPARSE_DEPTH, rows, SPARSE_DEPTH)
        for i in range(output.images * output.height * output.width):
            image, y, x = position(output, i)
            index = ((image * input.height + y + tap // job.kernel) * input.width + x + tap % job.kernel) * parts + part
            entries, first = job.shared + index * _list_size(input.channels), part * SPARSE_DEPTH * taps + tap
            multiply_unpacked(entries, weights, first, rows, job.bfloat16, sums + i * LANES)
    scale, shift = job.epilogue.scale + channel, job.epilogue.shift + channel
    for i in range(output.images * output.height * output.width):
        out = pixel(output, *position(output, i)) + channel
        store_sums(LANES, sums + i * LANES, scale, shift, job.epilogue.relu, out)
