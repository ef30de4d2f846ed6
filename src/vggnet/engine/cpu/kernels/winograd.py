"""Winograd convolution, fused with scale, shift, ReLU and pool.

Transformed weights are up to nine times the size of plain ones, and take longer to fetch from memory than to make
again. So none outlive a call. One operand stays transformed for the call, and each task transforms its part of the
other just before it multiplies.
"""

from vggnet.engine.cpu.kernels import stem, transforms
from vggnet.engine.cpu.kernels.jobs import ConvJob, Map, WinogradJob
from vggnet.engine.cpu.kernels.memory import ceil_div, helper, job_at, pixel, split_range
from vggnet.engine.cpu.kernels.pointwise import save_mask
from vggnet.engine.cpu.kernels.products import PREFETCH_FLOATS, multiply, multiply_integers
from vggnet.engine.cpu.kernels.quantization import PAIRS, measure_weights, quantize_inputs
from vggnet.engine.cpu.kernels.transforms import INTEGER_WEIGHT_PLANE, WEIGHT_PLANE, pool_cell
from vggnet.engine.cpu.kernels.worker import switch_to_block
from vggnet.engine.cpu.runtime.target import CACHE_LINE, DEPTH, PANEL, ROWS

WEIGHT_ROWS = 3
"""Rows of products that one reading of the weights yields. Transforming them is bound by the second-level cache."""


@helper
def tile_span(job: ConvJob) -> int:
    """Return the inputs along a tile's side. A tile takes the square of that in products."""
    return job.tile + job.kernel - 1


@helper
def plane_size(floats: int) -> int:
    """Return the floats for one product's rows: an odd number of lines, which spreads planes over the cache's sets."""
    return (ceil_div(floats, CACHE_LINE) | 1) * CACHE_LINE


@helper
def run_size(job: ConvJob) -> int:
    """Return the floats for DEPTH transformed channels of one tile and product."""
    return PAIRS + 1 if job.scales else DEPTH


@helper
def _weight_plane(job: ConvJob) -> int:
    return INTEGER_WEIGHT_PLANE if job.scales else WEIGHT_PLANE


@helper
def _plane_count(job: ConvJob) -> int:
    """Return the products of a tile and a panel, over all the blocks of input channels."""
    return ceil_div(job.input.channels, DEPTH) * tile_span(job) ** 2


@helper
def inputs_size(job: ConvJob, cells: int) -> int:
    """Return the floats for transformed inputs: [channel block][product][tile][channel]."""
    return _plane_count(job) * plane_size(cells * job.cell**2 * run_size(job))


@helper
def _panel_size(job: ConvJob) -> int:
    """Return the floats for a panel's transformed weights: [channel block][product][channel][PANEL]."""
    return _plane_count(job) * _weight_plane(job)


@helper
def weights_size(job: ConvJob) -> int:
    return ceil_div(job.output.channels, PANEL) * _panel_size(job)


def scales_size(job: ConvJob) -> int:
    return ceil_div(job.output.channels, PANEL) * _plane_count(job) * PANEL


@helper
def buffer_size(job: ConvJob) -> int:
    """Return the floats for some rows of transformed weights. They also hold a tile that is yet to be quantized."""
    return WEIGHT_ROWS * tile_span(job) * WEIGHT_PLANE


@helper
def _scratch_parts(job: ConvJob, scratch: int) -> tuple[int, int, int, int, int]:
    """Return where the parts of the scratch start, and where they end.

    They are the buffer, the sums as [product][tile][PANEL], the inputs, and all the weights.
    """
    cells = ceil_div(job.cells, job.blocks)
    sums = scratch + CACHE_LINE + buffer_size(job)
    inputs = sums + tile_span(job) ** 2 * plane_size(cells * job.cell**2 * PANEL)
    weights = inputs if job.shared and not job.keeps_weights else inputs + inputs_size(job, cells)
    end = weights + weights_size(job) if job.keeps_weights and not job.shared else weights
    return scratch + CACHE_LINE, sums, inputs, weights, end


def scratch_size(job: WinogradJob) -> int:
    """Return the floats for the `_scratch_parts`, and then for the stem."""
    return _scratch_parts(job.conv, 0)[-1] + (stem.scratch_size(job.conv.input.channels) if job.stem.weights else 0)


def measure_scales(address: int, task: int, scratch: int) -> None:
    """Find the scales by which transformed weights are quantized. A task is one panel."""
    job = job_at(ConvJob, address)
    span = tile_span(job)
    for channel in range(0, job.input.channels, DEPTH):
        depth = min(DEPTH, job.input.channels - channel)
        for row in range(span):
            transforms.transform_weights(job.kernel, job.tile, row, 1, _weights(job, task, channel), depth, scratch)
            measure_weights(span, scratch, WEIGHT_PLANE, depth, _scales(job, task, channel) + row * span * PANEL)


