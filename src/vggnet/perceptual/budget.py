"""How much memory a loss may use."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

CONTAINER = Path("/sys/fs/cgroup")


def half_of_free(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # psutil sees the host, and not a container's limit
        used = dict(line.split() for line in (CONTAINER / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((CONTAINER / "memory.max").read_text()) - int(used))
    return max(0, free) // 2
