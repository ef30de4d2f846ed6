"""How a convolution is cut into tiles and tasks.

The tile depends on the layer and the map alone, and each sum is added up in a fixed order, so that the batch size and
the number of threads never change a result.
"""

from vggnet.architecture import Conv
from vggnet.engine.cpu.jobs import Finish, Map, Sparse, Winograd
from vggnet.engine.cpu.kernels import sparse, winograd
from vggnet.engine.cpu.kernels.memory import pieces, share
from vggnet.engine.cpu.program import Program
from vggnet.engine.cpu.target import DEPTH, PANEL, ROWS, WIDE_PANEL
from vggnet.engine.cpu.toom_cook import TILES

# What transforming one value costs, counted in multiply-adds.
WEIGHT_TRANSFORM_COST = 4
MAP_TRANSFORM_COST = 8

MOST_SHARED_WEIGHTS = 2_400_000
"""Floats of transformed weights that can stay in the last-level cache while tiles stream past."""
MOST_SHARED_TILES = 128
"""Enough tiles that transforming the weights anew for them costs about 3%."""
BLOCK_FLOATS = 100_000
"""Transformed inputs that fit a second-level cache."""
FEWEST_BLOCK_TILES = 24
"""With fewer, the products wait for shared weights to arrive."""
MOST_SPARSE_SUMS = 32_768
"""Floats that a sparse task adds to. They stay in the second-level cache."""


def add_winograd(
    program: Program,
    kernel: int,
    padding: int,
    weights: int,
    source: Map,
    target: Map,
    finish: Finish,
    pool: bool = False,
) -> None:
    def tiled(tile: int) -> Winograd:
        cell = 2 if pool and tile % 2 else 1
        across, down = (pieces(side << pool, tile * cell) for side in (target.width, target.height))
        cells = source.images * down * across
        return Winograd(source, target, finish, weights, kernel, padding, pool, tile, cell, across, down, cells)

    # On a picture's three channels the time goes into writing the outputs, so a large tile would add only error.
    sides = [tile for tile in TILES[kernel] if tile <= 4 or source.channels > 3]
    job = min(map(tiled, sides), key=_cost)
    products, tiles, panels = (job.tile + job.kernel - 1) ** 2, job.cells * job.cell**2, pieces(target.channels, PANEL)
    if tiles > target.channels and products * source.channels * target.channels <= MOST_SHARED_WEIGHTS:
        block = max(FEWEST_BLOCK_TILES, BLOCK_FLOATS // (products * max(DEPTH, source.channels)) // ROWS * ROWS)
        blocks = min(job.cells, pieces(tiles, block * program.threads) * program.threads)
        job = job._replace(blocks=blocks, shared_weights=program.shared(panels * winograd.panel_size(job)))
        program.add(winograd.share_weights, job, panels)
        program.add(winograd.convolve, job, blocks, winograd.scratch_size(job))
        return
    passes = pieces(tiles, MOST_SHARED_TILES)
    for index in range(passes):
        first, cells = share(job.cells, passes, index)
        blocks, shared = min(cells, pieces(program.threads, panels)), program.shared(winograd.inputs_size(job, cells))
        part = job._replace(cells=cells, first_cell=first, blocks=blocks, bands=panels, shared_inputs=shared)
        program.add(winograd.share_inputs, part, cells)
        program.add(winograd.convolve, part, blocks * panels, winograd.scratch_size(part))


def _cost(job: Winograd) -> int:
    """Multiply-adds for one image."""
    inputs, outputs, tiles = job.source.channels, job.target.channels, job.cells_across * job.cells_down * job.cell**2
    per_product = inputs * outputs * (tiles + WEIGHT_TRANSFORM_COST) + (inputs + outputs) * tiles * MAP_TRANSFORM_COST
    return (job.tile + job.kernel - 1) ** 2 * per_product


def add_sparse(program: Program, conv: Conv, weights: int, source: Map, target: Map, finish: Finish) -> None:
    positions, panels = target.images * target.height * target.width, pieces(conv.channels, WIDE_PANEL)
    blocks = min(positions, max(pieces(positions * WIDE_PANEL, MOST_SPARSE_SUMS), pieces(program.threads, panels)))
    lists = program.shared(sparse.lists_size(source))
    job = Sparse(source, target, finish, weights, conv.kernel, conv.stride, conv.padding, blocks, lists)
    program.add(sparse.list_nonzeros, job, source.images * source.height)
    program.add(sparse.convolve_sparse, job, blocks * panels, sparse.scratch_size(job))
