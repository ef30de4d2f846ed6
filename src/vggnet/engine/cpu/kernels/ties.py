"""Finds pixels whose features are equal in exact arithmetic, though Winograd's rounding has set them apart.

On a flat background neighbours are equal, as are two images' features where the images agree. The rounding differs
across a tile, so a pool's winner or a difference's sign would draw the tiles into the gradient. No tolerance can tell
that rounding from a small real difference. So each pixel gets a hash of the input in its receptive field, and only
pixels with the same hash can be tied.

In a pool the first of the tied pixels wins, as in PyTorch, and an L1 distance has no gradient between tied pixels.
Other code may change a map between two calls, so tied pixels must also agree to within MAX_ROUNDING.
"""

import numpy as np

from vggnet.engine.cpu.kernels.jobs import HashJob
from vggnet.engine.cpu.kernels.memory import floats, integers, longs, pixel, read, reduction

MAX_ROUNDING = 2e-4
"""As a fraction of a pixel's length. On VGG-16, rounding is typically 1e-6 and at worst 1e-4."""
MULTIPLIER = 0x2545F4914F6CDD1D
PADDING = 1 << 32
"""Stands for a pixel outside the map. No 32-bit value equals it."""
NEGATIVE_ZERO = -(1 << 31)


def scratch_size(job: HashJob) -> int:
    """Return the floats that a row of 64-bit hashes takes."""
    return 2 * job.output.width


def hash_windows(address: int, task: int, scratch: int) -> None:
    """Give each output a 32-bit hash of the bits in its window. A task is one row."""
    input, output, kernel, stride, padding = read(HashJob, address)
    hashes = longs(scratch)
    image, y = divmod(task, output.height)
    for x in range(output.width):
        hashes[x] = 1
    top = y * stride - padding
    for row in range(top, top + kernel):
        for channel in range(input.channels):
            values = integers(pixel(input, image, row, 0) + channel * input.channel_stride)
            for offset in range(-padding, kernel - padding):
                for x in range(output.width):
                    column = x * stride + offset
                    is_inside = 0 <= row < input.height and 0 <= column < input.width
                    bits = values[column * input.pixel_stride] if is_inside else PADDING
                    hashes[x] = (hashes[x] + (0 if bits == NEGATIVE_ZERO else bits)) * MULTIPLIER
    for x in range(output.width):
        integers(pixel(output, image, y, x))[0] = (hashes[x] ^ hashes[x] >> 29) * MULTIPLIER >> 32


@reduction
def differ_by_rounding(first: int, second: int, channels: int) -> bool:
    """Return whether two pixels with the same hash are still close. Code between two calls may have changed one."""
    a, b = floats(first), floats(second)
    squared_distance = squared_length = np.float32(0)
    for channel in range(channels):
        squared_distance += (a[channel] - b[channel]) * (a[channel] - b[channel])
        squared_length += a[channel] * a[channel]
    return bool(squared_distance <= MAX_ROUNDING**2 * squared_length)
