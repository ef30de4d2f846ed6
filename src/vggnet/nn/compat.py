"""Every use of PyTorch's private names, so that a new release can break only this file. Each has a test."""

import copy
import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.utils import _pytree


def in_functorch_transform() -> bool:
    """Return whether `torch.func` is transforming the function that is running, as `vmap` and `grad` do."""
    return torch._C._are_functorch_transforms_active()


def is_plain_call(x: Tensor) -> bool:
    """Return whether nothing watches the operators on `x`, so that the dispatcher would only add time."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._autograd._profiler_enabled())


def without_function_modes() -> AbstractContextManager[object]:
    """Return a context in which no `TorchFunctionMode` sees PyTorch's calls."""
    manager: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return manager


def is_innermost(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Return whether this is the function mode that leaving one would end."""
    return torch.overrides._get_current_function_mode() is mode  # type: ignore[no-untyped-call]


def has_own_hooks(module: nn.Module) -> bool:
    """Return whether a module has hooks, other than those that vggnet has added."""
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(getattr(hook, "__module__", "") != "vggnet.nn.foreign" for table in tables for hook in table.values())


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the children by name. Unlike `named_children`, it lists a child that is used twice both times."""
    return dict(module._modules)


def keep_layer_name(output: Tensor | Proxy) -> None:
    """Have torchvision's `create_feature_extractor` know the module that gave this output by the module's own name.

    It takes a last `_2` for a count of calls and renumbers it, so asking for relu3_2 would give relu3_3.
    """
    if isinstance(output, Proxy) and (names := getattr(output.tracer, "node_to_qualname", None)):
        node = output.node
        if node.op != "call_module":  # it was traced through, and the names within it are not harmed
            return
        repeats = sum(other.op == node.op and other.target == node.target for other in names) - 1
        names[node] = f"{node.target}_{repeats}" if repeats else node.target


def openmp_parallel() -> Any | None:
    """Return `GOMP_parallel` of the OpenMP library that PyTorch has loaded, or None if that is not GNU's."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


class FollowsMoves(nn.Module):
    """A module without parameters that learns of `to`, `cuda`, `cpu` and `double`, also when its parent gets them."""

    def __init__(self) -> None:
        super().__init__()
        self.placement = torch.empty(0, dtype=torch.float32, device="cpu")
        """An empty tensor with the device and type that the module has been moved to."""

    def moved(self) -> None:
        """React to a new `placement`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.placement = fn(self.placement)
        self.moved()
        return self


# The functions below give modules another `forward` while they stay instances of their own classes.


def set_class(module: nn.Module, subclass: type[nn.Module]) -> None:
    """Turn a module into an instance of a subclass that adds no state."""
    module.__class__ = subclass


def sharing_state[M: nn.Module](subclass: type[M], module: nn.Module) -> M:
    """Return an instance of `subclass` with the very same state, so that a later change to either reaches both."""
    twin = object.__new__(subclass)
    twin.__dict__ = module.__dict__
    return twin


def with_children[M: nn.Module](module: M, children: dict[str, nn.Module | None]) -> M:
    """Return a shallow copy of a module that has other children."""
    twin = object.__new__(type(module))  # `copy` would refuse a module with parametrizations
    vars(twin).update(vars(module))
    twin._modules = children
    return twin


def without_tensors[M: nn.Module](subclass: type[M], module: nn.Module) -> M:
    """Return an instance of `subclass` with the module's settings, but none of its parameters, buffers or hooks."""
    layer = object.__new__(subclass)
    vars(layer).update(vars(module))
    nn.Module.__init__(layer)
    return layer


def unshare_hooks(module: nn.Module) -> None:
    """Give a shallow copy its own tables of hooks, so that a new hook does not reach the original."""
    vars(module).update({name: copy.copy(table) for name, table in vars(module).items() if "_hooks" in name})


def made_contiguous(x: Tensor) -> Tensor:
    """Return `x` itself, moved to contiguous memory, so that a view still writes to it. A view can only be copied."""
    if x._is_view():
        return x.contiguous()
    x.data = x.data.contiguous()
    return x


def tensors_in(structure: object) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(structure) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Return nested tuples, lists and dicts with a function applied to each tensor in them."""
    return _pytree.tree_map_only(Tensor, function, structure)


def copy_replacing[M: nn.Module](module: M, replacements: dict[nn.Module, nn.Module]) -> M:
    """Return a deep copy in which some submodules are replaced, wherever anything refers to them."""
    return copy.deepcopy(module, {id(old): new for old, new in replacements.items()})
