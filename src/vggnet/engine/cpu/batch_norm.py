"""Batch norm in a network that trains, with the ReLU and the 2x2 max-pool that may follow it.

On small images a call costs as much as its kernels. So each direction is two programs, with NumPy between them.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import MaxPool, Shape
from vggnet.engine.cpu.kernels.jobs import NO_MAP, Address, Map
from vggnet.engine.cpu.layers import batch_norm_reduce, channel_sums
from vggnet.engine.cpu.plan import builder
from vggnet.engine.cpu.plan.builder import add_copy, channel_table, table_epilogue, with_whole_vectors
from vggnet.engine.cpu.plan.tape import Saved, winners_shape
from vggnet.engine.cpu.runtime.arrays import new_maps, recycled_maps
from vggnet.engine.cpu.runtime.program import Program, cached_program
from vggnet.weights import Floats

type Winners = NDArray[np.int32]

POOL = MaxPool("pool")


def forward(
    x: Floats,
    weight: Floats,
    bias: Floats,
    running: Floats | None,
    hashes: Floats | None,
    *,
    epsilon: float,
    relu: bool,
    pool: bool,
    threads: int,
) -> tuple[Floats, Floats, Floats, Winners]:
    """Normalise by the (2, C) `running` mean and variance, or else by those of `x`. Return the output and those two.

    A pool runs first, which leaves a quarter of the work. The last two results are the inputs that it chose, and its
    winners.
    """
    statistics = _moments(x, threads) if running is None else running.copy()
    mean, variance = statistics
    scale = weight / np.sqrt(variance + epsilon)
    table = channel_table(len(weight), scale, bias - mean * scale)
    shape = POOL.output(Shape(*x.shape[1:])) if pool else Shape(*x.shape[1:])
    y, pooled = recycled_maps(len(x), shape), recycled_maps(len(x) * pool, shape)
    winners = new_maps(len(pooled), winners_shape(shape), panel_width=1)
    signs = channel_table(len(weight), np.copysign(1, weight), 0) if pool and weight.min() < 0 else 0
    _forward(threads, x, y, pooled, winners, NO_MAP if hashes is None else hashes.view(np.float32), table, signs, relu)
    return y, statistics, pooled, winners.transpose(0, 2, 3, 1).view(np.int32)


def _moments(x: Floats, threads: int) -> Floats:
    centre = x[0, :, x.shape[2] // 2, x.shape[3] // 2]  # sums about a typical value keep a small variance accurate
    offset, mean_square = channel_sums(x, centre, threads=threads) * (x.shape[1] / x.size)
    return np.array([centre + offset, np.maximum(mean_square - offset**2, 0)], np.float32)


@cached_program
def _forward(
    program: Program, x: Map, y: Map, pooled: Map, winners: Map, hashes: Map, table: Address, signs: Address, relu: bool
) -> None:
    if pooled.images:
        flip = table_epilogue(signs, x.channels, relu=False)  # under a negative weight the smallest input wins
        x = add_copy(program, x, program.new_map(None, x.images, x.shape), flip) if signs else x
        builder.add_pool(program, POOL, with_whole_vectors(program, x), pooled, Saved(output=winners, hashes=hashes))
        x = add_copy(program, pooled, pooled, flip) if signs else pooled
    add_copy(program, x, y, table_epilogue(table, x.channels, relu))


def backward(
    grad: Floats,
    x: Floats,
    pooled: Floats,
    winners: Winners,
    factors: Floats,
    *,
    epsilon: float,
    relu: bool,
    training: bool,
    threads: int,
) -> tuple[Floats, Floats, Floats]:
    """Return the gradients of `x`, the weight and the bias. `factors` is the weight, bias, mean and variance."""
    weight, bias, mean, variance = factors
    deviation, pool = np.sqrt(variance + epsilon), len(pooled) > 0
    scale = weight / deviation
    reduce = partial(batch_norm_reduce, grad, relu=relu, threads=threads)
    settings = {"scale": scale, "shift": bias - mean * scale, "mean": mean, "grad_scale": scale}
    sums_first = training and not pool  # so that a second pass can write all of the gradient
    grad_input, sums = reduce(pooled if pool else x, for_input=not sums_first, **settings)
    grad_bias, grad_weight = sums[0].astype(np.float32), (sums[1] / deviation).astype(np.float32)

    # The gradient through the batch's statistics is `(x - mean) * input_scale + offset`.
    factor = scale * (-x.shape[1] / x.size if training else 0.0)
    input_scale, offset = factor * grad_weight / deviation, factor * grad_bias
    if sums_first:
        grad_input, _ = reduce(x, for_input=True, input_scale=input_scale, offset=offset, **settings)
    if pool:
        grad_pooled, grad_input = grad_input, recycled_maps(len(x), Shape(*x.shape[1:]))
        table = channel_table(len(weight), input_scale, offset - input_scale * mean)
        _unpool(threads, grad_pooled, winners.view(np.float32).transpose(0, 3, 1, 2), x, table, grad_input)
    return grad_input, grad_weight, grad_bias


@cached_program
def _unpool(program: Program, grad: Map, winners: Map, x: Map, table: Address, grad_input: Map) -> None:
    add_copy(program, x, grad_input, table_epilogue(table, x.channels, relu=False))
    builder.add_pool_gradient(program, POOL, grad, grad_input, Saved(output=winners), accumulate=True)
