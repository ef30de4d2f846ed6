"""Which method a convolution gets, and how each method cuts it into tiles and tasks.

    WINOGRAD     3x3 and 5x5 with a stride of 1. A cost model picks the tile, and tiles span the images of a batch.
    STEM         3x3 on an image's few channels: direct.
    STRIDED      3x3 and 5x5 with a stride of 2: direct, on a copy of each output's window.
    TINY_SPARSE  Wide layers on up to 16 pixels: direct, over lists of the nonzero inputs.
    SPARSE       The same for the head and for any other convolution.

Groups run as ordinary convolutions on slices of the channels. The input's gradient is a forward convolution on flipped,
transposed weights, or after SPARSE a matrix product for each tap.

Each sum is added up in a fixed order, so the number of threads changes only the weights' gradient. The batch size
changes only gradients, since in a forward pass the method and the tile depend on the layer and the map alone.
"""

from collections.abc import Callable
from math import gcd, prod
from typing import NamedTuple

from vggnet.architecture import Conv, FullyConnected, MaxPool, Shape
from vggnet.engine.cpu.kernels import direct, jobs, layout, sparse, stem, weight_gradient, winograd
from vggnet.engine.cpu.kernels.jobs import (
    NO_CONV,
    NO_EPILOGUE,
    NO_MAP,
    Address,
    ConvGradientJob,
    ConvJob,
    Epilogue,
    Map,
    WinogradJob,
)
from vggnet.engine.cpu.kernels.memory import ceil_div, split_range
from vggnet.engine.cpu.kernels.quantization import PAIR_GAP
from vggnet.engine.cpu.kernels.toom_cook import INTEGER_TILES, TILES
from vggnet.engine.cpu.plan.builder import add_clearing, add_copy, constant_epilogue
from vggnet.engine.cpu.runtime.program import Program
from vggnet.engine.cpu.runtime.target import DEPTH, L2_FLOATS, LANES, PANEL, QUICK_INTEGERS, ROWS, WIDE_PANEL, round_up
from vggnet.weights import Floats

# What transforming one value costs, counted in multiply-adds.
WEIGHT_TRANSFORM_COST = 4
MAP_TRANSFORM_COST = 8
POOL_COST = 16  # of writing one, and reading it again
COPY_COST = 30  # of an input that another thread has written, and that it transforms too

