"""Convolution, batch norm and max-pool as PyTorch operators on the CPU engine, for networks that train.

Maps are (N, C, H, W) float32. Each operator has its function, a fake that gives `torch.compile` the strides of its
results, and autograd's two hooks.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from vggnet.architecture import MaxPool, Shape
from vggnet.nn.ops.layout import fake_maps
from vggnet.nn.ops.openmp import torch_threads
from vggnet.nn.ops.register import define

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


def _run(function: str, *arguments: object, module: str = "layers", **options: object) -> Any:
    """Call a function in a module of `engine/cpu`. Tensors go in as arrays, and come out as tensors."""
    call = getattr(import_module(f"vggnet.engine.cpu.{module}"), function)  # only now: other devices never load it
    options = {name: _as_array(value) for name, value in options.items()}
    with torch_threads() as threads:
        result = call(*map(_as_array, arguments), threads=threads, **options)
    return tuple(map(torch.from_numpy, result)) if isinstance(result, tuple) else torch.from_numpy(result)


def _as_array(value: object) -> object:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


# Convolution


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, relu: bool, followed_by_batch_norm: bool
) -> Tensor:
    """Return a 3x3 convolution. A batch norm that follows makes the bias's gradient zero."""
    return cast(Tensor, _run("convolve", x, weight, 0 if bias is None else bias, padding, relu=relu))


def _convolve_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, _, relu, ctx.followed_by_batch_norm = inputs
    ctx.save_for_backward(x, weight, output if relu else None)


def _convolve_autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, relu_output = ctx.saved_tensors
    for_input, for_weight, for_bias, *_ = ctx.needs_input_grad
    if relu_output is not None:
        grad_output, grad_bias = relu_backward(grad_output, relu_output)
    elif for_bias and not ctx.followed_by_batch_norm:
        grad_bias = channel_sums(grad_output)
    else:
        grad_bias = weight.new_zeros(weight.shape[0])
    grads = *convolve_backward(grad_output, x, weight, for_input, for_weight), grad_bias, None, None, None
    return tuple(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True))


def _relu_backward(grad_output: Tensor, y: Tensor) -> Pair:
    """Return the gradient of a ReLU's input, and its sum in each channel."""
    grad_input, sums = _run("relu_backward", grad_output, y)
    return grad_input, sums.float()


def _channel_sums(x: Tensor) -> Tensor:
    return cast(Tensor, _run("channel_sums", x)[0].float())


def _convolve_backward(grad_output: Tensor, x: Tensor, weight: Tensor, for_input: bool, for_weight: bool) -> Pair:
    return cast(Pair, _run("convolve_backward", grad_output, x, weight, for_input=for_input, for_weight=for_weight))


def _fake_convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, *options: object) -> Tensor:
    return fake_maps(x, Shape(weight.shape[0], *(side + 2 * padding - 2 for side in x.shape[2:])))


def _fake_convolve_backward(grad_output: Tensor, x: Tensor, weight: Tensor, for_input: bool, for_weight: bool) -> Pair:
    weight = weight if weight.is_contiguous(memory_format=torch.channels_last) else weight.contiguous()
    return fake_maps(x if for_input else x[:0]), torch.empty_like(weight if for_weight else weight[:0])


relu_backward = define(_relu_backward, lambda grad_output, y: (fake_maps(y), y.new_empty(y.shape[1])))
channel_sums = define(_channel_sums, lambda x: x.new_empty(x.shape[1]))
convolve_backward = define(_convolve_backward, _fake_convolve_backward)
convolve = define(_convolve, _fake_convolve, _convolve_autograd, _convolve_setup_context)


# Batch norm


def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: Tensor | None,
    hashes: Tensor | None,
    epsilon: float,
    relu: bool,
    pool: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `batch_norm.forward` does. Without `running`, the gradient goes through the statistics too."""
    run = partial(_run, "forward", module="batch_norm", epsilon=epsilon, relu=relu, pool=pool)
    y, statistics, pooled, winners = run(x, weight, bias, running, hashes)
    return y, statistics, pooled, winners


def _batch_norm_setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, running, _, epsilon, relu, _ = inputs
    _, statistics, pooled, winners = output
    ctx.settings = epsilon, relu, running is None
    ctx.mark_non_differentiable(statistics, pooled)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, pooled, winners, torch.stack([weight, bias, *statistics]))


def _batch_norm_autograd(ctx: Any, grad_output: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 8
    return *batch_norm_backward(grad_output, *ctx.saved_tensors, *ctx.settings), *[None] * 5


def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    pooled: Tensor,
    winners: Tensor,
    factors: Tensor,
    epsilon: float,
    relu: bool,
    training: bool,
) -> Triple:
    """Return the gradients of `x`, the weight and the bias, from `grad`, that of the output."""
    run = partial(_run, "backward", module="batch_norm", epsilon=epsilon, relu=relu, training=training)
    return cast(Triple, run(grad, x, pooled, winners, factors))


def _fake_batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, pool = arguments
    pooled, winners = _fake_max_pool(x if pool else x[:0], None, 1 + pool, 1 + pool, 0)
    return fake_maps(pooled if pool else x), x.new_empty(2, x.shape[1]), pooled, winners


def _fake_batch_norm_backward(grad_output: Tensor, x: Tensor, *arguments: object) -> Triple:
    return fake_maps(x), x.new_empty(x.shape[1]), x.new_empty(x.shape[1])


batch_norm_backward = define(_batch_norm_backward, _fake_batch_norm_backward)
batch_norm = define(_batch_norm, _fake_batch_norm, _batch_norm_autograd, _batch_norm_setup_context)


# Max-pool


def _max_pool(x: Tensor, hashes: Tensor | None, kernel: int, stride: int, padding: int) -> Pair:
    """Return the pooled maps and their winners. Of pixels that are tied by their `hashes`, the first wins."""
    return cast(Pair, _run("max_pool", x, MaxPool("pool", kernel=kernel, stride=stride, padding=padding), hashes))


def _max_pool_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    x, _, *ctx.window = inputs
    ctx.input_shape = x.shape[1:]
    ctx.save_for_backward(output[1])


def _max_pool_autograd(ctx: Any, grad_output: Tensor, unused: None) -> tuple[Tensor | None, ...]:
    return max_pool_backward(grad_output, *ctx.saved_tensors, ctx.input_shape, *ctx.window), None, None, None, None


def _max_pool_backward(
    grad_output: Tensor, winners: Tensor, shape: Sequence[int], kernel: int, stride: int, padding: int
) -> Tensor:
    pool = MaxPool("pool", kernel=kernel, stride=stride, padding=padding)
    return cast(Tensor, _run("max_pool_backward", grad_output, winners, pool, Shape(*shape)))


def _fake_max_pool(x: Tensor, hashes: Tensor | None, kernel: int, stride: int, padding: int) -> Pair:
    from vggnet.engine.cpu.plan.tape import winners_shape

    shape = MaxPool("pool", kernel=kernel, stride=stride, padding=padding).output(Shape(*x.shape[1:]))
    winners = x.new_empty((x.shape[0], shape.height, shape.width, winners_shape(shape).channels), dtype=torch.int32)
    return fake_maps(x, shape), winners


max_pool_backward = define(_max_pool_backward, lambda grad_output, _, shape, *__: fake_maps(grad_output, Shape(*shape)))
max_pool = define(_max_pool, _fake_max_pool, _max_pool_autograd, _max_pool_setup_context)
