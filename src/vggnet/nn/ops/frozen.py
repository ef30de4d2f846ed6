"""A frozen network's forward and backward passes, as PyTorch operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vggnet.architecture import MaxPool
from vggnet.engine.backend import Backend, BackendCache
from vggnet.engine.plan import Plan
from vggnet.nn import compat
from vggnet.nn.ops import ties
from vggnet.nn.ops.backends import backend_for, breaks_ties, compute_dtype
from vggnet.nn.ops.register import HANDLES, Handle, define, wants_grad


def activations(cache: Handle[BackendCache], x: Tensor, names: Sequence[str], after: str | None) -> dict[str, Tensor]:
    """Return the named layers' (N, C, H, W) outputs, from images or from the output of the layer `after`."""
    architecture = cache.value.model.architecture
    in_order = sorted(set(names), key=architecture.index)
    arguments = cache.key, compute_dtype(x), " ".join(in_order), after, wants_grad(x)
    if not wants_grad(x) and compat.is_plain_call(x):
        maps = _forward(x.detach(), None, *arguments)
    elif not wants_grad(x) or not breaks_ties(x.device):
        maps = _forward_op(x, None, *arguments)
    else:
        layers, fields = architecture.layers_between(x.shape, names, after), ties.hashes_of(x)
        has_pool = any(isinstance(layer, MaxPool) for layer in layers)
        maps = _forward_op(x, fields.hashes() if has_pool else None, *arguments)
        for depth, layer in enumerate(layers, 1):
            if layer.name in in_order:
                ties.attach(maps[in_order.index(layer.name)], fields.through(layers[:depth]))
    return {name: maps[in_order.index(name)] for name in names}


def _backend_and_plan(
    x: Tensor,
    shape: Sequence[int],
    key: str,
    dtype: torch.dtype,
    names: str,
    after: str | None,
    needs_grad: bool = True,
) -> tuple[Backend, Plan]:
    backend = backend_for(HANDLES[key].value, x.device, dtype)
    return backend, backend.plan(tuple(shape), tuple(names.split()), after, needs_grad)


def _forward(
    x: Tensor, hashes: Tensor | None, key: str, dtype: torch.dtype, names: str, after: str | None, needs_grad: bool
) -> list[Tensor]:
    """Return the named maps, and then the tape."""
    backend, plan = _backend_and_plan(x, x.shape, key, dtype, names, after, needs_grad)
    return backend.run(plan, x, hashes)


def _fake_forward(x: Tensor, hashes: Tensor | None, *call: Any) -> list[Tensor]:
    backend, plan = _backend_and_plan(x, x.shape, *call)
    return backend.empty_outputs(plan, x)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, key, dtype, names, after, _ = inputs
    ctx.backward_arguments = x.shape, key, dtype, names, after
    ctx.cache = HANDLES[key]  # the module may be gone before the backward pass
    ctx.save_for_backward(output[-1])


def _autograd(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return (
        _backward_op(grad_outputs[:-1], *ctx.saved_tensors, *ctx.backward_arguments),
        None,
        None,
        None,
        None,
        None,
        None,
    )


def _backward(
    grad_outputs: list[Tensor],
    tape: Tensor,
    shape: Sequence[int],
    key: str,
    dtype: torch.dtype,
    names: str,
    after: str | None,
) -> Tensor:
    backend, plan = _backend_and_plan(tape, shape, key, dtype, names, after)
    return backend.backward(plan, tape, dict(zip(plan.outputs, grad_outputs, strict=True)), None, in_place=False)


def _fake_backward(grad_outputs: list[Tensor], tape: Tensor, *call: Any) -> Tensor:
    backend, plan = _backend_and_plan(tape, *call)
    return backend.empty_gradient(plan, tape)


_forward_op = define(_forward, _fake_forward, _autograd, _setup_context)
_backward_op = define(_backward, _fake_backward)
