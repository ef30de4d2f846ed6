"""The gradient of a 3x3 convolution's weights, by Winograd's steps in reverse."""

from vggnet.engine.cpu.kernels import transforms
from vggnet.engine.cpu.kernels.jobs import ConvJob, WeightGradientJob
from vggnet.engine.cpu.kernels.memory import ceil_div, fill, helper, job_at, pixel, split_range
from vggnet.engine.cpu.kernels.products import PREFETCH_PER_TILE, multiply_across_tiles
from vggnet.engine.cpu.kernels.winograd import locate, plane_size, tile_span, transform_inputs
from vggnet.engine.cpu.runtime.target import CACHE_LINE, DEPTH, PANEL, ROWS

SUMS_PLANE = DEPTH * DEPTH + CACHE_LINE
"""Floats between one product's sums and the next."""


def scratch_size(job: ConvJob) -> int:
    """Return the floats for one row of products, as [product][panel][input channel][PANEL]."""
    return tile_span(job) * SUMS_PLANE


def transform_operands_once(address: int, task: int, scratch: int) -> None:
    """Transform the input and the output's gradient into shared memory, for `add_up`. A task is one tile."""
    whole = job_at(WeightGradientJob, address)
    job, shared_grad_output = whole.conv, whole.shared_grad_output
    grad_output, span, plane = job.output, tile_span(job), plane_size(job.cells * DEPTH)
    transform_inputs(job, job.input, task, 1, job.shared + task * DEPTH, plane, scratch)
    image, y, x = locate(job, task)
    for channel in range(0, grad_output.channels, DEPTH):
        transforms.transform_gradient_tile(
            span,
            pixel(grad_output, image, y, x) + channel,
            grad_output.row_stride,
            grad_output.pixel_stride,
            0,
            min(job.tile, grad_output.height - y),
            0,
            min(job.tile, grad_output.width - x),
            min(DEPTH, grad_output.channels - channel),
            shared_grad_output + channel // DEPTH * span**2 * plane + task * DEPTH,
            plane,
            job.tile * grad_output.pixel_stride,
        )


def add_up(address: int, task: int, scratch: int) -> None:
    """Add a run of tiles to the weights' gradient.

    Each product sums over the tiles, and the transposed weight transform brings the sums back to 3x3. A task is a block
    of tiles, DEPTH input channels and DEPTH output channels.
    """
    whole = job_at(WeightGradientJob, address)
    job, shared_grad_output = whole.conv, whole.shared_grad_output
    span, plane = tile_span(job), plane_size(job.cells * DEPTH)
    pair, block = divmod(task, job.blocks)
    input_block, output_block = divmod(pair, ceil_div(job.output.channels, DEPTH))
    first, tiles = split_range(job.cells, job.blocks, block)
    depth = min(DEPTH, job.input.channels - input_block * DEPTH)
    panels = ceil_div(min(DEPTH, job.output.channels - output_block * DEPTH), PANEL)
    first_panel = block * ceil_div(job.output.channels, PANEL) + output_block * (DEPTH // PANEL)
    inputs = job.shared + input_block * span**2 * plane + first * DEPTH
    outputs = shared_grad_output + output_block * span**2 * plane + first * DEPTH
    for row in range(span):
        for column in range(span):
            _sum_over_tiles(inputs, depth, outputs, panels, tiles, plane, scratch + column * SUMS_PLANE)
            inputs, outputs = inputs + plane, outputs + plane
        for panel in range(panels):
            weights = job.weights + ((first_panel + panel) * job.input.channels + input_block * DEPTH) * 9 * PANEL
            if job.first_cell == row == 0:
                fill(weights, depth * 9 * PANEL, 0.0)
            transforms.transform_weight_gradient(span, row, scratch + panel * DEPTH * PANEL, SUMS_PLANE, depth, weights)


@helper
def _sum_over_tiles(inputs: int, depth: int, outputs: int, panels: int, tiles: int, plane: int, sums: int) -> None:
    """Do one product of the weights' gradient, for `depth` input channels and some panels of outputs."""
    groups, ahead = ceil_div(depth, ROWS), plane
    rows, extra_rows = divmod(depth, groups)
    for panel in range(panels):
        channel = 0
        for group in range(groups):
            height = rows + 1 if group < extra_rows else rows
            out = sums + (panel * DEPTH + channel) * PANEL
            left, right = inputs + channel, outputs + panel * PANEL
            multiply_across_tiles(height, left, right, tiles, out, inputs + ahead, outputs + ahead)
            channel += height
            ahead = min(ahead + tiles * PREFETCH_PER_TILE, plane + tiles * (DEPTH - PREFETCH_PER_TILE))
