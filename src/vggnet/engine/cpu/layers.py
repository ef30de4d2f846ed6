"""Single operations outside a frozen network: layers whose weights change between calls, distances, and hashes.

Maps are (N, C, H, W) float32 with any strides, and those that are returned are stored channels last. A public
function allocates its results, and runs the small program that a `cached_program` function writes.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vggnet.architecture import Conv, MaxPool, Shape
from vggnet.architecture.geometry import WindowStep
from vggnet.engine.cpu.kernels import distance, jobs, layout, pointwise, similarity, stem
from vggnet.engine.cpu.kernels.jobs import NO_MAP, Address, Map
from vggnet.engine.cpu.kernels.memory import ceil_div
from vggnet.engine.cpu.plan import builder, conv
from vggnet.engine.cpu.plan.builder import channel_table, table_epilogue, with_whole_vectors
from vggnet.engine.cpu.plan.packing import add_packing, without_gaps
from vggnet.engine.cpu.plan.tape import Saved, winners_shape
from vggnet.engine.cpu.runtime.arrays import new_array, new_maps, recycled_maps
from vggnet.engine.cpu.runtime.compiler import Kernel
from vggnet.engine.cpu.runtime.program import Program, cached_program
from vggnet.engine.cpu.runtime.target import LANES, PANEL, round_up
from vggnet.weights import Floats

type ChannelSums = NDArray[np.float64]

SUMMED_PIXELS = 1024
"""Pixels that one float32 sum takes, before the sums are added in float64."""


def _maps_like(x: Floats, *, wanted: bool = True) -> Floats:
    """Return uninitialised maps of the shape of `x`, or an empty batch if they are not wanted."""
    return recycled_maps(len(x) if wanted else 0, Shape(*x.shape[1:]))


def convolve(x: Floats, weight: Floats, bias: ArrayLike, padding: int, *, relu: bool, threads: int) -> Floats:
    """Return the convolution with (O, C, 3, 3) weights."""
    y = recycled_maps(len(x), Shape(len(weight), *(side + 2 * padding - 2 for side in x.shape[2:])))
    _convolve(threads, x, without_gaps(weight), y, channel_table(len(weight), 1, bias), relu)
    return y


@cached_program
def _convolve(program: Program, x: Map, weight: Map, y: Map, table: Address, relu: bool) -> None:
    x, epilogue = with_whole_vectors(program, x), table_epilogue(table, y.channels, relu)
    job = jobs.ConvJob(x, y, epilogue, _packed(program, weight), kernel=3, stride=1, padding=_padding(x, y))
    (conv.STEM if x.channels <= stem.MAX_CHANNELS else conv.WINOGRAD).add_forward(program, job)


def convolve_backward(
    grad_output: Floats, x: Floats, weight: Floats, *, for_input: bool, for_weight: bool, threads: int
) -> tuple[Floats, Floats]:
    """Return the gradients of `x` and of `weight`, the latter in the weight's layout. One not asked for is empty."""
    weight = without_gaps(weight)
    grad_input = _maps_like(x, wanted=for_input)
    outputs, shape = len(weight) if for_weight else 0, Shape(*weight.shape[1:])
    grad_weight = new_array(outputs, *shape) if weight.flags.c_contiguous else new_maps(outputs, shape, panel_width=1)
    _convolve_backward(threads, grad_output, x, weight, grad_input, grad_weight)
    return grad_input, grad_weight


@cached_program
def _convolve_backward(program: Program, grad: Map, x: Map, weight: Map, grad_input: Map, grad_weight: Map) -> None:
    grad = with_whole_vectors(program, grad)
    if grad_input.images:
        layer = Conv("conv", channels=grad.channels, padding=_padding(x, grad))
        conv.add_input_gradient(program, layer, grad, grad_input, _packed(program, weight))
    if grad_weight.images:
        packed = conv.add_weight_gradient(program, with_whole_vectors(program, x), grad, _padding(x, grad))
        add_packing(program, grad_weight, packed, unpack=True)


def _padding(input: Map, output: Map) -> int:
    return (output.height - input.height) // 2 + 1


