"""Registers the engine's calls as PyTorch operators, which autograd and `torch.compile` can work around.

They are defined without `torch.library.custom_op`, whose first call imports the compiler.
"""

from collections.abc import Callable
from typing import Any, NoReturn
from uuid import uuid4
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from vggnet.errors import VGGError

TAGS = (torch.Tag.cudagraph_unsafe,)
"""A back end keeps tensors from its first call, which must not lie in the pool of a compiled CUDA graph."""


class Handle[T]:
    """Lets an operator, which takes only tensors, numbers and text, find one of our objects by a key."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.key = uuid4().hex  # not a counter, since compiled graphs are cached across processes
        HANDLES[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.value,)


HANDLES: WeakValueDictionary[str, Handle[Any]] = WeakValueDictionary()


def wants_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def refuse_second_derivative(*arguments: object) -> NoReturn:
    raise VGGError("the engine has no second derivative: set VGGNET_BACKEND=autograd, or pass float64 input")


def define(
    forward: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = refuse_second_derivative,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Register `forward` as an operator of the same name, and return that. `fake` gives outputs of the right shapes."""
    name = forward.__name__.lstrip("_")
    torch.library.define(f"vggnet::{name}", torch.library.infer_schema(forward, mutates_args=()), tags=TAGS)
    torch.library.impl(f"vggnet::{name}", "default", forward)
    torch.library.register_fake(f"vggnet::{name}", fake)
    torch.library.register_autograd(f"vggnet::{name}", backward, setup_context=setup_context)
    return getattr(torch.ops.vggnet, name).default
