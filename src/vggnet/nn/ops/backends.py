"""Chooses what runs a tensor: a back end of the engine, or PyTorch's own layers.

A new back end needs a `BackendKind` here, and a line in `backend_kind`.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vggnet.engine.backend import Backend, BackendCache, chosen_backend
from vggnet.nn import compat
from vggnet.nn.devices import lacks_bfloat16
from vggnet.weights import Model

ACCELERATORS = "cuda", "mps", "xpu"
"""The devices that run each operation as it comes. Others, such as XLA's, compile PyTorch's layers as a graph."""
KERNEL_DEVICE = "cuda"


class BackendKind(NamedTuple):
    """What is known of a back end before it is made. Only `make` imports its kernels."""

    name: str
    make: Callable[[Model, torch.device, torch.dtype, str], Backend]
    only_float32: bool = False
    breaks_ties: bool = False
    """Whether equal windows can round differently, so that it needs the hashes of `ties.py`."""


def _make_cpu(model: Model, device: torch.device, dtype: torch.dtype, precision: str) -> Backend:
    from vggnet.nn.ops.cpu import CpuBackend

    return CpuBackend(model, precision)


def _make_torch(model: Model, device: torch.device, dtype: torch.dtype, precision: str) -> Backend:
    from vggnet.engine.device.backend import DeviceBackend

    return DeviceBackend(model, device, dtype)


def _make_triton(model: Model, device: torch.device, dtype: torch.dtype, precision: str) -> Backend:
    from vggnet.engine.device.backend import DeviceBackend
    from vggnet.engine.device.triton.steps import TritonKernels

    return DeviceBackend(model, device, dtype, TritonKernels(device))


CPU = BackendKind("numba", _make_cpu, only_float32=True, breaks_ties=True)
TORCH = BackendKind("torch", _make_torch)
TRITON = BackendKind("triton", _make_triton)


def backend_kind(device: torch.device) -> BackendKind | None:
    """Return the back end for a device, or None. The Triton kernels are not the default: they have not run on a GPU."""
    chosen = chosen_backend()
    if chosen == "autograd" or device.type not in ("cpu", *ACCELERATORS):
        return None
    if not chosen and device.type == KERNEL_DEVICE and os.environ.get("VGGNET_GPU_KERNELS") == "1":
        return TRITON
    return TORCH if chosen or device.type != "cpu" else CPU


def runs_on_engine(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Return whether a back end takes `x`, in its `compute_dtype` or this one.

    Float64, exports, `torch.func` and forward-mode gradients need PyTorch's layers. So does float16 on a card without
    bfloat16, which is the type of a back end's gradients for it.
    """
    if backend_kind(x.device) is None or ((dtype or compute_dtype(x)) == torch.float16 and lacks_bfloat16(x.device)):
        return False
    if x.dtype == torch.float64 or torch.compiler.is_exporting() or compat.in_functorch_transform():
        return False
    if torch.compiler.is_compiling():  # which calls the engine's operators as they are
        return True
    return not is_tracing() and forward_ad.unpack_dual(x).tangent is None  # type: ignore[no-untyped-call]


def is_tracing() -> bool:
    """Return whether PyTorch is recording a graph or transforming a function, so that values cannot be looked at."""
    if torch.compiler.is_compiling() or compat.in_functorch_transform():
        return True
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def breaks_ties(device: torch.device) -> bool:
    return (backend_kind(device) or CPU).breaks_ties


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the engine's precision for `x`: autocast's type or else the tensor's, if the back end has a choice."""
    if (backend_kind(x.device) or CPU).only_float32:
        return torch.float32
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def backend_for(cache: BackendCache, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return a model's back end for a device and precision, made at its first use."""
    kind = backend_kind(device)
    assert kind
    return cache.get(
        (device, dtype, kind.name, cache.precision), lambda model: kind.make(model, device, dtype, cache.precision)
    )
