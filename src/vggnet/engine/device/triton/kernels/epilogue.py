"""A convolution's epilogue (bias, ReLU and a 2x2 max-pool), and its backward pass.

`height`, `width` and `channels` are those of the convolution's output. Without a pool, the pooled sizes are the same.
The ReLU mask has one bit for each of its values, set where the gradient passes both the ReLU and the pool.
"""

import triton
import triton.language as tl

from vggnet.engine.device.triton.kernels import indexing
from vggnet.engine.device.triton.kernels.indexing import SIZES, block_pixels, block_start, pixel_pointers


@triton.jit
def apply_epilogue(
    sums: tl.tensor,
    in_bounds: tl.tensor,
    pointers: tl.tuple,
    sizes: tl.tuple,
    RELU: tl.constexpr,
    POOL_RUN: tl.constexpr,
) -> None:
    """Apply the epilogue to this program's (BLOCK_M, BLOCK_N) sums, and store the output and the ReLU mask.

    `bias` and `relu_mask` may be None. The pool comes first, which gives the same result and leaves less to do.
    """
    bias, output, relu_mask = pointers
    batch_size, height, width, pooled_height, pooled_width, channels = sizes
    BLOCK_M: tl.constexpr = sums.shape[0]
    first_row, first_channel = block_start(channels, BLOCK_M, sums.shape[1])
    channel = first_channel + tl.arange(0, sums.shape[1])[None, :]
    if POOL_RUN:
        corners = indexing.window_corners(tl.where(in_bounds[:, None], sums, float("-inf")), POOL_RUN)
        largest = _maximum(_maximum(corners[0], corners[1]), _maximum(corners[2], corners[3]))
        image, y, x = indexing.window_origin(first_row // 4 + tl.arange(0, BLOCK_M // 4), height, width)
        values = largest
        pixel = (image * pooled_height + y // 2) * pooled_width + x // 2
        exists = (image < batch_size) & (y // 2 < pooled_height) & (x // 2 < pooled_width)
    else:
        values = sums
        pixel = first_row + tl.arange(0, BLOCK_M)
        exists = pixel < batch_size * height * width
    if bias is not None:
        values += tl.load(bias + channel, channel < channels, 0.0)
    passes = tl.full(values.shape, 1, tl.int1)
    if RELU:
        passes = ~(values <= 0)  # in this form a NaN stays
        values = tl.where(passes, values, 0.0)
    tl.store(pixel_pointers(output, pixel, channels) + channel, values, exists[:, None] & (channel < channels))

    if relu_mask is not None:
        if POOL_RUN:
            for corner in tl.static_range(4):
                wins = passes & ~(corners[corner] < largest)
                passes &= ~wins  # of tied pixels the first wins, as in PyTorch
                pixel = (image * height + y + corner // 2) * width + x + corner % 2
                corner_exists = exists & (y + corner // 2 < height) & (x + corner % 2 < width)
                _store_mask(wins, relu_mask, pixel, corner_exists, first_channel, channels)
        else:
            _store_mask(passes, relu_mask, pixel, exists, first_channel, channels)


@triton.jit(do_not_specialize=SIZES)
def epilogue_forward(
    input: tl.tensor,
    pointers: tl.tuple,
    batch_size: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    RELU: tl.constexpr,
    POOL_RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Apply the epilogue to sums that are in memory. Without a pool, the output may be the input."""
    first_row, first_channel = block_start(channels, BLOCK_M, BLOCK_N)
    if POOL_RUN:
        image, y, x, in_bounds = block_pixels(first_row, batch_size, height, width, BLOCK_M, POOL_RUN)
        pixel = (image * height + y) * width + x
    else:
        pixel = first_row + tl.arange(0, BLOCK_M)
        in_bounds = pixel < batch_size * height * width
    channel = first_channel + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.load(pixel_pointers(input, pixel, channels) + channel, in_bounds[:, None] & (channel < channels), 0.0)
    sizes = batch_size, height, width, pooled_height, pooled_width, channels
    apply_epilogue(sums.to(tl.float32), in_bounds, pointers, sizes, RELU, POOL_RUN)


@triton.jit(do_not_specialize=SIZES)
def epilogue_backward(
    pointers: tl.tuple,
    batch_size: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    ACCUMULATE: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Store the gradient of the sums in `grad_input`, or add it. Without a pool, that may be `grad_output`."""
    grad_output, grad_input, relu_mask = pointers
    first_row, first_channel = block_start(channels, BLOCK_M, BLOCK_N)
    pixel = first_row + tl.arange(0, BLOCK_M)
    channel = first_channel + tl.arange(0, BLOCK_N)[None, :]
    in_bounds = pixel < batch_size * height * width
    output_pixel = pixel
    has_output = in_bounds
    if POOL:
        image, y, x = indexing.unravel(pixel, height, width)
        output_pixel = (image * pooled_height + y // 2) * pooled_width + x // 2
        has_output &= (y // 2 < pooled_height) & (x // 2 < pooled_width)
    source = pixel_pointers(grad_output, output_pixel, channels) + channel
    grad = tl.load(source, has_output[:, None] & (channel < channels), 0.0).to(tl.float32)
    if relu_mask is not None:
        mask_bytes, byte_exists = _mask_pointers(relu_mask, pixel, has_output, first_channel, channels, BLOCK_N)
        bits = tl.load(mask_bytes, byte_exists, 0).to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
        grad = tl.where(tl.reshape(bits & 1, (BLOCK_M, BLOCK_N)) != 0, grad, 0.0)
    destination = pixel_pointers(grad_input, pixel, channels) + channel
    exists = in_bounds[:, None] & (channel < channels)
    if ACCUMULATE:
        grad += tl.load(destination, exists, 0.0).to(tl.float32)
    tl.store(destination, grad, exists)


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _mask_pointers(
    relu_mask: tl.tensor, pixel: tl.tensor, exists: tl.tensor, first_channel: int, channels: int, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to a block's bytes of the mask, and which of them exist. Both are (pixels, BLOCK_N / 8)."""
    byte = first_channel // 8 + tl.arange(0, BLOCK_N // 8)[None, :]
    bytes_per_pixel = tl.cdiv(channels, 8)
    return pixel_pointers(relu_mask, pixel, bytes_per_pixel) + byte, exists[:, None] & (byte < bytes_per_pixel)


@triton.jit
def _store_mask(
    passes: tl.tensor, relu_mask: tl.tensor, pixel: tl.tensor, exists: tl.tensor, first_channel: int, channels: int
) -> None:
    """Pack a block of booleans into the mask, eight channels to a byte."""
    mask_bytes, byte_exists = _mask_pointers(relu_mask, pixel, exists, first_channel, channels, passes.shape[1])
    bits = tl.reshape(passes.to(tl.int32), (passes.shape[0], passes.shape[1] // 8, 8))
    tl.store(mask_bytes, tl.sum(bits << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), byte_exists)
