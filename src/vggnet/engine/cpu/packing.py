"""Weights in the order in which the kernels read them."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Conv
from vggnet.engine.cpu.arrays import aligned
from vggnet.engine.cpu.calls import planned
from vggnet.engine.cpu.jobs import Arranging, Map
from vggnet.engine.cpu.kernels import layout
from vggnet.engine.cpu.kernels.memory import pieces
from vggnet.engine.cpu.panels import bundle_count, panel_width
from vggnet.engine.cpu.program import Program
from vggnet.engine.cpu.target import PANEL
from vggnet.threads import in_parallel, thread_count
from vggnet.weights import Floats

FLOATS_AT_ONCE = 1 << 20
"""Weights that start at an odd byte of their file are copied first, so they go a few panels at a time."""
MOST_THREADS = 4
"""Packing is bound by memory."""


def pack(conv: Conv, weight: Floats) -> Floats:
    """A copy as [panel][input channel][row][column][output channel], with the last panel filled up with zeros.

    The input channels are those of the panel's bundle, and zeros keep its groups apart.
    """
    together = conv.groups // bundle_count(conv, weight.shape[1] * conv.groups)
    if together > 1:
        own, weight = weight, np.zeros((len(weight), together * weight.shape[1], *weight.shape[2:]), np.float32)
        weight.reshape(len(own), together, *own.shape[1:])[_own_groups(conv, together)] = own
    width = panel_width(conv)
    packed = aligned(pieces(conv.channels, width), *weight.shape[1:], width)
    step = pieces(FLOATS_AT_ONCE, packed[0].size)

    def pack_from(panel: int) -> None:
        _pack(1, without_gaps(weight[panel * width : (panel + step) * width]), packed[panel : panel + step], width)

    in_parallel(
        [partial(pack_from, panel) for panel in range(0, len(packed), step)], min(thread_count(None), MOST_THREADS)
    )
    return packed


@planned
def _pack(program: Program, weight: Map, packed: int, width: int) -> None:
    add_arranging(program, weight, packed, width)


def unpack(conv: Conv, packed: Floats, inputs: int) -> Floats:
    together = conv.groups // bundle_count(conv, inputs)
    weight = np.moveaxis(packed, -1, 1).reshape(-1, together, inputs // conv.groups, conv.kernel, conv.kernel)
    return np.ascontiguousarray(weight[_own_groups(conv, together)])


def _own_groups(conv: Conv, together: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each filter, and its group's place among those that are `together` in a bundle."""
    filters = np.arange(conv.channels)
    return filters, filters // (conv.channels // conv.groups) % together


def without_gaps(weight: Floats) -> Floats:
    """In either of PyTorch's layouts."""
    return weight if weight.transpose(0, 2, 3, 1).flags.c_contiguous else np.ascontiguousarray(weight)


def add_arranging(program: Program, weight: Map, packed: int, width: int = PANEL, unpacks: bool = False) -> None:
    """`weight` is `without_gaps`."""
    outputs, inputs, taps = weight.images, weight.channels, weight.height * weight.width
    job = Arranging(weight.address, packed, outputs, inputs * taps, inputs * taps, PANEL, width=width, unpacks=unpacks)
    if weight.channel_stride == 1:
        job = job._replace(inputs=inputs, taps=taps, tap_stride=inputs)
    program.add(layout.arrange_weights, job, pieces(outputs, width))
