"""Direct convolution as dense matrix products: forward with a stride of 2, and backward for wide panels.

With a stride of 2, Winograd's method would compute four outputs for each that is kept. On narrow layers that takes
longer than copying out each output's window and multiplying that with the weights.
"""

from vggnet.engine.cpu.kernels.jobs import ConvGradientJob, ConvJob, Map
from vggnet.engine.cpu.kernels.layout import transpose
from vggnet.engine.cpu.kernels.memory import (
    ceil_div,
    fill,
    floats,
    helper,
    job_at,
    longs,
    pixel,
    position,
    read,
    split_range,
)
from vggnet.engine.cpu.kernels.pointwise import store_sums
from vggnet.engine.cpu.kernels.products import PREFETCH_FLOATS, multiply
from vggnet.engine.cpu.kernels.simd import Int, Pointer, Vector, loop, routine, select
from vggnet.engine.cpu.kernels.worker import switch_to_block
from vggnet.engine.cpu.runtime.target import CACHE_LINE, DEPTH, LANES, PANEL, ROWS, WIDE_PANEL

BACKWARD_POSITIONS = 8 * ROWS
"""Output positions that share one transposition of the weights."""
BACKWARD_OUTPUTS = min(DEPTH, WIDE_PANEL)
"""Output channels in one product."""
BACKWARD_SCRATCH_SIZE = (BACKWARD_POSITIONS + PANEL) * DEPTH + ROWS * PANEL


@helper
def _product_count(job: ConvJob) -> int:
    """Return the products in a window. Each takes DEPTH channels of one tap."""
    return ceil_div(job.input.channels, DEPTH) * job.kernel**2


def strided_scratch_size(job: ConvJob) -> int:
    """Return the floats for a panel's sums, the windows, and the outputs' addresses."""
    positions = ceil_div(job.output.rows * job.output.width, job.blocks)
    return CACHE_LINE + positions * (PANEL + _product_count(job) * DEPTH + 2)


def convolve_strided(address: int, task: int, scratch: int) -> None:
    """Copy out windows as [product][position][DEPTH], and multiply. A task is a block of outputs and one panel."""
    job = job_at(ConvJob, address)
    output = job.output
    block, panel = divmod(task, ceil_div(output.channels, PANEL))
    first, count = split_range(output.images * output.height * output.width, job.blocks, block)
    sums = scratch + CACHE_LINE
    windows = sums + count * PANEL
    addresses = longs(windows + _product_count(job) * count * DEPTH)
    if switch_to_block(scratch, block):
        image, y, x = position(output, first)
        for i in range(count):
            addresses[i] = pixel(output, image, y, x)
            _gather(job, image, y, x, windows + i * DEPTH, count * DEPTH)
            image, y, x = _next_position(output, image, y, x)
    channel = panel * PANEL
    _multiply(job, job.weights + channel * job.input.channels * job.kernel**2, count, windows, sums)
    scale, shift = job.epilogue.scale + channel, job.epilogue.shift + channel
    for i in range(count):
        store_sums(PANEL, sums + i * PANEL, scale, shift, job.epilogue.relu, addresses[i] + channel)


@helper
def _multiply(job: ConvJob, panel: int, count: int, windows: int, sums: int) -> None:
    """Multiply `count` windows with a panel of weights, in groups of rows that fit the registers."""
    channels, taps = job.input.channels, job.kernel**2
    ahead = panel
    groups = ceil_div(count, ROWS)
    rows, extra_rows = divmod(count, groups)
    for product in range(_product_count(job)):
        start, tap = product // taps * DEPTH, product % taps
        weights, depth, stride = panel + (start * taps + tap) * PANEL, min(DEPTH, channels - start), taps * PANEL
        i, ahead = 0, max(ahead, weights + depth * stride)
        for group in range(groups):
            height = rows + 1 if group < extra_rows else rows
            inputs = windows + (product * count + i) * DEPTH
            multiply(height, inputs, weights, stride, depth, sums + i * PANEL, product, ahead)
            i += height
            ahead = min(ahead + PREFETCH_FLOATS, weights + 2 * depth * stride)


