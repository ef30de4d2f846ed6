"""Which pixels and channels a program computes: a block of BLOCK_M rows (pixels) by BLOCK_N columns (channels).

Without a pool, POOL_RUN is 0 and the rows are consecutive pixels, numbered through the whole batch.

Before a 2x2 pool, a block holds whole windows. Its first half of rows has their top pixels, and left and right pixels
alternate in runs of POOL_RUN. One thread then has all four in its registers, which spares thousands of shuffles.
"""

import triton
import triton.language as tl

SIZES = ["batch_size", "height", "width", "pooled_height", "pooled_width"]
"""The arguments whose values must not make Triton recompile a kernel.

They cannot be passed as one tuple, since `do_not_specialize` has no effect on a tuple's items.
"""


@triton.jit
def block_start(channels: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first row and first channel. Neighbouring programs share rows, and so their inputs."""
    channel_blocks = tl.cdiv(channels, BLOCK_N)
    return tl.program_id(0) // channel_blocks * BLOCK_M, tl.program_id(0) % channel_blocks * BLOCK_N


@triton.jit
def unravel(pixel: tl.tensor, height: int, width: int) -> tuple[tl.tensor, ...]:
    """Return the image, y and x of pixels that are numbered through the whole batch."""
    return pixel // width // height, pixel // width % height, pixel % width


@triton.jit
def window_origin(window: tl.tensor, height: int, width: int) -> tuple[tl.tensor, ...]:
    """Return the image, y and x of the top left pixel of 2x2 windows that are numbered through the whole batch."""
    image, y, x = unravel(window, tl.cdiv(height, 2), tl.cdiv(width, 2))
    return image, 2 * y, 2 * x


@triton.jit
def block_pixels(
    first_row: int, batch_size: int, height: int, width: int, BLOCK_M: tl.constexpr, POOL_RUN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the image, y and x of each of a block's rows, and whether that pixel exists. Each is (BLOCK_M,)."""
    row = tl.arange(0, BLOCK_M)
    if POOL_RUN:
        window = first_row // 4 + row % (BLOCK_M // 2) // (2 * POOL_RUN) * POOL_RUN + row % POOL_RUN
        image, y, x = window_origin(window, height, width)
        y, x = y + row // (BLOCK_M // 2), x + row // POOL_RUN % 2
    else:
        image, y, x = unravel(first_row + row, height, width)
    return image, y, x, (image < batch_size) & (y < height) & (x < width)


@triton.jit
def window_corners(block: tl.tensor, POOL_RUN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Split a block into its windows' four pixels, in reading order. Each is (BLOCK_M / 4, BLOCK_N)."""
    WINDOWS: tl.constexpr = block.shape[0] // 4
    BLOCK_N: tl.constexpr = block.shape[1]
    corners_last = tl.permute(tl.reshape(block, (2, WINDOWS // POOL_RUN, 2, POOL_RUN, BLOCK_N)), (1, 3, 4, 2, 0))
    top, bottom = tl.split(tl.reshape(corners_last, (WINDOWS, BLOCK_N, 2, 2)))
    top_left, top_right = tl.split(top)
    bottom_left, bottom_right = tl.split(bottom)
    return top_left, top_right, bottom_left, bottom_right


@triton.jit
def pixel_pointers(maps: tl.tensor, pixel: tl.tensor, channels: int) -> tl.tensor:
    """Return a column of pointers to each pixel's first channel."""
    return (maps + pixel.to(tl.int64) * channels)[:, None]
