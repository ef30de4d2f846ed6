"""The devices that can be named."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vggnet.errors import VGGError


def find_device(name: str | torch.device) -> torch.device:
    """Plain `cuda` is the current GPU."""
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = str(name).lower()
    if name == "cuda" and len(present) > 1:
        name += f":{torch.cuda.current_device()}"
    if name not in present:
        raise VGGError(f"there is no device {name!r} here: choose from {', '.join(present)}")
    return torch.device(name)


@contextmanager
def within_memory(mend: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into a refusal."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise VGGError(f"there is too little memory: {mend}") from error
