"""Which kernel a convolution gets, and its weights in the order in which that kernel reads them."""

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


def pack(conv: Conv, weight: Floats) -> Floats:
    """A copy as [panel][input channel][row][column][output channel], with the last panel filled up with zeros.

    The input channels are those of the panel's bundle, and zeros keep its groups apart.
    """
    together = conv.groups // bundle_count(conv, weight.shape[1] * conv.groups)
    if together > 1:
        own, weight = weight, np.zeros((len(weight), together * weight.shape[1], *weight.shape[2:]), np.float32)
        weight.reshape(len(own), together, *own.shape[1:])[_own_groups(conv, together)] = own
    width = panel_width(conv)
    whole, rest = divmod(conv.channels, width)
    packed = aligned(whole + (rest > 0), *weight.shape[1:], width)
    panels = np.moveaxis(packed, -1, 1)
    panels[:whole] = weight[: whole * width].reshape(whole, width, *weight.shape[1:])
    panels[whole:] = 0
    panels[whole:, :rest] = weight[whole * width :]
    return packed


def unpack(conv: Conv, packed: Floats, inputs: int) -> Floats:
    together = conv.groups // bundle_count(conv, inputs)
    weight = np.moveaxis(packed, -1, 1).reshape(-1, together, inputs // conv.groups, conv.kernel, conv.kernel)
    return np.ascontiguousarray(weight[_own_groups(conv, together)])


def _own_groups(conv: Conv, together: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each filter, and its group's place among those that are `together` in a bundle."""
    filters = np.arange(conv.channels)
    return filters, filters // (conv.channels // conv.groups) % together


def panel_width(conv: Conv | None) -> int:
    return WIDE_PANEL if conv and not is_dense(conv) else PANEL
