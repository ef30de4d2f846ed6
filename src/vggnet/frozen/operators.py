"""The engine as PyTorch operators, which autograd and `torch.compile` can work around.

They are defined without `torch.library.custom_op`, whose first call imports the compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from vggnet.engine.backend import Backend
from vggnet.engine.route import Route
from vggnet.errors import VGGError
from vggnet.frozen import handles
from vggnet.frozen.backends import Backends, precision

OWN_MEMORY = (torch.Tag.cudagraph_unsafe,)
"""A back end keeps tensors from its first call, which must not lie in the pool of a compiled CUDA graph."""


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def refuse_second_derivative(*arguments: object) -> NoReturn:
    raise VGGError("the engine has no second derivative: pass float64 input, which runs on the PyTorch module")


def define(
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = refuse_second_derivative,
    keep: Callable[..., None] | None = None,
) -> Any:
    """`run` as an operator. `fake` gives outputs of the right shapes, and `keep` saves for `backward`."""
    name = run.__name__.lstrip("_")
    torch.library.define(f"vggnet::{name}", torch.library.infer_schema(run, mutates_args=()), tags=OWN_MEMORY)
    torch.library.impl(f"vggnet::{name}", ("cpu", "cuda"), run)
    torch.library.register_fake(f"vggnet::{name}", fake)
    torch.library.register_autograd(f"vggnet::{name}", backward, setup_context=keep)
    return getattr(torch.ops.vggnet, name).default


def activations(
    backends: handles.Handle[Backends], x: Tensor, names: Sequence[str], after: str | None
) -> dict[str, Tensor]:
    in_order = sorted(set(names), key=backends.owned.engine.architecture.index)
    maps = _forward_operator(x, backends.key, precision(x), " ".join(in_order), after, needs_gradient(x))
    return {name: maps[in_order.index(name)] for name in names}


def _find(
    on: Tensor, shape: Sequence[int], key: str, dtype: torch.dtype, names: str, after: str | None, records: bool = True
) -> tuple[Backend, Route]:
    backend: Backend = handles.find(key).owned.on(on.device, dtype)
    return backend, backend.route(tuple(shape), tuple(names.split()), after, records)


def _forward(x: Tensor, key: str, dtype: torch.dtype, names: str, after: str | None, records: bool) -> list[Tensor]:
    """The named maps, then the tape."""
    backend, route = _find(x, x.shape, key, dtype, names, after, records)
    return backend.run(route, x)


def _fake_forward(x: Tensor, *call: Any) -> list[Tensor]:
    backend, route = _find(x, x.shape, *call)
    return backend.empty_outputs(route, x)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, *ctx.call, _ = inputs
    ctx.backends, ctx.shape = handles.find(ctx.call[0]), x.shape  # the module may be gone before the backward pass
    ctx.save_for_backward(output[-1])


def _pull_back(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    return _backward_operator(gradients[:-1], *ctx.saved_tensors, ctx.shape, *ctx.call), *[None] * 5


def _backward(
    gradients: list[Tensor],
    tape: Tensor,
    shape: Sequence[int],
    key: str,
    dtype: torch.dtype,
    names: str,
    after: str | None,
) -> Tensor:
    backend, route = _find(tape, shape, key, dtype, names, after)
    return backend.backward(route, tape, dict(zip(route.wanted, gradients, strict=True)), None, in_place=False)


def _fake_backward(gradients: list[Tensor], tape: Tensor, *call: Any) -> Tensor:
    backend, route = _find(tape, *call)
    return backend.empty_gradient(route, tape)


_forward_operator = define(_forward, _fake_forward, _pull_back, _keep)
_backward_operator = define(_backward, _fake_backward)
