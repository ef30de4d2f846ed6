"""NumPy arrays that kernels can read and write."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Conv, Shape
from vggnet.engine.cpu.panels import padded_channels
from vggnet.engine.cpu.target import LINE
from vggnet.errors import VGGError
from vggnet.weights import Floats


def aligned(*shape: int) -> Floats:
    """Uninitialised floats that start on a cache line."""
    room = np.empty(prod(shape) + LINE, np.float32)
    start = -address(room) % LINE
    return room[start : start + prod(shape)].reshape(shape)


def address(array: NDArray[np.generic]) -> int:
    """Where an array starts, counted in floats."""
    return array.ctypes.data // 4


def readable(x: Floats) -> Floats:
    """The array, or a copy if addresses cannot describe it. Weights mapped from a file can start at any byte."""
    if x.dtype != np.float32:
        raise VGGError(f"the engine takes float32, not {x.dtype}")
    return x if x.flags.aligned and min(x.strides) >= 0 else x.copy()


def new_maps(images: int, shape: Shape, conv: Conv | None = None) -> Floats:
    """Uninitialised (N, C, H, W), stored channels last with room for whole panels."""
    room = aligned(images, shape.height, shape.width, padded_channels(conv, shape.channels))
    return room[..., : shape.channels].transpose(0, 3, 1, 2)
