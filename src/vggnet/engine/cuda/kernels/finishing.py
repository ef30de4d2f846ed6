"""What follows a convolution's sums (bias, ReLU and a 2x2 max-pool), and the way back through those.

The tape has one gate for each sum: a bit that says whether the gradient passes the ReLU and the pool there.
"""

import triton
import triton.language as tl

from vggnet.engine.cuda.kernels.positions import SIZES, corners, locate, own_block, start_of, top_left, unravel


@triton.jit
def end_stage(
    sums: tl.tensor,
    inside: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    gates: tl.tensor,
    images: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    RELU: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Store what becomes of this program's sums. The pool comes first, which changes nothing and leaves less to do.

    `bias` and `gates` may be None.
    """
    ROWS: tl.constexpr = sums.shape[0]
    first, first_channel = own_block(channels, ROWS, sums.shape[1])
    channel = first_channel + tl.arange(0, sums.shape[1])[None, :]
    if RUN:
        window = corners(tl.where(inside[:, None], sums, float("-inf")), RUN)
        largest = _larger(_larger(window[0], window[1]), _larger(window[2], window[3]))
        image, y, x = top_left(first // 4 + tl.arange(0, ROWS // 4), height, width)
        values, pixel = largest, (image * pooled_height + y // 2) * pooled_width + x // 2
        exists = (image < images) & (y // 2 < pooled_height) & (x // 2 < pooled_width)
    else:
        values, pixel = sums, first + tl.arange(0, ROWS)
        exists = pixel < images * height * width
    if bias is not None:
        values += tl.load(bias + channel, channel < channels, 0.0)
    passes = tl.full(values.shape, 1, tl.int1)
    if RELU:
        passes = ~(values <= 0)  # in this form a NaN stays
        values = tl.where(passes, values, 0.0)
    tl.store(start_of(target, pixel, channels) + channel, values, exists[:, None] & (channel < channels))

    if gates is not None:
        if RUN:
            for corner in tl.static_range(4):
                wins = passes & ~(window[corner] < largest)
                passes &= ~wins  # of tied pixels the first wins, as in PyTorch
                pixel = (image * height + y + corner // 2) * width + x + corner % 2
                _store_gates(
                    wins,
                    gates,
                    pixel,
                    exists & (y + corner // 2 < height) & (x + corner % 2 < width),
                    first_channel,
                    channels,
                )
        else:
            _store_gates(passes, gates, pixel, exists, first_channel, channels)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _gate_bytes(
    gates: tl.tensor, pixel: tl.tensor, exists: tl.tensor, first_channel: int, channels: int, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    byte, each = first_channel // 8 + tl.arange(0, COLUMNS // 8)[None, :], tl.cdiv(channels, 8)
    return start_of(gates, pixel, each) + byte, exists[:, None] & (byte < each)


@triton.jit
def _store_gates(
    passes: tl.tensor, gates: tl.tensor, pixel: tl.tensor, exists: tl.tensor, first_channel: int, channels: int
) -> None:
    place, is_kept = _gate_bytes(gates, pixel, exists, first_channel, channels, passes.shape[1])
    bits = tl.reshape(passes.to(tl.int32), (passes.shape[0], passes.shape[1] // 8, 8))
    tl.store(place, tl.sum(bits << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), is_kept)


@triton.jit(do_not_specialize=SIZES)
def finish(
    source: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    gates: tl.tensor,
    images: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    RELU: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For sums that are in memory. Without a pool, the target may be the source."""
    first, first_channel = own_block(channels, ROWS, COLUMNS)
    if RUN:
        image, y, x, inside = locate(first, images, height, width, ROWS, RUN)
        pixel = (image * height + y) * width + x
    else:
        pixel = first + tl.arange(0, ROWS)
        inside = pixel < images * height * width
    channel = first_channel + tl.arange(0, COLUMNS)[None, :]
    sums = tl.load(start_of(source, pixel, channels) + channel, inside[:, None] & (channel < channels), 0.0)
    sums = sums.to(tl.float32)
    end_stage(
        sums, inside, bias, target, gates, images, height, width, pooled_height, pooled_width, channels, RELU, RUN
    )


@triton.jit(do_not_specialize=SIZES)
def finish_backward(
    given: tl.tensor,
    target: tl.tensor,
    gates: tl.tensor,
    images: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channels: int,
    ADDS: tl.constexpr,
    POOL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From the gradient of a stage's output to that of its sums. Without a pool, the target may be `given`."""
    first, first_channel = own_block(channels, ROWS, COLUMNS)
    pixel, channel = first + tl.arange(0, ROWS), first_channel + tl.arange(0, COLUMNS)[None, :]
    inside = pixel < images * height * width
    output, is_used = pixel, inside
    if POOL:
        image, y, x = unravel(pixel, height, width)
        output = (image * pooled_height + y // 2) * pooled_width + x // 2
        is_used &= (y // 2 < pooled_height) & (x // 2 < pooled_width)
    values = tl.load(start_of(given, output, channels) + channel, is_used[:, None] & (channel < channels), 0.0)
    values = values.to(tl.float32)
    if gates is not None:
        at, is_kept = _gate_bytes(gates, pixel, is_used, first_channel, channels, COLUMNS)
        bits = tl.load(at, is_kept, 0).to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
        values = tl.where(tl.reshape(bits & 1, (ROWS, COLUMNS)) != 0, values, 0.0)
    place, exists = start_of(target, pixel, channels) + channel, inside[:, None] & (channel < channels)
    if ADDS:
        values += tl.load(place, exists, 0.0).to(tl.float32)
    tl.store(place, values, exists)