def _packed(program: Program, weight: Map) -> Address:
    packed = program.buffer("weights", round_up(weight.images, PANEL) * weight.channels * weight.height * weight.width)
    add_packing(program, weight, packed)
    return packed


def channel_sums(x: Floats, centre: ArrayLike = 0, *, threads: int) -> ChannelSums:
    """Return (2, C): each channel's sum of `x - centre`, and of its square.

    >>> channel_sums(np.float32([[[[1, 2, 3]]]]), threads=1).tolist()
    [[6.0], [14.0]]
    """
    return batch_norm_reduce(x, x, relu=False, for_input=False, threads=threads, centre=centre, mean=centre)[1]


def relu_backward(grad_output: Floats, y: Floats, *, threads: int) -> tuple[Floats, ChannelSums]:
    """Return the gradient of a ReLU's input, given its output, and that gradient's (C,) sum in each channel."""
    grad_input, sums = batch_norm_reduce(grad_output, y, relu=True, for_input=True, threads=threads)
    return grad_input, sums[0]


def batch_norm_reduce(
    grad_output: Floats, x: Floats, *, relu: bool, for_input: bool, threads: int, **factors: ArrayLike
) -> tuple[Floats, ChannelSums]:
    """Return the input's gradient, if asked, and the (2, C) sums that `BatchNormJob` defines by these factors.

    `scale` and `grad_scale` default to 1, and the rest to 0.
    """
    images, channels, height, width = x.shape
    factors = {"scale": 1, "grad_scale": 1} | factors
    table = channel_table(channels, *(factors.get(name, 0) for name in pointwise.FACTORS), multiple=LANES)
    tasks = min(images * height, max(16, ceil_div(images * height * width, SUMMED_PIXELS)))
    grad_input, sums = _maps_like(x, wanted=for_input), new_array(tasks, 2, table.shape[1])
    _batch_norm_reduce(threads, grad_output, x, grad_input if for_input else NO_MAP, table, relu, sums, tasks)
    return grad_input, sums[..., :channels].sum(axis=0, dtype=np.float64)


@cached_program
def _batch_norm_reduce(
    program: Program, grad: Map, x: Map, grad_input: Map, table: Address, relu: bool, sums: Address, tasks: int
) -> None:
    grad, x = with_whole_vectors(program, grad), with_whole_vectors(program, x)
    program.add(pointwise.batch_norm_reduce, jobs.BatchNormJob(grad, x, grad_input, table, relu, sums, tasks), tasks)


def max_pool(x: Floats, pool: MaxPool, hashes: Floats | None, *, threads: int) -> tuple[Floats, NDArray[np.int32]]:
    """Return the pooled maps, and their winners as a contiguous (N, h, w, packed bytes) array.

    Of pixels that are tied by their `hashes`, the first wins.
    """
    shape = pool.output(Shape(*x.shape[1:]))
    y, winners = recycled_maps(len(x), shape), new_maps(len(x), winners_shape(shape), panel_width=1)
    _max_pool(threads, x, y, winners, NO_MAP if hashes is None else hashes.view(np.float32), pool)
    return y, winners.transpose(0, 2, 3, 1).view(np.int32)


@cached_program
def _max_pool(program: Program, x: Map, y: Map, winners: Map, hashes: Map, pool: MaxPool) -> None:
    builder.add_pool(program, pool, with_whole_vectors(program, x), y, Saved(output=winners, hashes=hashes))


def max_pool_backward(grad: Floats, winners: NDArray[np.int32], pool: MaxPool, shape: Shape, *, threads: int) -> Floats:
    """Return the gradient of a max-pool's input, which has this shape."""
    grad_input = recycled_maps(len(grad), shape)
    _max_pool_backward(threads, grad, grad_input, winners.view(np.float32).transpose(0, 3, 1, 2), pool)
    return grad_input


@cached_program
def _max_pool_backward(program: Program, grad: Map, grad_input: Map, winners: Map, pool: MaxPool) -> None:
    grad = with_whole_vectors(program, grad)
    builder.add_pool_gradient(program, pool, grad, grad_input, Saved(output=winners), accumulate=False)


