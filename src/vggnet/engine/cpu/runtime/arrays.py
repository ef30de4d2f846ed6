"""The memory that kernels read and write: NumPy arrays for results, and workspaces that runs borrow."""

import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from math import prod

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Shape
from vggnet.engine.cpu.kernels.jobs import Address, map_strides
from vggnet.engine.cpu.runtime.target import CACHE_LINE, PANEL, round_up
from vggnet.errors import VGGError
from vggnet.weights import Floats

MAX_IDLE_FLOATS = 64 << 20
"""A larger workspace is freed after its run."""

MIN_RECYCLED_FLOATS, MAX_RECYCLED_FLOATS = 1 << 20, 512 << 20
"""The smallest map whose memory is worth keeping, and the most that is kept in all."""

_idle_workspaces: list[Floats] = []
_idle_maps: deque[Floats] = deque()


def allocate(count: int) -> Floats:
    """Return uninitialised floats that start on a cache line. Whatever a kernel writes to should come from here."""
    buffer = np.empty(count + CACHE_LINE, np.float32)
    start = -address(buffer) % CACHE_LINE
    return buffer[start : start + count]


def new_array(*shape: int) -> Floats:
    """Return an uninitialised, contiguous array."""
    return allocate(prod(shape)).reshape(shape)


def new_maps(images: int, shape: Shape, panel_width: int = PANEL) -> Floats:
    """Return uninitialised (N, C, H, W) maps with `map_strides`. Kernels write whole panels, into the padding too."""
    strides = map_strides(shape, panel_width)
    return np.ndarray((images, *shape), np.float32, allocate(images * strides[0]), strides=[4 * s for s in strides])


def recycled_maps(images: int, shape: Shape) -> Floats:
    """Return `new_maps`, in the memory of earlier ones of this size that are no longer in use.

    Training asks for the same maps in every step, and would spend a quarter of it waiting for fresh pages.
    """
    strides = map_strides(shape)
    if (count := images * strides[0]) < MIN_RECYCLED_FLOATS:
        return new_maps(images, shape)
    memory = _take_idle(count)
    owner = (ctypes.c_float * count).from_buffer(memory)  # NumPy would let views of an array bypass it
    weakref.finalize(owner, _keep_idle, memory).atexit = False
    return np.ndarray((images, *shape), np.float32, owner, strides=[4 * stride for stride in strides])


def _take_idle(count: int) -> Floats:
    """Return an idle buffer of this size, or else a new one. Each step is atomic, as finalizers may run at any time."""
    with suppress(IndexError):
        for _ in range(len(_idle_maps)):
            if len(memory := _idle_maps.popleft()) == count:
                return memory
            _idle_maps.append(memory)
    return allocate(count)


def _keep_idle(memory: Floats) -> None:
    _idle_maps.append(memory)
    with suppress(IndexError):
        while sum(map(len, tuple(_idle_maps))) > MAX_RECYCLED_FLOATS:
            _idle_maps.popleft()


def address(array: NDArray[np.generic]) -> Address:
    """Return where an array starts, counted in floats."""
    return array.ctypes.data // 4


def readable(x: Floats) -> Floats:
    """Return the array, or a copy if addresses cannot describe it. Weights mapped from a file can start at any byte."""
    if x.dtype != np.float32:
        raise VGGError(f"the engine takes float32, not {x.dtype}")
    return x if x.flags.aligned and min(x.strides) >= 0 else x.copy()


class Workspace:
    """Lends uninitialised buffers of these sizes. They are reused, as fresh memory costs a page fault when touched."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        *starts, self._total = accumulate((round_up(size, CACHE_LINE) for size in sizes), initial=0)
        self._starts = np.array(starts)

    def borrow(self) -> tuple[Floats, NDArray[np.int64]]:
        """Return the memory, and each buffer's address in it."""
        try:  # with no check first, since another thread could take the last one in between
            memory = _idle_workspaces.pop()
        except IndexError:
            memory = allocate(self._total)
        memory = memory if len(memory) >= self._total else allocate(self._total)
        return memory, self._starts + address(memory)

    def give_back(self, memory: Floats) -> None:
        """Let another run have the memory. After an exception, do not: other threads may still write to it."""
        if len(memory) <= MAX_IDLE_FLOATS:
            _idle_workspaces.append(memory)
