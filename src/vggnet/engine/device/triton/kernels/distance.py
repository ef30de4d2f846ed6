"""The weighted distance between two feature maps, and its gradient, in one pass."""

import triton
import triton.language as tl

from vggnet.engine import backend

ABSOLUTE = tl.constexpr(backend.ABSOLUTE)
CHARBONNIER = tl.constexpr(backend.CHARBONNIER)
UNIT_SQUARED = tl.constexpr(backend.UNIT_SQUARED)
UNIT_EPSILON = tl.constexpr(backend.UNIT_EPSILON)


@triton.jit(do_not_specialize=["height", "width"])
def distance(
    x: tl.tensor,
    x_strides: tl.tuple,
    y: tl.tensor,
    y_strides: tl.tuple,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    weights: tl.tensor,
    scale: float,
    squared_epsilon: float,
    partial_sums: tl.tensor,
    grad_x: tl.tensor,
    channels: int,
    height: int,
    width: int,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sum the distance over BLOCK_M pixels of one image. Unless `grad_x` is None, store the gradient there.

    Strides are those of an image, a row and a pixel. `grad_x` has the strides of `x`, and may be the same memory.
    `mask` has one channel, or is None.
    """
    blocks = tl.cdiv(height * width, BLOCK_M)
    image, pixel = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_N)[None, :]
    exists = (pixel < height * width)[:, None] & (channel < channels)
    x_offsets = _offsets(x_strides, image, pixel, width) + channel
    a = tl.load(x + x_offsets, exists, 0.0).to(tl.float32)
    b = tl.load(y + _offsets(y_strides, image, pixel, width) + channel, exists, 0.0).to(tl.float32)
    weight = scale * tl.load(weights + tl.broadcast_to(channel, a.shape), exists, 0.0)
    if mask is not None:
        weight *= tl.load(mask + _offsets(mask_strides, image, pixel, width), (pixel < height * width)[:, None], 0.0)
    difference = a - b
    if KIND == UNIT_SQUARED:
        a_norm = tl.sqrt_rn(tl.sum(a * a, 1))[:, None]
        a_scale = 1 / (a_norm + UNIT_EPSILON)
        b_scale = 1 / (tl.sqrt_rn(tl.sum(b * b, 1))[:, None] + UNIT_EPSILON)
        # In this form equal pixels give exactly zero, however the multiplications are fused.
        difference = difference * a_scale + b * (a_scale - b_scale)
    if KIND == ABSOLUTE:
        grad = weight * tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, difference))
        tl.store(partial_sums + tl.program_id(0), tl.sum(grad * difference))
    elif KIND == CHARBONNIER:
        root = tl.sqrt_rn(difference * difference + squared_epsilon)
        grad = weight * difference / root
        tl.store(partial_sums + tl.program_id(0), tl.sum(weight * root))
    else:
        grad = 2 * weight * difference
        tl.store(partial_sums + tl.program_id(0), tl.sum(grad * difference) / 2)
    if grad_x is not None:
        if KIND == UNIT_SQUARED:  # back through the division by the norm
            radial = tl.sum(grad * a, 1)[:, None] * a_scale / tl.where(a_norm == 0, 1.0, a_norm)
            grad = (grad - radial * a) * a_scale
        tl.store(grad_x + x_offsets, grad, exists)


@triton.jit
def _offsets(strides: tl.tuple, image: tl.tensor, pixel: tl.tensor, width: int) -> tl.tensor:
    row, column = (pixel // width).to(tl.int64), (pixel % width).to(tl.int64)
    return (image.to(tl.int64) * strides[0] + row * strides[1] + column * strides[2])[:, None]