def transform_inputs_once(address: int, task: int, scratch: int) -> None:
    """Transform the inputs into shared memory, for all threads. A task is one cell."""
    job = job_at(ConvJob, address)
    tiles, run = job.cell**2, run_size(job)
    output, plane = job.shared + task * tiles * run, plane_size(job.cells * tiles * run)
    transform_inputs(job, job.input, task * tiles, tiles, output, plane, scratch)


def transform_weights_once(address: int, task: int, scratch: int) -> None:
    """Transform the weights into shared memory, for all threads. A task is one panel."""
    job = job_at(ConvJob, address)
    _transform_panel(job, task, job.shared)


def convolve_winograd(address: int, task: int, scratch: int) -> None:
    """Transform what is not yet transformed, multiply, and transform back.

    A task is a block of cells: with all panels if the weights stay transformed, and otherwise with one.
    """
    whole = job_at(WinogradJob, address)
    job = whole.conv
    buffer, sums, inputs, weights, end = _scratch_parts(job, scratch)
    panels = ceil_div(job.output.channels, PANEL)
    block, first_panel = (task, 0) if job.keeps_weights else divmod(task, panels)
    first_cell, cells = split_range(job.cells, job.blocks, block)
    first, tiles = first_cell * job.cell**2, cells * job.cell**2
    plane = plane_size(tiles * run_size(job))
    if job.keeps_weights:
        weights = job.shared or weights
        if not job.shared and switch_to_block(scratch, 0):  # this thread's first task
            for panel in range(panels):
                _transform_panel(job, panel, weights)
    elif job.shared:
        inputs, plane = job.shared + first * run_size(job), plane_size(job.cells * job.cell**2 * run_size(job))
    if whole.stem.weights:
        _transform_stem(whole, first, tiles, inputs, plane, buffer, end)
    elif job.keeps_weights or (not job.shared and switch_to_block(scratch, block)):
        transform_inputs(job, job.input, first, tiles, inputs, plane, buffer)
    for panel in range(first_panel, panels if job.keeps_weights else first_panel + 1):
        _multiply(job, panel, tiles, inputs, plane, weights + panel * _panel_size(job), sums, buffer)
        _transform_outputs(job, panel, first, tiles, sums, buffer)


@helper
def _transform_panel(job: ConvJob, panel: int, weights: int) -> None:
    span = tile_span(job)
    output = weights + panel * _panel_size(job)
    for channel in range(0, job.input.channels, DEPTH):
        for row in range(0, span, WEIGHT_ROWS):
            _transform_weights(job, panel, channel, row, output + row * span * _weight_plane(job))
        output += span**2 * _weight_plane(job)


@helper
def _transform_weights(job: ConvJob, panel: int, channel: int, row: int, output: int) -> None:
    """Transform up to WEIGHT_ROWS rows of products, for a panel and a block of input channels."""
    rows, depth = min(WEIGHT_ROWS, tile_span(job) - row), min(DEPTH, job.input.channels - channel)
    weights = _weights(job, panel, channel)
    if job.scales:
        scales = _scales(job, panel, channel)
        transforms.transform_weights_to_integers(job.tile, row, rows, weights, depth, scales, output)
    else:
        transforms.transform_weights(job.kernel, job.tile, row, rows, weights, depth, output)


@helper
def _weights(job: ConvJob, panel: int, channel: int) -> int:
    return job.weights + (panel * job.input.channels + channel) * job.kernel**2 * PANEL


