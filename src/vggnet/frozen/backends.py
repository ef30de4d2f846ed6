"""Which back end takes a tensor, and in which precision."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vggnet.architecture import Layer
from vggnet.engine import Engine
from vggnet.engine.backend import Backend
from vggnet.engine.cuda.layers import has_kernel
from vggnet.frozen.cpu import CpuBackend

KERNEL_DEVICE = "cuda"


def takes_gpu_kernels(device: torch.device) -> bool:
    """They are not the default, since they have not been run on a GPU."""
    return device.type == KERNEL_DEVICE and os.environ.get("VGGNET_GPU_KERNELS") == "1"


def suits_engine(x: Tensor, layers: Sequence[Layer] = ()) -> bool:
    """Other devices and float64 need the reference module, as do exports, `torch.func` and forward-mode gradients."""
    if x.dtype == torch.float64 or not (all(map(has_kernel, layers)) if takes_gpu_kernels(x.device) else x.is_cpu):
        return False
    if torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
        return False
    return torch.compiler.is_compiling() or not (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]
    )


def precision(x: Tensor) -> torch.dtype:
    """On a GPU it is autocast's, or else the tensor's own."""
    if not takes_gpu_kernels(x.device):
        return torch.float32
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class Backends:
    """One model's. Those for GPUs are made as they are needed."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._on_gpus: dict[tuple[torch.device, torch.dtype], Backend] = {}

    def on(self, device: torch.device, dtype: torch.dtype) -> Backend:
        if not takes_gpu_kernels(device):
            return CpuBackend(self.engine)
        if (device, dtype) not in self._on_gpus:
            from vggnet.engine.cuda.runner import CudaBackend

            self._on_gpus[device, dtype] = CudaBackend(self.engine.to_model(), device, dtype)
        return self._on_gpus[device, dtype]

    def __reduce__(self) -> tuple[Any, ...]:
        return Backends, (self.engine,)
