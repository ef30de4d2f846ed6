"""A whole stage in one pass: a matrix product of the weights with windows that are gathered as it goes.

Weights are [output channel][row][column][input channel].
"""

import triton
import triton.language as tl

from vggnet.engine.cuda.kernels.finishing import end_stage
from vggnet.engine.cuda.kernels.positions import SIZES, locate, own_block, start_of

SOURCE_SIZES = ["source_height", "source_width"]
PICTURE_STRIDES = ["image_stride", "channel_stride", "row_stride", "pixel_stride"]


@triton.jit(do_not_specialize=SIZES + SOURCE_SIZES)
def convolve(
    source: tl.tensor,
    weights: tl.tensor,
    source_height: int,
    source_width: int,
    inputs: int,
    bias: tl.tensor,
    target: tl.tensor,
    gates: tl.tensor,
    images: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    RELU: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """In half precision. Taps and input channels make one loop, since Triton overlaps loads only in the innermost."""
    first, first_channel = own_block(channels, ROWS, COLUMNS)
    image, y, x, inside = locate(first, images, height, width, ROWS, RUN)
    top, left = y * STRIDE - PADDING, x * STRIDE - PADDING
    seen_taps = tl.zeros((ROWS,), tl.int32)  # a bit for each, which keeps the loop short
    for bit in tl.static_range(KERNEL * KERNEL):
        row, column = top + bit // KERNEL, left + bit % KERNEL
        seen_taps |= (inside & _is_on_map(row, column, source_height, source_width)).to(tl.int32) << bit
    channel, lane = first_channel + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    windows = start_of(source, (image * source_height + top) * source_width + left, inputs) + lane[None, :]
    filters = weights + channel.to(tl.int64) * (KERNEL * KERNEL * inputs) + lane[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH) * KERNEL * KERNEL):
        start, tap = step // (KERNEL * KERNEL) * DEPTH, step % (KERNEL * KERNEL)
        is_input, offset = start + lane < inputs, (tap // KERNEL * source_width + tap % KERNEL) * inputs + start
        seen = tl.load(windows + offset, (seen_taps & (1 << tap) != 0)[:, None] & is_input[None, :], 0.0)
        factors = tl.load(filters + (tap * inputs + start), is_input[:, None] & (channel < channels), 0.0)
        sums = tl.dot(seen, factors, sums)
    end_stage(
        sums, inside, bias, target, gates, images, height, width, pooled_height, pooled_width, channels, RELU, RUN
    )


@triton.jit(do_not_specialize=SIZES + SOURCE_SIZES + PICTURE_STRIDES)
def convolve_pictures(
    source: tl.tensor,
    weights: tl.tensor,
    source_height: int,
    source_width: int,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    pixel_stride: tl.int64,
    mean: tl.tuple,
    inverse_std: tl.tuple,
    bias: tl.tensor,
    target: tl.tensor,
    gates: tl.tensor,
    images: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    RELU: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """From RGB of any strides, which it normalises. A 3x3 window takes a single product."""
    first, first_channel = own_block(channels, ROWS, COLUMNS)
    image, y, x, inside = locate(first, images, height, width, ROWS, RUN)
    top, left = y * STRIDE - PADDING, x * STRIDE - PADDING
    windows = source + image * image_stride + top * row_stride + left * pixel_stride
    channel = first_channel + tl.arange(0, COLUMNS)[None, :]
    WINDOW: tl.constexpr = 3 * KERNEL * KERNEL
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WINDOW, DEPTH):
        value = start + tl.arange(0, DEPTH)[:, None]  # pixels run along the last axis, so that each thread has one
        colour, down, across = value % 3, value // 3 // KERNEL, value // 3 % KERNEL
        sees = _is_on_map(top[None, :] + down, left[None, :] + across, source_height, source_width)
        sees &= inside[None, :] & (value < WINDOW)
        offset = colour * channel_stride + down * row_stride + across * pixel_stride
        seen = tl.load(windows[None, :] + offset, sees, 0.0).to(tl.float32)
        seen = tl.where(sees, (seen - _of(colour, mean)) * _of(colour, inverse_std), 0.0)
        factors = tl.load(weights + channel * WINDOW + value, (value < WINDOW) & (channel < channels), 0.0)
        # Triton's TF32 cuts digits off without rounding, which would shrink every value.
        sums = tl.dot(tl.trans(seen.to(factors.dtype)), factors, sums, input_precision="ieee")
    end_stage(
        sums, inside, bias, target, gates, images, height, width, pooled_height, pooled_width, channels, RELU, RUN
    )


@triton.jit
def _is_on_map(row: tl.tensor, column: tl.tensor, height: int, width: int) -> tl.tensor:
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def _of(colour: tl.tensor, rgb: tl.tuple) -> tl.tensor:
    return tl.where(colour == 0, rgb[0], tl.where(colour == 1, rgb[1], rgb[2]))
