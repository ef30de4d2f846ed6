"""Moves maps and weights from one layout to another."""

from vggnet.engine.cpu.kernels.jobs import PackJob, RoundJob, SwapLayoutJob
from vggnet.engine.cpu.kernels.memory import ceil_div, fill, floats, helper, pixel, read
from vggnet.engine.cpu.kernels.simd import Int, Pointer, Words, loop, routine, transposed
from vggnet.engine.cpu.runtime.target import LANES, PANEL, WIDE_PANEL

TASK_PIXELS = 1024
PREFETCH_PIXELS = 48
"""Pixels by which fetching runs ahead of transposing."""


def swap_layout(address: int, task: int, scratch: int) -> None:
    """Copy from channels last to planes, or back. A task is `TASK_PIXELS` pixels of one image."""
    input, output = read(SwapLayoutJob, address)
    pixels = input.height * input.width
    image, part = divmod(task, ceil_div(pixels, TASK_PIXELS))
    first, last = part * TASK_PIXELS, min(pixels, (part + 1) * TASK_PIXELS)
    input_ahead, output_ahead = PREFETCH_PIXELS * input.pixel_stride, PREFETCH_PIXELS * output.pixel_stride
    for channel in range(0, input.channels, LANES):  # few planes at a time, which the processor can then prefetch
        depth = min(LANES, input.channels - channel)
        for position in range(first, last, LANES):
            length = min(LANES, last - position)
            input_at = pixel(input, image, 0, position) + channel * input.channel_stride
            output_at = pixel(output, image, 0, position) + channel * output.channel_stride
            if input.channel_stride == 1:
                input_row, output_row, rows, columns = input.pixel_stride, output.channel_stride, length, depth
            else:
                input_row, output_row, rows, columns = input.channel_stride, output.pixel_stride, depth, length
            if rows == columns == LANES:
                _transpose_vectors(input_at, input_row, output_at, output_row, input_ahead, output_ahead)
            else:
                transpose(input_at, input_row, output_at, output_row, rows, columns, 0)


def pack_weights(address: int, task: int, scratch: int) -> None:
    """Transpose weights into the order in which the kernels read them, or back. A task is one packed panel."""
    job = read(PackJob, address)
    outputs = min(job.panel_width, job.outputs - task * job.panel_width)
    row = job.taps * job.panel_width
    for first in range(0, job.inputs, PANEL):
        depth = min(PANEL, job.inputs - first)
        plain_block = job.plain + task * job.panel_width * job.output_stride + first // PANEL * job.input_panel_stride
        packed_block = job.packed + (task * job.inputs + first) * row
        if outputs < job.panel_width and not job.unpack:
            fill(packed_block, depth * row, 0.0)
        for output in range(0, outputs, PANEL):
            width = min(PANEL, outputs - output)
            for tap in range(job.taps):
                plain = plain_block + output * job.output_stride + tap * job.tap_stride
                packed = packed_block + tap * job.panel_width + output
                if job.unpack:
                    transpose(packed, row, plain, job.output_stride, depth, width, 0)
                else:
                    transpose(plain, job.output_stride, packed, row, width, depth, job.input_panel_stride)


def round_weights(address: int, task: int, scratch: int) -> None:
    """Round packed weights to bfloat16, as `multiply_sparse` reads them. There is one task."""
    _round_rows(*read(RoundJob, address))


@routine
def _round_rows(input: Pointer, output: Pointer, rows: Int) -> None:
    half = WIDE_PANEL // 2
    with loop(0, rows) as row:
        for lane in range(0, half, LANES):
            low, high = (input[row * WIDE_PANEL + lane + gap].to_bfloat16().bits().shifted_down() for gap in (0, half))
            output[row * half + lane] = Words.joined(low, high).floats()


@helper
def transpose(input: int, input_row: int, output: int, output_row: int, rows: int, columns: int, ahead: int) -> None:
    """Transpose a matrix, given each side's row stride. The next one lies `ahead` floats on, and is prefetched."""
    if rows == columns == PANEL:
        _transpose_square(input, input_row, output, output_row, ahead)
        return
    for row in range(rows):
        for column in range(columns):
            floats(output)[column * output_row + row] = floats(input)[row * input_row + column]


@routine
def _transpose_square(input: Pointer, input_row: Int, output: Pointer, output_row: Int, ahead: Int) -> None:
    with loop(0, PANEL, LANES) as top, loop(0, PANEL, LANES) as left:
        rows = [input + (top + row) * input_row + left for row in range(LANES)]
        for row in rows:
            row.prefetch(ahead, level=2)
        for column, values in enumerate(transposed([row[0] for row in rows])):
            (output + (left + column) * output_row)[top] = values


@routine
def _transpose_vectors(
    input: Pointer, input_row: Int, output: Pointer, output_row: Int, input_ahead: Int, output_ahead: Int
) -> None:
    for row in range(LANES):
        (input + input_row * row).prefetch(input_ahead, level=2)
        (output + output_row * row).prefetch(output_ahead, level=2)
    for column, values in enumerate(transposed([(input + input_row * row)[0] for row in range(LANES)])):
        (output + output_row * column)[0] = values