@helper
def _scales(job: ConvJob, panel: int, channel: int) -> int:
    return job.scales + (panel * _plane_count(job) + channel // DEPTH * tile_span(job) ** 2) * PANEL


@helper
def locate(job: ConvJob, tile: int) -> tuple[int, int, int]:
    """Return the image, row and column of a tile's first output."""
    cell, corner = divmod(tile, job.cell**2)
    row, x = divmod(job.first_cell + cell, job.cells_across)
    image, y = divmod(row, job.cells_down)
    return image, (y * job.cell + corner // 2) * job.tile, (x * job.cell + corner % 2) * job.tile


@helper
def transform_inputs(job: ConvJob, input: Map, first: int, tiles: int, output: int, plane: int, buffer: int) -> None:
    """Transform a run of tiles into `output`, with `plane` floats between one product and the next."""
    span = tile_span(job)
    for tile in range(tiles):
        image, y, x = locate(job, first + tile)
        y, x = y - job.padding, x - job.padding
        top, bottom = max(0, -y), min(span, input.height - y)
        left, right = max(0, -x), min(span, input.width - x)
        for channel in range(0, input.channels, DEPTH):
            depth = min(DEPTH, input.channels - channel)
            runs = output + channel // DEPTH * span**2 * plane + tile * run_size(job)
            transforms.transform_input_tile(
                span,
                pixel(input, image, y, x) + channel,
                input.row_stride,
                input.pixel_stride,
                top,
                bottom,
                left,
                right,
                depth,
                buffer if job.scales else runs,
                DEPTH if job.scales else plane,
                job.cell * job.tile * input.pixel_stride,
            )
            if job.scales:
                quantize_inputs(span**2, buffer, depth, runs, plane)


@helper
def _transform_stem(
    whole: WinogradJob, first: int, tiles: int, output: int, plane: int, buffer: int, scratch: int
) -> None:
    """Do as `transform_inputs`, on patches that the stem makes in the scratch: a few cells of a row at a time."""
    job, mask, between = whole.conv, whole.relu_mask, whole.conv.input
    side, patch, end = job.cell * job.tile, scratch + stem.WINDOW_SIZE, first + tiles
    while first < end:
        image, y, x = locate(job, first)
        cells = min((stem.PATCH_WIDTH - 2) // side, job.cells_across - x // side, (end - first) // job.cell**2)
        top, left = max(0, y - job.padding), max(0, x - job.padding)
        height = min(between.height, y - job.padding + side + 2) - top
        width = min(between.width, x - job.padding + cells * side + 2) - left
        strides = width * between.pixel_stride, between.pixel_stride
        stem.convolve_patch(whole.stem, image, (top, left, height, width), patch, strides, scratch)
        for row in range(height if mask.address else 0):
            save_mask(
                patch + row * strides[0], left, width, strides[1], mask.channels, pixel(mask, image, top + row, 0)
            )
        origin = patch - top * strides[0] - left * strides[1]
        input = Map(origin, 1, between.channels, between.height, between.width, 0, 1, strides[0], strides[1])
        transform_inputs(job, input, first, cells * job.cell**2, output, plane, buffer)
        first, output = first + cells * job.cell**2, output + cells * job.cell**2 * run_size(job)


@helper
def _multiply(
    job: ConvJob, panel: int, tiles: int, inputs: int, plane: int, weights: int, sums: int, buffer: int
) -> None:
    """Do all of one panel's products. Weights that are not kept are transformed into `buffer`, some rows at a time."""
    span, sums_plane, weight_plane = tile_span(job), plane_size(tiles * PANEL), _weight_plane(job)
    groups = ceil_div(tiles, ROWS)
    rows, extra_rows = divmod(tiles, groups)
    for channel in range(0, job.input.channels, DEPTH):
        depth = min(DEPTH, job.input.channels - channel)
        ahead, furthest = _weights(job, panel, channel + DEPTH), _weights(job, panel, channel + 2 * DEPTH)
        for row in range(span):
            if not job.keeps_weights and row % WEIGHT_ROWS == 0:
                weights = buffer
                _transform_weights(job, panel, channel, row, buffer)
            for product in range(row * span, (row + 1) * span):
                if job.keeps_weights:
                    ahead, furthest = weights + weight_plane, weights + 2 * weight_plane
                tile = 0
                for group in range(groups):
                    height = rows + 1 if group < extra_rows else rows
                    out = sums + product * sums_plane + tile * PANEL
                    if job.scales:
                        multiply_integers(height, inputs + tile * (PAIRS + 1), weights, depth, out, channel, ahead)
                    else:
                        multiply(height, inputs + tile * DEPTH, weights, PANEL, depth, out, channel, ahead)
                    tile += height
                    ahead = min(ahead + PREFETCH_FLOATS, furthest)
                inputs, weights = inputs + plane, weights + weight_plane


@helper
def _transform_outputs(job: ConvJob, panel: int, first: int, tiles: int, sums: int, buffer: int) -> None:
    """Write one panel's outputs. Before a pool they go to `buffer`, a cell at a time."""
    output, channel, side = job.output, panel * PANEL, job.cell * job.tile
    for tile in range(tiles):
        image, y, x = locate(job, first + tile)
        if job.pool:
            out, strides = buffer + (y % side * side + x % side) * PANEL, (side * PANEL, PANEL)
            height = width = job.tile
        else:
            out, strides = pixel(output, image, y, x) + channel, (output.row_stride, output.pixel_stride)
            height, width = min(job.tile, output.height - y), output.width - x
        transforms.transform_output_tile(
            job.kernel,
            job.tile,
            sums + tile * PANEL,
            plane_size(tiles * PANEL),
            job.epilogue.scale + channel,
            job.epilogue.shift + channel,
            job.epilogue.relu,
            out,
            strides[0],
            strides[1],
            height,
            width,
        )
        if job.pool and (tile + 1) % job.cell**2 == 0:
            y, x = (y - y % side) // 2, (x - x % side) // 2
            height, width = min(side // 2, output.height - y), min(side // 2, output.width - x)
            out = pixel(output, image, y, x) + channel
            pool_cell(buffer, strides[0], strides[1], out, output.row_stride, output.pixel_stride, height, width)
