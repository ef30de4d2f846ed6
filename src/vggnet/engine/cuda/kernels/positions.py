"""Which pixels and channels a program takes: ROWS by COLUMNS of them.

Before a 2x2 pool, a program takes whole windows. Its first half of rows holds their top pixels, and left and right
pixels alternate in runs of RUN. One thread then has all four in its registers, which spares thousands of shuffles.
RUN is 0 where no pool follows.
"""

import triton
import triton.language as tl

SIZES = ["images", "height", "width", "pooled_height", "pooled_width"]
"""Arguments whose values must not lead Triton to compile a kernel anew."""


@triton.jit
def own_block(channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and first channel. Neighbours share their rows, and so their inputs."""
    across = tl.cdiv(channels, COLUMNS)
    return tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS


@triton.jit
def unravel(number: tl.tensor, height: int, width: int) -> tuple[tl.tensor, ...]:
    """A pixel's image, row and column."""
    return number // width // height, number // width % height, number % width


@triton.jit
def top_left(window: tl.tensor, height: int, width: int) -> tuple[tl.tensor, ...]:
    image, y, x = unravel(window, tl.cdiv(height, 2), tl.cdiv(width, 2))
    return image, 2 * y, 2 * x


@triton.jit
def locate(
    first: int, images: int, height: int, width: int, ROWS: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The image, row and column of each of a program's rows, and whether there is such a pixel."""
    row = tl.arange(0, ROWS)
    if RUN:
        image, y, x = top_left(first // 4 + row % (ROWS // 2) // (2 * RUN) * RUN + row % RUN, height, width)
        y, x = y + row // (ROWS // 2), x + row // RUN % 2
    else:
        image, y, x = unravel(first + row, height, width)
    return image, y, x, (image < images) & (y < height) & (x < width)


@triton.jit
def corners(values: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The windows' four pixels, in reading order."""
    WINDOWS: tl.constexpr = values.shape[0] // 4
    COLUMNS: tl.constexpr = values.shape[1]
    apart = tl.permute(tl.reshape(values, (2, WINDOWS // RUN, 2, RUN, COLUMNS)), (1, 3, 4, 2, 0))
    top, bottom = tl.split(tl.reshape(apart, (WINDOWS, COLUMNS, 2, 2)))
    a, b = tl.split(top)
    c, d = tl.split(bottom)
    return a, b, c, d


@triton.jit
def start_of(maps: tl.tensor, pixel: tl.tensor, channels: int) -> tl.tensor:
    """A column of addresses, for pixels that are numbered through the whole batch."""
    return (maps + pixel.to(tl.int64) * channels)[:, None]
