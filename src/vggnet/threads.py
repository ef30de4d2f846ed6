"""One pool of threads for the engine and for decoding, which a forked child starts afresh."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from vggnet.errors import VGGError

MOST = 256


@cache
def pool() -> ThreadPoolExecutor:
    """Threads start as they are needed, so the size is only a limit."""
    return ThreadPoolExecutor(MOST, "vggnet")


def count(asked: int | None) -> int:
    """The number of threads to use: by default, one for each core that this process may run on."""
    if asked is None:
        return min(MOST, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    if asked < 1:
        raise VGGError(f"threads must be at least 1, not {asked}")
    return min(MOST, asked)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)
