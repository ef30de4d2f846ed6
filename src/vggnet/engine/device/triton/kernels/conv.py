"""Convolution as an implicit GEMM, fused with its epilogue: the windows are gathered as the product goes.

Weights are (out_channels, kernel, kernel, in_channels). `pointers` and the sizes after it are those of `epilogue.py`.
"""

import triton
import triton.language as tl

from vggnet.engine.device.triton.kernels.epilogue import apply_epilogue
from vggnet.engine.device.triton.kernels.indexing import SIZES, block_pixels, block_start, pixel_pointers

CONV_SIZES = [*SIZES, "in_height", "in_width"]


@triton.jit(do_not_specialize=CONV_SIZES)
def conv2d(
    input: tl.tensor,
    weight: tl.tensor,
    in_height: int,
    in_width: int,
    in_channels: int,
    pointers: tl.tuple,
    batch_size: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    RELU: tl.constexpr,
    POOL_RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Convolve half-precision maps, and apply the epilogue."""
    first_row, first_channel = block_start(channels, BLOCK_M, BLOCK_N)
    image, y, x, in_bounds = block_pixels(first_row, batch_size, height, width, BLOCK_M, POOL_RUN)
    top, left = y * STRIDE - PADDING, x * STRIDE - PADDING
    valid_taps = tl.zeros((BLOCK_M,), tl.int32)  # a bit for each tap, which keeps the main loop short
    for bit in tl.static_range(KERNEL * KERNEL):
        row, column = top + bit // KERNEL, left + bit % KERNEL
        valid_taps |= (in_bounds & _is_on_map(row, column, in_height, in_width)).to(tl.int32) << bit
    channel = first_channel + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    windows = pixel_pointers(input, (image * in_height + top) * in_width + left, in_channels) + k[None, :]
    filters = weight + channel.to(tl.int64) * (KERNEL * KERNEL * in_channels) + k[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # Taps and input channels make one loop, since Triton overlaps loads only in the innermost.
    for step in range(tl.cdiv(in_channels, BLOCK_K) * KERNEL * KERNEL):
        k_start, tap = step // (KERNEL * KERNEL) * BLOCK_K, step % (KERNEL * KERNEL)
        k_exists = k_start + k < in_channels
        offset = (tap // KERNEL * in_width + tap % KERNEL) * in_channels + k_start
        values = tl.load(windows + offset, (valid_taps & (1 << tap) != 0)[:, None] & k_exists[None, :], 0.0)
        weights = tl.load(filters + (tap * in_channels + k_start), k_exists[:, None] & (channel < channels), 0.0)
        sums = tl.dot(values, weights, sums)
    sizes = batch_size, height, width, pooled_height, pooled_width, channels
    apply_epilogue(sums, in_bounds, pointers, sizes, RELU, POOL_RUN)


@triton.jit(do_not_specialize=[*CONV_SIZES, "image_stride", "channel_stride", "row_stride", "pixel_stride"])
def conv2d_rgb(
    input: tl.tensor,
    weight: tl.tensor,
    in_height: int,
    in_width: int,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    pixel_stride: tl.int64,
    mean: tl.tuple,
    inverse_std: tl.tuple,
    pointers: tl.tuple,
    batch_size: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    RELU: tl.constexpr,
    POOL_RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Normalise and convolve RGB images of any strides, and apply the epilogue. A 3x3 window takes one product."""
    first_row, first_channel = block_start(channels, BLOCK_M, BLOCK_N)
    image, y, x, in_bounds = block_pixels(first_row, batch_size, height, width, BLOCK_M, POOL_RUN)
    top, left = y * STRIDE - PADDING, x * STRIDE - PADDING
    windows = input + image * image_stride + top * row_stride + left * pixel_stride
    channel = first_channel + tl.arange(0, BLOCK_N)[None, :]
    WINDOW: tl.constexpr = 3 * KERNEL * KERNEL
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_start in range(0, WINDOW, BLOCK_K):
        k = k_start + tl.arange(0, BLOCK_K)[:, None]  # pixels run along the last axis, so that each thread has one
        colour, dy, dx = k % 3, k // 3 // KERNEL, k // 3 % KERNEL
        valid = _is_on_map(top[None, :] + dy, left[None, :] + dx, in_height, in_width)
        valid &= in_bounds[None, :] & (k < WINDOW)
        offset = colour * channel_stride + dy * row_stride + dx * pixel_stride
        values = tl.load(windows[None, :] + offset, valid, 0.0).to(tl.float32)
        values = tl.where(valid, (values - _select(colour, mean)) * _select(colour, inverse_std), 0.0)
        weights = tl.load(weight + channel * WINDOW + k, (k < WINDOW) & (channel < channels), 0.0)
        # Triton's TF32 cuts digits off without rounding, which would shrink every value.
        sums = tl.dot(tl.trans(values.to(weights.dtype)), weights, sums, input_precision="ieee")
    sizes = batch_size, height, width, pooled_height, pooled_width, channels
    apply_epilogue(sums, in_bounds, pointers, sizes, RELU, POOL_RUN)


@triton.jit
def _is_on_map(row: tl.tensor, column: tl.tensor, height: int, width: int) -> tl.tensor:
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def _select(colour: tl.tensor, rgb: tl.tuple) -> tl.tensor:
    return tl.where(colour == 0, rgb[0], tl.where(colour == 1, rgb[1], rgb[2]))