@helper
def _gather(job: ConvJob, image: int, y: int, x: int, window: int, plane: int) -> None:
    """Copy what one output sees."""
    input, tap = job.input, 0
    top, left = y * job.stride - job.padding, x * job.stride - job.padding
    for row in range(top, top + job.kernel):
        for column in range(left, left + job.kernel):
            is_inside = 0 <= row < input.height and 0 <= column < input.width
            for start in range(0, input.channels, DEPTH):
                destination = window + (start // DEPTH * job.kernel**2 + tap) * plane
                values = pixel(input, image, row, column) + start if is_inside else destination
                _copy(min(DEPTH, input.channels - start), values, int(is_inside), destination)
            tap += 1


@routine
def _copy(count: Int, input: Pointer, is_inside: Int, output: Pointer) -> None:
    """Copy whole vectors, or write zeros for a pixel outside the map."""
    with loop(0, count, LANES) as lane:
        output[lane] = select(is_inside, input[lane], Vector.of(0))


def convolve_backward(address: int, task: int, scratch: int) -> None:
    """Compute the input's gradient where Winograd's method does not fit, above all in the head.

    For each tap it is a matrix product with the weights, which are transposed in cache a block at a time. A task is one
    panel of the input's channels, in every pixel.
    """
    job = read(ConvGradientJob, address)
    grad_output, grad_input = job.grad_output, job.grad_input
    for index in range(grad_input.images * grad_input.height * grad_input.width):
        image, y, x = position(grad_input, index)
        fill(pixel(grad_input, image, y, x) + task * PANEL, PANEL, 0.0)
    positions = grad_output.images * grad_output.height * grad_output.width
    for first_output in range(0, grad_output.channels, BACKWARD_OUTPUTS):
        for start in range(0, positions, BACKWARD_POSITIONS):
            _scatter(job, task * PANEL, first_output, start, min(BACKWARD_POSITIONS, positions - start), scratch)


@helper
def _scatter(job: ConvGradientJob, first_input: int, first_output: int, start: int, count: int, scratch: int) -> None:
    """Add some positions' gradient, for BACKWARD_OUTPUTS channels, to a panel of the inputs in their windows."""
    grad_output, grad_input, weights, kernel, stride, padding = job
    inputs = min(PANEL, grad_input.channels - first_input)
    outputs = min(BACKWARD_OUTPUTS, grad_output.channels - first_output)
    grads, transposed = scratch, scratch + BACKWARD_POSITIONS * DEPTH
    sums = transposed + PANEL * DEPTH
    for i in range(count):
        image, y, x = position(grad_output, start + i)
        values = floats(pixel(grad_output, image, y, x) + first_output)
        for lane in range(outputs):
            floats(grads)[i * DEPTH + lane] = values[lane]

    panel, first_lane = divmod(first_output, WIDE_PANEL)
    channel_size = kernel**2 * WIDE_PANEL
    for tap in range(kernel**2):
        block = weights + (panel * grad_input.channels + first_input) * channel_size + tap * WIDE_PANEL + first_lane
        for lane in range(0, outputs, PANEL):
            transpose(block + lane, channel_size, transposed + lane * PANEL, PANEL, inputs, PANEL, WIDE_PANEL)
        down, across = divmod(tap, kernel)
        image, y, x = position(grad_output, start)
        for i in range(count):
            if i % ROWS == 0:
                multiply(min(ROWS, count - i), grads + i * DEPTH, transposed, PANEL, outputs, sums, 0, transposed)
            top, left = y * stride + down - padding, x * stride + across - padding
            if 0 <= top < grad_input.height and 0 <= left < grad_input.width:
                total, part = floats(pixel(grad_input, image, top, left) + first_input), floats(sums + i % ROWS * PANEL)
                for channel in range(inputs):
                    total[channel] += part[channel]
            image, y, x = _next_position(grad_output, image, y, x)


@helper
def _next_position(maps: Map, image: int, y: int, x: int) -> tuple[int, int, int]:
    """Return the following `position`, without a division."""
    if x + 1 < maps.width:
        return image, y, x + 1
    return (image, y + 1, 0) if y + 1 < maps.height else (image + 1, 0, 0)
