"""What all programs are built from: steps for copies, pools and hashes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from vggnet.architecture import GlobalMaxPool, GlobalPool, L2Pool, MaxPool, Pool, Shape
from vggnet.architecture.geometry import WindowStep
from vggnet.engine.cpu.kernels import jobs, pointwise, pooling, ties
from vggnet.engine.cpu.kernels.jobs import Address, Epilogue, Map
from vggnet.engine.cpu.plan.tape import Saved
from vggnet.engine.cpu.runtime.program import Program
from vggnet.engine.cpu.runtime.target import WIDE_PANEL, round_up
from vggnet.weights import Floats


def channel_table(channels: int, *rows: ArrayLike, multiple: int = WIDE_PANEL) -> Floats:
    """Return a table with a value for each channel in each row, padded with zeros to a multiple.

    >>> channel_table(3, 1, [4, 5, 6], multiple=4).tolist()
    [[1.0, 1.0, 1.0, 0.0], [4.0, 5.0, 6.0, 0.0]]
    """
    table = np.zeros((len(rows), round_up(channels, multiple)), np.float32)
    for row, values in zip(table, rows, strict=True):
        row[:channels] = values
    return table


def table_epilogue(table: Address, channels: int, relu: bool) -> Epilogue:
    """Return the epilogue whose scale and shift are the two rows of a `channel_table`."""
    return Epilogue(table, table + round_up(channels, WIDE_PANEL), relu)


def constant_epilogue(
    program: Program, channels: int, scale: ArrayLike = 1, shift: ArrayLike = 0, *, relu: bool = False
) -> Epilogue:
    """Return an epilogue whose scale and shift the program holds. By default it changes nothing."""
    return table_epilogue(program.constant(channel_table(channels, scale, shift)), channels, relu)


def add_copy(
    program: Program, input: Map, output: Map, epilogue: Epilogue | None = None, *, accumulate: bool = False
) -> Map:
    """Add a step that copies or adds the input to the output, through an epilogue if there is one. Return `output`."""
    job = jobs.AffineJob(input, output, epilogue or constant_epilogue(program, output.channels), accumulate)
    program.add(pointwise.affine, job, output.rows)
    return output


def add_clearing(program: Program, maps: Map) -> None:
    """Add a step that fills maps with zeros."""
    zeros = program.constant(np.zeros(maps.channels, np.float32))
    add_copy(program, maps._replace(address=zeros, image_stride=0, row_stride=0, pixel_stride=0), maps)


def with_whole_vectors(program: Program, maps: Map, buffer: str | None = None) -> Map:
    """Return a caller's maps if kernels can read them in place, and otherwise a copy in the buffer of this name."""
    if maps.has_whole_vectors:
        return maps
    return add_copy(program, maps, program.new_map(buffer, maps.images, maps.shape, multiple=1))


def add_pool(program: Program, pool: Pool | GlobalPool, input: Map, output: Map, saved: Saved) -> None:
    """Add a pool. A max-pool writes its winners to `saved.output`, if there is one."""
    job = jobs.PoolJob(input, output, _pool_window(program, pool, input), saved.hashes, saved.output)
    kernel = pooling.max_pool if isinstance(pool, MaxPool | GlobalMaxPool) else pooling.average_pool
    program.add(kernel, job, output.rows, pooling.scratch_size(job))


def add_pool_gradient(
    program: Program, pool: Pool | GlobalPool, grad_output: Map, grad_input: Map, saved: Saved, *, accumulate: bool
) -> None:
    """Add a pool's backward pass, which overwrites `grad_input` or adds to it."""
    window = _pool_window(program, pool, grad_input)
    job = jobs.PoolGradientJob(grad_output, grad_input, window, saved.input, saved.output, accumulate)
    program.add(pooling.pool_backward, job, grad_input.rows)


def _pool_window(program: Program, pool: Pool | GlobalPool, input: Map) -> jobs.PoolWindow:
    kernel, stride, padding = pool.window_on(input.shape)
    if isinstance(pool, MaxPool | GlobalMaxPool):
        return jobs.PoolWindow(kernel, stride, padding)
    if isinstance(pool, GlobalPool):  # a square window, which the map's shorter side cuts off
        weights = np.full((input.height, kernel), 1 / (input.height * input.width), np.float32)
    else:
        weights = np.full((kernel, kernel), pool.window if isinstance(pool, L2Pool) else kernel**-2, np.float32)
    return jobs.PoolWindow(kernel, stride, padding, program.constant(weights), is_l2=isinstance(pool, L2Pool))


def add_hashing(program: Program, input: Map, steps: Sequence[WindowStep], output: Map | None = None) -> Map:
    """Add steps that hash one window after another, and return the last hashes. Those go to `output`, if given."""
    for count, step in enumerate(steps, 1):
        shape = Shape(1, step.height, step.width)
        hashes = output if output and count == len(steps) else program.new_map(None, input.images, shape, multiple=1)
        job = jobs.HashJob(input, hashes, step.kernel, step.stride, step.padding)
        program.add(ties.hash_windows, job, hashes.rows, ties.scratch_size(job))
        input = hashes
    return input
