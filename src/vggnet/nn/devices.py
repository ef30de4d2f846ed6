"""Devices and precisions."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch
from torch import Tensor

from vggnet.errors import VGGError
from vggnet.utils import cgroups

NO_KERNELS = "no kernel image", "invalid device function"
"""How CUDA and ROCm say that PyTorch was not compiled for a card."""


def find_device(name: str | torch.device) -> torch.device:
    """Return the device of this name, or refuse it. `auto` is any accelerator that works, and otherwise the CPU.

    An accelerator without a number, such as plain `cuda`, is the current one.
    """
    name = str(name).lower()
    if name == "cpu" or (name == "auto" and not accelerator()):
        return torch.device("cpu")
    kind = accelerator()
    present = [f"{kind}:{index}" for index in range(torch.accelerator.device_count() if kind else 0)]
    chosen = name
    if name in (kind, "auto"):
        chosen = present[torch.accelerator.current_device_index() if len(present) > 1 else 0]
    if chosen not in present:
        raise VGGError(f"there is no device {name!r} here: choose from {', '.join(['cpu', *present, 'auto'])}")
    if _has_kernels(device := torch.device(chosen)):
        return device
    card = torch.get_device_module(device).get_device_name(device)
    cause = f"PyTorch {torch.__version__} has no kernels for the {card}"
    if name != "auto":
        raise VGGError(f"{cause}: install a build that has, or use the device cpu")
    warnings.warn(f"{cause}, so the CPU is used: install a build that has them", stacklevel=2)
    return torch.device("cpu")


def accelerator() -> str | None:
    """Return the type of this machine's accelerator, such as `cuda`, `mps` or `xpu`, if it has one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device else None


@cache
def _has_kernels(device: torch.device) -> bool:
    """Run one kernel, since PyTorch counts a card that it was not compiled for as available."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own are many lines long
        try:
            torch.ones(1, device=device).cpu()
        except RuntimeError as error:  # any other, such as a full card, is met again where it can be explained
            return not any(cause in str(error) for cause in NO_KERNELS)
    return True


def lacks_bfloat16(device: torch.device) -> bool:
    """Return whether a card can only emulate bfloat16, as NVIDIA's before Ampere do."""
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_properties(device).major < 8
    return device.type == "xpu" and not torch.xpu.get_device_properties(device).has_bfloat16_conversions


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the type for training in mixed precision, or None where bfloat16 is not known to be quicker."""
    return torch.bfloat16 if device.type in ("cuda", "xpu") and not lacks_bfloat16(device) else None


def half_of_free(device: torch.device) -> int:
    """Return half of the bytes that this process can still get on a device."""
    if device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    elif device.type in ("cuda", "xpu"):
        free = _capacity(device) - torch.accelerator.memory_allocated(device)
    else:
        free = psutil.virtual_memory().available
        if (allowed := cgroups.free_memory()) is not None:  # psutil sees the host, and not a container's limit
            free = min(free, allowed)
    return max(0, free) // 2


@cache
def _capacity(device: torch.device) -> int:
    """Return the bytes that other processes leave on a card. The driver is asked once, since that can take long."""
    return torch.accelerator.get_memory_info(device)[0] + torch.accelerator.memory_reserved(device)


@contextmanager
def refusing_oom(advice: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into a refusal."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise VGGError(f"there is too little memory: {advice}") from error


def on_device_of(x: Tensor, values: Iterable[float]) -> Tensor:
    """Return a few numbers as a vector like `x`. They are filled in on the device, since an upload waits for a GPU."""
    return torch.stack([x.new_full((), value) for value in values])


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
