"""How much memory a loss may use."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

CONTAINER = Path("/sys/fs/cgroup")


def half_of_free(device: torch.device) -> int:
    if device.type == "cuda":
        counts = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, allocated = (counts[kind]["all"]["current"] for kind in ("reserved_bytes", "allocated_bytes"))
        return int(torch.cuda.mem_get_info(device)[0] + reserved - allocated) // 2
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # psutil sees the host, and not a container's limit
        used = dict(line.split() for line in (CONTAINER / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((CONTAINER / "memory.max").read_text()) - int(used))
    return max(0, free) // 2