@cached_program
def swap_layout(program: Program, input: Map, output: Map) -> None:
    """Copy channels-last maps to planes, or back. Call it as `swap_layout(threads, input, output)`."""
    parts = ceil_div(input.height * input.width, layout.TASK_PIXELS)
    program.add(layout.swap_layout, jobs.SwapLayoutJob(input, output), input.images * parts)


def compare(
    kind: int,
    x: Floats,
    y: Floats,
    weights: ArrayLike,
    *,
    needs_grad: bool,
    tied: ArrayLike,
    mask: ArrayLike = 1,
    epsilon: float = 0,
    threads: int,
) -> ChannelSums:
    """Return each image's sum of `mask * weights[channel] * distance`. With `needs_grad`, overwrite `x` with its
    gradient.

    The maps must be stored channels last. Where they are `tied`, L1 and Charbonnier's distance have no gradient. That
    and the mask are (N, 1, H, W), or broadcast to it.
    """
    images, channels, height, _ = x.shape
    y = np.broadcast_to(y, x.shape)
    assert x.dtype == y.dtype == np.float32
    assert channels == 1 or x.strides[1] == y.strides[1] == 4
    table = np.append(np.full(channels, weights, np.float32), np.float32(epsilon**2))
    totals = new_array(images, 2 * height).view(np.float64)
    _compare(threads, x, y, kind, table, totals, needs_grad, _by_pixel(tied, x), _by_pixel(mask, x))
    sums: ChannelSums = totals.sum(axis=1)
    return sums


@cached_program
def _compare(
    program: Program, x: Map, y: Map, kind: int, table: Address, totals: Address, needs_grad: bool, tied: Map, mask: Map
) -> None:
    job = jobs.CompareJob(x, y, kind, table, totals, needs_grad, tied, mask)
    program.add(distance.compare, job, x.rows, x.channels)


def moments(x: Floats, y: Floats, *, mask: ArrayLike = 1, threads: int) -> ChannelSums:
    """Return (N, 3, 2, C): for `x`, `y` and their difference, each channel's weighted sum of values and of squares."""
    images, channels, height, _ = x.shape
    rows = new_array(images, height, 2 * similarity.SUMS * channels).view(np.float64)
    _similarity(threads, similarity.add_moments, x, np.broadcast_to(y, x.shape), _by_pixel(mask, x), rows)
    sums: ChannelSums = rows.sum(axis=1).reshape(images, 3, 2, channels)
    return sums


def similarity_gradient(x: Floats, y: Floats, factors: Floats, *, mask: ArrayLike = 1, threads: int) -> None:
    """Overwrite `x` as the kernel of this name does. `factors` is (N, 4, C)."""
    y, factors = np.broadcast_to(y, x.shape), np.ascontiguousarray(factors)
    _similarity(threads, similarity.similarity_gradient, x, y, _by_pixel(mask, x), factors)


@cached_program
def _similarity(program: Program, kernel: Kernel, x: Map, y: Map, mask: Map, table: Address) -> None:
    assert x.has_whole_vectors and y.has_whole_vectors
    program.add(kernel, jobs.SimilarityJob(x, y, mask, table), x.rows, similarity.SUMS * x.channels)


def _by_pixel(values: ArrayLike, x: Floats) -> Floats:
    """Return a float for each of these maps' pixels, as (N, 1, H, W)."""
    return np.broadcast_to(np.asarray(values, np.float32), (len(x), 1, *x.shape[2:]))


def field_hashes(x: Floats, steps: tuple[WindowStep, ...], threads: int) -> Floats:
    """Return the hashes of the receptive fields after one or more windows, from an input or from earlier hashes.

    They are (N, 1, H, W), with 32 bits in the place of each float. `kernels/ties.py` says what they are for.
    """
    hashes = new_array(len(x), 1, steps[-1].height, steps[-1].width)
    _field_hashes(threads, x, steps, hashes)
    return hashes


_field_hashes = cached_program(builder.add_hashing)
