"""Which kernel a convolution gets, and the memory that kernels read and write."""

from math import ceil, gcd, prod

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Conv, FullyConnected, MaxPool, Shape
from vggnet.engine.cpu.target import LINE, PANEL, WIDE_PANEL
from vggnet.engine.cpu.toom_cook import TILES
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


def is_dense(conv: Conv) -> bool:
    """Whether its kernel visits every input. Winograd's then gives its gradient."""
    return conv.kernel in TILES and conv.stride <= 2 and not isinstance(conv, FullyConnected)


def uses_winograd(conv: Conv) -> bool:
    return is_dense(conv) and conv.stride == 1


def absorbs(conv: Conv, pool: MaxPool, records: bool = False) -> bool:
    """Telling a pool's ties for the tape takes all of a pixel's channels, which a convolution's task does not have."""
    halves = (pool.kernel, pool.stride, pool.padding) == (2, 2, 0) and not pool.round_up
    return uses_winograd(conv) and halves and not records


def bundle_count(conv: Conv, inputs: int) -> int:
    """How many ordinary convolutions run its groups. Each takes enough of them to read and write whole panels."""
    if inputs % PANEL or conv.channels % panel_width(conv):
        return 1
    return gcd(conv.groups, inputs // PANEL, conv.channels // panel_width(conv))


def padded_channels(conv: Conv | None, channels: int) -> int:
    """The room that each pixel of an output needs, since kernels write whole panels."""
    return ceil(channels / panel_width(conv)) * panel_width(conv)


def new_maps(images: int, shape: Shape, conv: Conv | None = None) -> Floats:
    """Uninitialised (N, C, H, W), stored channels last with that room."""
    room = aligned(images, shape.height, shape.width, padded_channels(conv, shape.channels))
    return room[..., : shape.channels].transpose(0, 3, 1, 2)


def panel_width(conv: Conv | None) -> int:
    return WIDE_PANEL if conv and not is_dense(conv) else PANEL
