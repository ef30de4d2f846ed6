"""Tells pixels that differ only by rounding from pixels that really differ.

On a flat background, neighbours are equal in exact arithmetic, as are two pictures' features where the pictures agree.
Winograd's rounding differs across a tile, so a pool's winner or a difference's sign would draw the tiles into the
gradient. A true tie holds in all channels at once, which sets it far apart from one channel's chance near-tie.
"""

import numpy as np

from vggnet.engine.cpu.kernels.memory import floats, summing

TOLERANCE = 2e-4
"""Of a pixel's length. On VGG-16, rounding is typically 1e-6 and at worst 1e-4; one grey level is over 1e-3."""


@summing
def squared_length(at: int, channels: int) -> np.float32:
    total = np.float32(0)
    for channel in range(channels):
        total += floats(at)[channel] * floats(at)[channel]
    return total


@summing
def are_tied(first: int, second: int, channels: int) -> bool:
    a, b = floats(first), floats(second)
    apart = length = np.float32(0)
    for channel in range(channels):
        apart += (a[channel] - b[channel]) * (a[channel] - b[channel])
        length += a[channel] * a[channel]
    return bool(apart <= TOLERANCE**2 * length)
