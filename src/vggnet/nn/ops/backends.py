"""Chooses what runs a tensor: a back end of the engine, or PyTorch's own layers.

A new back end needs a `BackendKind` here, and a line in `backend_kind`.
"""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vggnet.architecture import Layer
from vggnet.engine.backend import Backend, BackendCache
from vggnet.engine.cuda import support
from vggnet.nn import compat
from vggnet.weights import Model

KERNEL_DEVICE = "cuda"


class BackendKind(NamedTuple):
    """What is known of a back end before it is made. Only `make` imports its kernels."""

    name: str
    make: Callable[[Model, torch.device, torch.dtype, str], Backend]
    has_kernel: Callable[[Layer], bool] | None = None
    """Which layers it runs, if not all. PyTorch runs the others."""
    only_float32: bool = False
    breaks_ties: bool = False
    """Whether equal windows can round differently, so that it needs the hashes of `ties.py`."""


def _make_cpu(model: Model, device: torch.device, dtype: torch.dtype, precision: str) -> Backend:
    from vggnet.nn.ops.cpu import CpuBackend

    return CpuBackend(model, precision)


def _make_cuda(model: Model, device: torch.device, dtype: torch.dtype, precision: str) -> Backend:
    from vggnet.engine.cuda.backend import CudaBackend

    return CudaBackend(model, device, dtype)


CPU = BackendKind("numba", _make_cpu, only_float32=True, breaks_ties=True)
CUDA = BackendKind("triton", _make_cuda, support.has_kernel)


def backend_kind(device: torch.device) -> BackendKind | None:
    """Return the back end for a device, or None. The Triton kernels are not the default: they have not run on a GPU."""
    if device.type == KERNEL_DEVICE and os.environ.get("VGGNET_GPU_KERNELS") == "1":
        return CUDA
    return CPU if device.type == "cpu" else None


def runs_on_engine(x: Tensor, layers: Iterable[Layer] = ()) -> bool:
    """Return whether a back end takes `x` through these layers.

    Float64, exports, `torch.func` and forward-mode gradients need PyTorch's layers.
    """
    kind = backend_kind(x.device)
    if kind is None or (kind.has_kernel and not all(map(kind.has_kernel, layers))):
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