MAX_TILE, MAX_GRADIENT_TILE = 7, 8
"""The largest tile sides. 8 suits powers of two, but rounds too much for values that decide ReLUs and pools."""
MAX_THREADS_WITH_COPIES = 4
"""Up to this many threads transform the kept operand each for itself. Where two cores have no cache in common, sharing
it takes a seventh longer."""
MAX_KEPT_WEIGHTS = 1_000_000
"""Floats of transformed weights that can stay in the last-level cache while tiles stream past."""
MAX_KEPT_TILES = min(128, max(48, L2_FLOATS // (2 * 81 * PANEL)))
"""The most tiles whose transformed inputs are kept. A panel's sums for them fill half of the second-level cache."""
BLOCK_FLOATS = 3 * L2_FLOATS // 4
"""Transformed inputs that fit the second-level cache."""
MIN_BLOCK_TILES = 24
"""The fewest tiles in one task. With fewer, the products wait for kept weights to arrive."""
SUMMED_TILES = 64
"""Tiles in one product of the weights' gradient. Both of its operands then fit the first-level cache."""
STRIDED_POSITIONS = 96
"""Outputs in a block. They share each fetch of the weights, and their windows stay in cache."""
MAX_SPARSE_SUMS = 32_768
"""Floats that a sparse task adds to. They stay in the second-level cache."""
MIN_INTEGER_OUTPUTS = 32
"""With fewer output channels, quantizing the inputs costs more than the products gain."""
MAX_TINY_MAP = 16
"""The most pixels for the sparse method. So few leave many channels empty, whose weights are not even fetched."""


class ConvMethod(NamedTuple):
    """One way to run a convolution. They are all at the end of this file."""

    panel_width: int
    """The output channels that its weights are packed by, and that its output is padded to."""
    add_forward: Callable[[Program, ConvJob], None]
    flips_weights: bool
    """Whether its input's gradient is Winograd's method on flipped weights, and not the direct one."""


def choose_method(conv: Conv, shape: Shape | None = None) -> ConvMethod:
    """Return the method for a convolution on an input of this shape, or by default on a large one.

    Weights are packed only once, so the shape never changes the panel width.

    >>> choose_method(Conv("conv5_1", channels=512), Shape(512, 14, 14)) is WINOGRAD
    True
    """
    if isinstance(conv, FullyConnected) or conv.kernel not in TILES or conv.stride > 2:
        return SPARSE
    if shape and shape.channels <= stem.MAX_CHANNELS and conv.kernel == 3:
        return STEM
    if conv.stride == 2:
        return STRIDED
    is_tiny = shape is not None and shape.height * shape.width <= MAX_TINY_MAP
    return TINY_SPARSE if is_tiny and conv.groups == 1 and conv.channels % WIDE_PANEL == 0 else WINOGRAD


def panel_width(conv: Conv | None) -> int:
    """Return the multiple that the channels of a stage's output are padded to, given its convolution."""
    return choose_method(conv).panel_width if conv else PANEL


def fuses_pool(conv: Conv, pool: MaxPool, needs_grad: bool) -> bool:
    """Return whether a pool joins a convolution's stage.

    With a gradient none does: finding its ties takes all of a pixel's channels, which a convolution's task lacks.
    """
    is_winograd = choose_method(conv) is WINOGRAD and conv.has_plain_window
    return is_winograd and pool.halves and not pool.round_up and not needs_grad


def group_block_count(conv: Conv, inputs: int) -> int:
    """Return how many ordinary convolutions run a layer's groups. Each takes enough groups to fill whole panels."""
    if inputs % PANEL or conv.channels % panel_width(conv):
        return 1
    return gcd(conv.groups, inputs // PANEL, conv.channels // panel_width(conv))


def conv_jobs(conv: Conv, input: Map, output: Map, weights: Address, epilogue: Epilogue) -> list[ConvJob]:
    """Return a job for each block of a convolution's groups."""
    count = group_block_count(conv, input.channels)
    inputs, outputs = input.channels // count, output.channels // count
    whole = ConvJob(input, output, epilogue, weights, conv.kernel, conv.stride, conv.padding, panel_width(conv))
    return [
        whole._replace(
            input=input.slice_channels(block * inputs, inputs),
            output=output.slice_channels(block * outputs, outputs),
            epilogue=epilogue.from_channel(block * outputs),
            weights=weights + block * outputs * inputs * conv.kernel**2,
        )
        for block in range(count)
    ]


def add_input_gradient(
    program: Program,
    conv: Conv,
    grad_output: Map,
    grad_input: Map,
    weights: Address,
    flipped: Callable[[ConvGradientJob], Floats] | None = None,
) -> None:
    """Add the steps that take a gradient back through a convolution. They flip its weights, unless `flipped` has."""
    for block in conv_jobs(conv, grad_input, grad_output, weights, NO_EPILOGUE):
        job = ConvGradientJob(block.output, block.input, block.weights, conv.kernel, conv.stride, conv.padding)
        if not choose_method(conv).flips_weights:
            panels = ceil_div(job.grad_input.channels, PANEL)
            program.add(direct.convolve_backward, job, panels, direct.BACKWARD_SCRATCH_SIZE)
        elif flipped:
            _add_winograd_gradient(program, job, program.constant(flipped(job)))
        else:
            add_flipping(job, program, buffer := program.buffer("flipped weights", flipped_size(job)))
            _add_winograd_gradient(program, job, buffer)


# Winograd's method


def with_best_tile(job: ConvJob, *, is_gradient: bool = False) -> ConvJob:
    """Return the job with the cheapest tile that is precise enough. A pool has no say, so that it changes no value."""
    unpooled = _unpooled(job)
    # On an image's three channels the time goes into writing the outputs, so a large tile would add only error.
    largest = MAX_TILE if is_gradient or job.input.channels > 3 else 4
    # Rounding is worst at a tile's edge, so the largest tile is only for maps that use all of it.
    if is_gradient and not any(side % MAX_GRADIENT_TILE for side in unpooled.output.shape[1:]):
        largest = MAX_GRADIENT_TILE
    # A tile of 2 wins on a 4x4 map only for a lone image, and by little. In a batch it takes nearly twice as long.
    smallest = 2 if max(unpooled.output.height, unpooled.output.width) <= 2 else 4
    images = job.input.images if is_gradient else 1
    tiles = (tile for tile in TILES[job.kernel] if smallest <= tile <= largest)
    return _with_tile(job, min(tiles, key=lambda tile: _cost(_with_tile(unpooled, tile), images)))


def suits_integers(job: ConvJob) -> bool:
    """Return whether a tiled job's products can be in 16-bit integers, and are then quicker."""
    fits = job.kernel == 3 and job.tile in INTEGER_TILES and job.input.channels % (2 * PAIR_GAP) == 0
    return QUICK_INTEGERS and fits and job.output.channels >= MIN_INTEGER_OUTPUTS


def should_fuse_pool(job: ConvJob) -> bool:
    """Return whether the tiles that fill up the cells of a job with a pool cost less than a separate pool would."""
    unpooled = _unpooled(job)
    return _cost(with_best_tile(job), 1) <= _cost(with_best_tile(unpooled), 1) + POOL_COST * prod(unpooled.output.shape)


def _unpooled(job: ConvJob) -> ConvJob:
    height, width = (side + 2 * job.padding - job.kernel + 1 for side in (job.input.height, job.input.width))
    return job._replace(pool=False, output=job.output._replace(height=height, width=width))


def _with_tile(job: ConvJob, tile: int) -> ConvJob:
    cell = 2 if job.pool and tile % 2 else 1
    outputs = tile * cell // 2 if job.pool else tile * cell
    across, down = ceil_div(job.output.width, outputs), ceil_div(job.output.height, outputs)
    cells = job.input.images * down * across
    return job._replace(tile=tile, cell=cell, cells_across=across, cells_down=down, cells=cells)


def _cost(job: ConvJob, images: int) -> int:
    """Return the multiply-adds that a tiled job is worth, for this many images."""
    inputs, outputs = job.input.channels, job.output.channels
    tiles = images * job.cells_across * job.cells_down * job.cell**2
    per_product = inputs * outputs * (tiles + WEIGHT_TRANSFORM_COST) + (inputs + outputs) * tiles * MAP_TRANSFORM_COST
    return (job.tile + job.kernel - 1) ** 2 * per_product


def add_tiled(program: Program, job: ConvJob, stem: ConvJob = NO_CONV, relu_mask: Map = NO_MAP) -> None:
    """Add Winograd's steps for a tiled job. Either its weights or its inputs stay transformed, and are reused.

    With a `stem`, which is as in `WinogradJob`, it is always the weights.
    """
    threads, tiles, panels = program.threads, job.cells * job.cell**2, ceil_div(job.output.channels, PANEL)
    passes = max(1, round(tiles / MAX_KEPT_TILES))

    def add_products(part: ConvJob, tasks: int) -> None:
        whole = WinogradJob(part, stem, relu_mask)
        program.add(winograd.convolve_winograd, whole, tasks, winograd.scratch_size(whole))

    if stem.weights or (tiles > job.output.channels and winograd.weights_size(job) <= MAX_KEPT_WEIGHTS):
        # Few weights: they stay transformed, and the threads split the tiles.
        tile_floats = winograd.inputs_size(job, job.cells) // tiles
        block = max(MIN_BLOCK_TILES, BLOCK_FLOATS // tile_floats // ROWS * ROWS)
        job = job._replace(blocks=min(job.cells, ceil_div(tiles, block * threads) * threads), keeps_weights=True)
        if threads > MAX_THREADS_WITH_COPIES:
            job = job._replace(shared=program.buffer("shared", winograd.weights_size(job)))
            program.add(winograd.transform_weights_once, job, panels)
        add_products(job, job.blocks)
    elif threads > MAX_THREADS_WITH_COPIES:
        # Many weights and threads: they transform some tiles together, and then split the panels.
        for index in range(passes):
            first, cells = split_range(job.cells, passes, index)
            blocks = min(cells, ceil_div(threads, panels))
            shared = program.buffer("shared", winograd.inputs_size(job, cells))
            part = job._replace(cells=cells, first_cell=job.first_cell + first, blocks=blocks, shared=shared)
            program.add(winograd.transform_inputs_once, part, cells, winograd.buffer_size(part))
            add_products(part, blocks * panels)
    else:
        # Many weights and few threads: each transforms the blocks of tiles that it works on.
        choices = range(passes, min(job.cells, passes + threads - 1) + 1)
        blocks = min(choices, key=lambda blocks: _transform_cost(job, blocks, threads))
        add_products(job._replace(blocks=blocks), blocks * panels)


def _transform_cost(job: ConvJob, blocks: int, threads: int) -> float:
    """Return the cost for one product and input channel. Each block needs the weights, and each thread its inputs."""
    tiles = job.cells * job.cell**2
    transformed_blocks = blocks + threads - gcd(blocks, threads)  # twice or more where threads share one
    return blocks * job.output.channels * WEIGHT_TRANSFORM_COST + transformed_blocks * tiles / blocks * COPY_COST


def _add_winograd(program: Program, job: ConvJob) -> None:
    add_tiled(program, with_best_tile(job))


def flipped_size(job: ConvGradientJob) -> int:
    return round_up(job.grad_input.channels, PANEL) * job.grad_output.channels * job.kernel**2


def add_flipping(job: ConvGradientJob, program: Program, flipped: Address) -> None:
    """Add a step that writes a job's weights flipped and transposed, and packed again."""
    inputs, outputs, taps = job.grad_input.channels, job.grad_output.channels, job.kernel**2
    row = taps * PANEL
    last_tap = job.weights + row - PANEL
    flip = jobs.PackJob(
        last_tap, flipped, outputs=inputs, output_stride=row, inputs=outputs, input_panel_stride=inputs * row
    )
    flip = flip._replace(taps=taps, tap_stride=-PANEL)  # transposed above, and flipped here
    program.add(layout.pack_weights, flip, ceil_div(inputs, PANEL))


def _add_winograd_gradient(program: Program, job: ConvGradientJob, flipped: Address) -> None:
    """Add the input's gradient as a forward convolution, on flipped and transposed weights."""
    grad_output = _with_skipped_outputs(program, job) if job.stride == 2 else job.grad_output
    epilogue, padding = constant_epilogue(program, job.grad_input.channels), job.kernel - 1 - job.padding
    transposed = ConvJob(grad_output, job.grad_input, epilogue, flipped, job.kernel, stride=1, padding=padding)
    # The largest tiles round too much for an image's own gradient, and for the zeros that a stride puts between values.
    is_sensitive = job.grad_input.channels <= stem.MAX_CHANNELS or job.stride > 1
    add_tiled(program, with_best_tile(transposed, is_gradient=not is_sensitive))


def _with_skipped_outputs(program: Program, job: ConvGradientJob) -> Map:
    """Return the output's gradient as for a stride of 1, with zeros for the outputs that a stride of 2 skips."""
    grad, grad_input = job.grad_output, job.grad_input
    height, width = (side + 2 * job.padding - job.kernel + 1 for side in (grad_input.height, grad_input.width))
    whole = program.new_map("unstrided", grad.images, Shape(grad.channels, height, width))
    add_clearing(program, whole)
    add_copy(program, grad, whole.crop(0, 0, grad.height, grad.width, step=2))
    return whole


def add_weight_gradient(program: Program, input: Map, grad_output: Map, padding: int) -> Address:
    """Add the gradient of the weights of a 3x3 convolution. Return where it will lie, packed.

    If there are more threads than blocks of channels, they also split the tiles, each with sums of its own.
    """
    channel_blocks = ceil_div(input.channels, DEPTH) * ceil_div(grad_output.channels, DEPTH)
    blocks = ceil_div(program.threads, channel_blocks)
    packed_shape = Shape(9 * PANEL, ceil_div(grad_output.channels, PANEL), input.channels)
    sums = program.new_map("weight gradients", blocks, packed_shape)
    job = ConvJob(input, grad_output, NO_EPILOGUE, sums.address, kernel=3, stride=1, padding=padding, blocks=blocks)
    job = with_best_tile(job, is_gradient=True)
    passes = ceil_div(job.cells, blocks * SUMMED_TILES)
    for index in range(passes):
        first, cells = split_range(job.cells, passes, index)
        input_size, grad_size = (winograd.inputs_size(job._replace(input=maps), cells) for maps in (input, grad_output))
        shared = program.buffer("shared", input_size + grad_size)
        part = jobs.WeightGradientJob(job._replace(cells=cells, first_cell=first, shared=shared), shared + input_size)
        program.add(weight_gradient.transform_operands_once, part, cells)
        program.add(weight_gradient.add_up, part, blocks * channel_blocks, weight_gradient.scratch_size(job))
    for block in range(1, blocks):
        add_copy(program, sums.image(block), sums.image(0), accumulate=True)
    return sums.address


# The direct methods


def _add_stem(program: Program, job: ConvJob) -> None:
    tasks = job.output.images * ceil_div(job.output.height, stem.TASK_ROWS)
    program.add(stem.convolve_stem, job, tasks, stem.scratch_size(job.output.channels))


def _add_strided(program: Program, job: ConvJob) -> None:
    job = job._replace(blocks=ceil_div(job.output.rows * job.output.width, STRIDED_POSITIONS))
    tasks = job.blocks * ceil_div(job.output.channels, PANEL)
    program.add(direct.convolve_strided, job, tasks, direct.strided_scratch_size(job))


def _add_sparse(program: Program, job: ConvJob) -> None:
    positions = job.output.rows * job.output.width
    panels = ceil_div(job.output.channels, WIDE_PANEL)
    blocks = min(positions, max(ceil_div(positions * WIDE_PANEL, MAX_SPARSE_SUMS), ceil_div(program.threads, panels)))
    job = job._replace(blocks=blocks, shared=program.buffer("shared", sparse.lists_size(job.input)))
    program.add(sparse.list_nonzeros, job, job.input.rows)
    if job.unpacked:
        program.add(sparse.convolve_unpacked, job, ceil_div(job.output.channels, LANES), (1 + positions) * LANES)
    else:
        program.add(sparse.convolve_sparse, job, blocks * panels, sparse.scratch_size(job))


WINOGRAD = ConvMethod(PANEL, _add_winograd, flips_weights=True)
STEM = WINOGRAD._replace(add_forward=_add_stem)
STRIDED = WINOGRAD._replace(add_forward=_add_strided)
SPARSE = ConvMethod(WIDE_PANEL, _add_sparse, flips_weights=False)
TINY_SPARSE = WINOGRAD._replace(add_forward=_add_sparse)
"""The sparse method on a tiny map, with the weights as Winograd's method packs them."""
