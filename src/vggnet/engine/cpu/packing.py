"""A private copy of a model's weights, in the order in which the kernels read them."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Conv, FullyConnected
from vggnet.engine.cpu.target import LINE, PANEL, WIDE_PANEL
from vggnet.engine.cpu.toom_cook import TILES
from vggnet.weights import Floats


def aligned(*shape: int) -> Floats:
    """Uninitialised floats that start on a cache line."""
    room = np.empty(prod(shape) + LINE, np.float32)
    start = -address(room) % LINE
    return room[start : start + prod(shape)].reshape(shape)


def address(array: NDArray[np.generic]) -> int:
    """Where an array starts, counted in floats."""
    return array.ctypes.data // 4


def uses_winograd(conv: Conv) -> bool:
    return conv.kernel in TILES and conv.stride == 1 and conv.padding < conv.kernel and not isinstance(conv, FullyConnected)


def _layout(conv: Conv) -> tuple[int, tuple[int, ...]]:
    """A panel's width, and the order of its axes given (output, input, row, column)."""
    return (PANEL, (1, 2, 3, 0)) if uses_winograd(conv) else (WIDE_PANEL, (2, 3, 1, 0))


def pack(conv: Conv, weight: Floats) -> Floats:
    """Panels of output channels, with the last one filled up with zeros."""
    width, axes = _layout(conv)
    whole, rest = divmod(len(weight), width)
    packed = aligned(whole + (rest > 0), *((width, *weight.shape[1:])[axis] for axis in axes))
    panels = _as_filters(packed, axes)
    panels[:whole] = weight[: whole * width].reshape(whole, width, *weight.shape[1:])
    panels[whole:] = 0
    panels[whole:, :rest] = weight[whole * width :]
    return packed


def unpack(conv: Conv, packed: Floats) -> Floats:
    panels = _as_filters(packed, _layout(conv)[1]).copy()
    return panels.reshape(-1, *panels.shape[2:])[: conv.channels]


def _as_filters(packed: Floats, axes: tuple[int, ...]) -> Floats:
    return packed.transpose(0, *(1 + np.argsort(axes)))
