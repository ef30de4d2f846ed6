"""Convolution, batch norm and max-pool as PyTorch operators on the engine. The first two can take a ReLU with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads

from vggnet.architecture import MaxPool, Shape
from vggnet.engine.cpu import live
from vggnet.engine.cpu.packing import new_maps
from vggnet.frozen.operators import define, fake_maps
from vggnet.weights import Floats


def _arrays(*tensors: Tensor) -> list[Floats]:
    return [tensor.numpy(force=True) for tensor in tensors]


def _like(maps: Tensor, *ignored: object) -> Tensor:
    return fake_maps(maps, Shape(*maps.shape[1:]))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """3x3, with a padding of 1."""
    shift = 0 if bias is None else bias.numpy(force=True)
    return torch.from_numpy(live.convolve(*_arrays(x, weight), shift, relu, get_num_threads()))


def _keep_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, relu = inputs
    ctx.save_for_backward(x, weight, output if relu else None)


def _convolution_backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, y), (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
    of_bias = None
    if y is not None:
        given, of_bias = relu_backward(given, y)
    elif for_bias:
        of_bias = channel_sums(given)
    of_x = input_gradient(given, weight) if for_x else None
    return of_x, weight_gradient(given, x, weight) if for_weight else None, of_bias if for_bias else None, None


def _input_gradient(given: Tensor, weight: Tensor) -> Tensor:
    return torch.from_numpy(live.input_gradient(*_arrays(given, weight), get_num_threads()))


def _weight_gradient(given: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.from_numpy(live.weight_gradient(*_arrays(given, x, weight), get_num_threads()))


def _relu_backward(given: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient, and its sum in each channel."""
    gradient = new_maps(len(y), Shape(*y.shape[1:]))
    sums, _ = live.blend(*_arrays(given, y), gradient, True, get_num_threads())
    return torch.from_numpy(gradient), torch.from_numpy(sums).float()


def _channel_sums(maps: Tensor) -> Tensor:
    return torch.from_numpy(live.blend(*_arrays(maps, maps), None, False, get_num_threads())[0]).float()


def _moments(x: Tensor) -> Tensor:
    """(2, C): means and variances."""
    (values,) = _arrays(x)
    typical = values[0, :, x.shape[2] // 2, x.shape[3] // 2]  # sums about it keep a small variance beside a large mean
    sums = live.blend(values, values, None, False, get_num_threads(), offset=typical, mean=typical)
    apart, squares = sums * (x.shape[1] / x.numel())
    return torch.from_numpy(np.array([typical + apart, np.maximum(squares - apart**2, 0)], np.float32))


def _normalise(
    x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, sharpness: Tensor, relu: bool, of_batch: bool
) -> Tensor:
    """`(x - mean) * sharpness * gain + bias`. If the statistics are `of_batch`, the gradient goes through them too."""
    scale = gain * sharpness
    return torch.from_numpy(live.rescale(*_arrays(x, scale, bias - mean * scale), relu, get_num_threads()))


def _keep_normalisation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _normalise_backward(
    given: Tensor, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, sharpness: Tensor, relu: bool, of_batch: bool
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, scale = new_maps(len(x), Shape(*x.shape[1:])), gain * sharpness
    factors = dict(
        zip(("scale", "shift", "mean", "gain"), _arrays(scale, bias - mean * scale, mean, scale), strict=True)
    )
    of_bias, along = live.blend(*_arrays(given, x), None if of_batch else gradient, relu, get_num_threads(), **factors)
    if of_batch:
        share = -factors["gain"] * (x.shape[1] / x.numel())
        factors |= {"level": share * of_bias, "slope": share * along * sharpness.numpy(force=True) ** 2}
        live.blend(*_arrays(given, x), gradient, relu, get_num_threads(), **factors)
    return torch.from_numpy(gradient), torch.from_numpy(along).float() * sharpness, torch.from_numpy(of_bias).float()


def _max_pool(x: Tensor, kernel: int, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    """The result, and its winners."""
    pool = MaxPool("pool", kernel=kernel, stride=stride, padding=padding)
    y, winners = live.max_pool(x.numpy(force=True), pool, get_num_threads())
    return torch.from_numpy(y), torch.from_numpy(winners.view(np.int32))


def _fake_max_pool(x: Tensor, kernel: int, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    shape = MaxPool("pool", kernel=kernel, stride=stride, padding=padding).output(Shape(*x.shape[1:]))
    return fake_maps(x, shape), x.new_empty(live.winners_shape(x.shape[0], shape), dtype=torch.int32)


def _keep_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])
    ctx.options = inputs[0].shape, *inputs[1:]


def _max_pool_backward(
    given: Tensor, winners: Tensor, shape: Sequence[int], kernel: int, stride: int, padding: int
) -> Tensor:
    pool = MaxPool("pool", kernel=kernel, stride=stride, padding=padding)
    return torch.from_numpy(live.max_pool_gradient(*_arrays(given, winners), tuple(shape), pool, get_num_threads()))


convolve = define(
    _convolve,
    lambda x, weight, *_: fake_maps(x, Shape(weight.shape[0], *x.shape[2:])),
    _convolution_backward,
    _keep_convolution,
)
input_gradient = define(
    _input_gradient, lambda given, weight: fake_maps(given, Shape(weight.shape[1], *given.shape[2:]))
)
weight_gradient = define(_weight_gradient, lambda given, x, weight: torch.empty_like(weight))
relu_backward = define(_relu_backward, lambda given, y: (_like(y), y.new_empty(y.shape[1])))
channel_sums = define(_channel_sums, lambda maps: maps.new_empty(maps.shape[1]))
moments = define(_moments, lambda x: x.new_empty(2, x.shape[1]))
normalise = define(
    _normalise,
    _like,
    lambda ctx, given: (*normalise_backward(given, *ctx.saved_tensors, *ctx.options), None, None, None, None),
    _keep_normalisation,
)
normalise_backward = define(_normalise_backward, lambda given, x, gain, *_: (_like(x), gain.clone(), gain.clone()))
max_pool = define(
    _max_pool,
    _fake_max_pool,
    lambda ctx, given, _: (max_pool_backward(given, *ctx.saved_tensors, *ctx.options), None, None, None),
    _keep_pool,
)
max_pool_backward = define(_max_pool_backward, lambda given, _, shape, *window: fake_maps(given, Shape(*shape[1:])))
