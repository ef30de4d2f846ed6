"""Which back end takes a tensor, and the CPU's as calls on tensors."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vggnet.architecture import Conv, Layer, Shape
from vggnet.engine import Engine
from vggnet.engine.backend import Backend
from vggnet.engine.cpu.distances import compare
from vggnet.engine.cpu.packing import padded_channels
from vggnet.engine.cpu.tape import tape_length
from vggnet.engine.cuda.layers import has_kernel
from vggnet.engine.route import Route
from vggnet.frozen.openmp import pytorchs_threads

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


class CpuBackend(Backend):
    """On as many threads as PyTorch has."""

    dtype = gradient_type = torch.float32
    pixels_at_once = 1 << 17

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def route(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, records: bool) -> Route:
        return self._engine.route(shape, names, after, records)

    def run(self, route: Route, x: Tensor) -> list[Tensor]:
        with pytorchs_threads() as threads:
            maps, tape = self._engine.run(route, x.float().numpy(force=True), threads=threads)
        return [torch.from_numpy(array) for array in (*maps.values(), tape)]

    def backward(
        self, route: Route, tape: Tensor, given: Mapping[str, Tensor], total: Tensor | None, in_place: bool
    ) -> Tensor:
        kept, arrays = tape.contiguous().numpy(force=True), {name: given[name].numpy(force=True) for name in given}
        before = None if total is None else total.numpy()
        with pytorchs_threads() as threads:
            found = self._engine.backward(route, kept, arrays, total=before, in_place=in_place, threads=threads)
        return torch.from_numpy(found)

    def compare(self, kind: int, x: Tensor, y: Tensor, weights: Tensor, scale: float, overwrites: bool) -> Tensor:
        with pytorchs_threads() as threads:
            return torch.from_numpy(compare(kind, x.numpy(), y.numpy(), weights.numpy() * scale, overwrites, threads))

    def tape_bytes(self, route: Route) -> int:
        return 4 * tape_length(route)

    def empty_outputs(self, route: Route, x: Tensor) -> list[Tensor]:
        maps = [fake_maps(x, shape, stage.conv) for stage, shape in route.outputs()]
        return [*maps, x.new_empty((x.shape[0], self.tape_bytes(route) // 4), dtype=self.dtype)]

    def empty_gradient(self, route: Route, tape: Tensor) -> Tensor:
        shape = route.shapes[0]
        return tape.new_empty(tape.shape[0], *shape) if route.convention else fake_maps(tape, shape)


def fake_maps(like: Tensor, shape: Shape, conv: Conv | None = None) -> Tensor:
    """They lie as the CPU's kernels leave theirs."""
    room = padded_channels(conv, shape.channels)
    strides = shape.height * shape.width * room, 1, shape.width * room, room
    return like.new_empty_strided((like.shape[0], *shape), strides, dtype=torch.float32)
