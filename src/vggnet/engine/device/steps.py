"""Every layer's forward and backward pass in PyTorch's own operations, with as little as possible kept between them.

Autograd keeps each convolution's input, and eight bytes for each pooled value. With frozen weights a convolution needs
nothing, a ReLU one bit for each value, and VGG's pool three bits for each window.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vggnet.architecture import LRN, GlobalMaxPool, GlobalPool, L2Pool, MaxPool, Pool, Shape
from vggnet.architecture.layers import L2_POOL_EPSILON
from vggnet.engine.device.filters import DeviceFilters, channels_last, new_maps
from vggnet.engine.plan import Stage

type GetFilters = Callable[[], DeviceFilters]
"""Uploads them at its first call, so that a step that is only asked for its sizes touches no device."""
type Upload = Callable[[tuple[tuple[float, ...], ...]], Tensor]
"""Returns a small table of numbers on the device, in float32."""

ALIGNMENT = 16
"""Of each part of the tape, in bytes. Any type can then view it, and Triton need not recompile for its address."""
LOWEST_BITS = 0x01010101
"""The lowest bit of each byte in a word."""


class Step(ABC):
    """One or more layers, for an input of one shape. Maps are (N, C, H, W), dense and channels last.

    `saved` is the step's part of the tape: `saved_bytes` for each image, or None in a call that needs no gradient.
    """

    saved_bytes = 0

    @abstractmethod
    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        """Return the output."""

    @abstractmethod
    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        """Return the input's gradient, given the output's, which it may overwrite."""

    def add_backward(self, grad: Tensor, saved: Tensor, total: Tensor) -> Tensor:
        """Add the input's gradient to `total`, and return that."""
        return total.add_(self.backward(grad, saved))


def steps_for(stage: Stage, shape: Shape, filters: GetFilters | None, upload: Upload) -> Iterator[Step]:
    """Yield a stage's steps. A ReLU follows its max-pool, which gives the same result and leaves less to do."""
    if filters:
        yield Convolve(filters, shape)
        shape = stage.conv.output(shape) if stage.conv else shape
    if stage.pool:
        yield _pool_step(stage.pool, shape, upload)
        shape = stage.pool.output(shape)
    if stage.relu:
        yield Rectify(shape, in_place=filters is not None)
    if stage.lrn:
        yield NormaliseLocally(stage.lrn, shape)
    if not (filters or stage.pool or stage.relu or stage.lrn):
        yield Copy()


def _pool_step(pool: Pool | GlobalPool, shape: Shape, upload: Upload) -> Step:
    if isinstance(pool, MaxPool) and pool.halves and not pool.round_up:
        return HalveByMax(shape)
    if isinstance(pool, MaxPool | GlobalMaxPool):
        return PoolByMax(pool, shape)
    return PoolByL2(pool, shape, upload) if isinstance(pool, L2Pool) else PoolByMean(pool, shape)


class Copy(Step):
    """A stage with no layer, such as a dropout alone."""

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        return x.clone()

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        return grad


class Preprocess(Step):
    """Normalises images of any strides and type. Their gradient is float32, in planes."""

    def __init__(self, mean_and_std: Callable[[], Tensor], dtype: torch.dtype) -> None:
        self._mean_and_std, self._dtype = mean_and_std, dtype

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        mean, std = self._mean_and_std()[:, :, None, None]
        return channels_last((x - mean).div_(std), self._dtype)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        std = self._mean_and_std()[1, :, None, None]
        return torch.div(grad, std, out=std.new_empty(grad.shape))


class Convolve(Step):
    """A convolution with its batch norm, or batch norm alone."""

    def __init__(self, filters: GetFilters, shape: Shape) -> None:
        self._filters, self._shape = filters, shape

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        return self._filters().forward(x)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        return self._filters().backward(grad, self._shape)


class Rectify(Step):
    """A ReLU. It saves which values it stops."""

    def __init__(self, shape: Shape, in_place: bool) -> None:
        self._in_place = in_place
        self.saved_bytes = aligned(prod(shape), bits_each=1)

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        if saved is not None:
            flags, stopped = _new_flags(saved, x)
            torch.le(x, 0, out=stopped)  # in this form a NaN's gradient passes
            _pack(flags, saved)
        return functional.relu(x, self._in_place)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        return grad.masked_fill_(_unpack(saved, grad), 0)


class HalveByMax(Step):
    """VGG's 2x2 max-pool, as two rounds between neighbours: along the rows, and then down the columns.

    It saves where the second of a pair wins. Of tied pixels the first wins, as in PyTorch.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._rows, self._columns = shape.height // 2 * 2, shape.width // 2 * 2
        self._quarter = aligned(shape.channels * self._rows * self._columns // 4, bits_each=1)
        self.saved_bytes = 3 * self._quarter

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        across, down = (None, None) if saved is None else self._rounds(saved, len(x))
        wide = _larger(*_pairs(x[:, :, : self._rows, : self._columns], 3), across)
        return channels_last(_larger(*_pairs(wide, 2), down), x.dtype)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        return self.add_backward(grad, saved, new_maps(grad, len(grad), self._shape).zero_())

    def add_backward(self, grad: Tensor, saved: Tensor, total: Tensor) -> Tensor:
        across, down = self._rounds(saved, len(grad))
        covered = total[:, :, : self._rows, : self._columns]
        right_wins = _unpack(across, _pairs(covered, 3)[0])
        for row, row_grad, wins in zip(
            _pairs(covered, 2), _shares(grad, _unpack(down, grad)), _pairs(right_wins, 2), strict=True
        ):
            for pixel, pixel_grad in zip(_pairs(row, 3), _shares(row_grad, wins), strict=True):
                pixel.add_(pixel_grad)
        return total

    def _rounds(self, saved: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        first = 2 * self._quarter * batch_size
        return saved[:first], saved[first:]


class PoolByMax(Step):
    """Any other max-pool. It saves each winner's place in its plane."""

    def __init__(self, pool: MaxPool | GlobalMaxPool, shape: Shape) -> None:
        self._shape = shape
        *self._window, self._round_up = _window(pool, shape)
        self.saved_bytes = aligned(prod(pool.output(shape)), bits_each=32)

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        output, winners = torch.ops.aten.max_pool2d_with_indices(x, *self._window, 1, self._round_up)
        if saved is not None:
            _as_maps(saved.view(torch.int32), winners.shape).copy_(winners)
        return channels_last(output, x.dtype)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        winners, x = _as_maps(saved.view(torch.int32), grad.shape).long(), new_maps(grad, len(grad), self._shape)
        grad_input = torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *self._window, 1, self._round_up, winners)
        return channels_last(grad_input, grad.dtype)


class PoolByMean(Step):
    """An average pool, which saves nothing."""

    def __init__(self, pool: Pool | GlobalPool, shape: Shape) -> None:
        self._shape, self._window = shape, _window(pool, shape)

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        return channels_last(functional.avg_pool2d(x, *self._window), x.dtype)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        x = new_maps(grad, len(grad), self._shape)
        return channels_last(torch.ops.aten.avg_pool2d_backward(grad, x, *self._window, True, None), grad.dtype)


class KeepsInput(Step):
    """A layer whose gradient depends on its input's values. It computes in float32, since squares overflow float16."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.saved_bytes = aligned(prod(shape), bits_each=32)

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        wide = x.float() if saved is None else _as_maps(saved.view(torch.float32), x.shape).copy_(x)
        return channels_last(self._output(wide), x.dtype)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        x = _as_maps(saved.view(torch.float32), (len(grad), *self._shape))
        return channels_last(self._gradient(x, grad.float()), grad.dtype)

    @abstractmethod
    def _output(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _gradient(self, x: Tensor, grad: Tensor) -> Tensor: ...


class PoolByL2(KeepsInput):
    """The root of the mean square under a Hann window."""

    def __init__(self, pool: L2Pool, shape: Shape, upload: Upload) -> None:
        super().__init__(shape)
        self._pool, self._upload = pool, upload
        self._window: dict[str, Any] = {"stride": pool.stride, "padding": pool.padding, "groups": shape.channels}

    def _output(self, x: Tensor) -> Tensor:
        return functional.conv2d(x.square(), self._weight(), **self._window).add_(L2_POOL_EPSILON).sqrt_()

    def _gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        pool = self._pool
        unseen = [(side + pool.total_padding - pool.kernel) % pool.stride for side in self._shape[1:]]
        spread = functional.conv_transpose2d(
            grad.div_(self._output(x)), self._weight(), output_padding=unseen, **self._window
        )
        return spread.mul_(x)

    def _weight(self) -> Tensor:
        return self._upload(tuple(map(tuple, self._pool.window))).repeat(self._shape.channels, 1, 1, 1)


class NormaliseLocally(KeepsInput):
    """Local response normalisation."""

    def __init__(self, lrn: LRN, shape: Shape) -> None:
        super().__init__(shape)
        self._lrn = lrn

    def _output(self, x: Tensor) -> Tensor:
        return self._base(x).pow_(-self._lrn.beta).mul_(x)

    def _gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        lrn, base = self._lrn, self._base(x)
        direct = grad.mul_(base.pow(-lrn.beta))
        through_base = self._neighbours(direct * x / base, before=(lrn.size - 1) // 2)
        return direct.addcmul_(x, through_base, value=-2 * lrn.alpha * lrn.beta)

    def _base(self, x: Tensor) -> Tensor:
        return self._neighbours(x.square(), before=self._lrn.size // 2).mul_(self._lrn.alpha).add_(self._lrn.k)

    def _neighbours(self, x: Tensor, before: int) -> Tensor:
        """Return the sums over a window of channels, which starts this many before each."""
        size = self._lrn.size
        return functional.pad(x.movedim(1, -1), (before, size - 1 - before)).unfold(-1, size, 1).sum(-1).movedim(-1, 1)


def aligned(count: int, bits_each: int) -> int:
    """Return the bytes that these values take on the tape."""
    return (count * bits_each + 8 * ALIGNMENT - 1) // (8 * ALIGNMENT) * ALIGNMENT


def _window(pool: Pool | GlobalPool, shape: Shape) -> tuple[list[int], list[int], list[int], bool]:
    """Return a pool's kernel, stride, padding and rounding, as PyTorch takes them."""
    if isinstance(pool, GlobalPool):
        return [shape.height, shape.width], [1, 1], [0, 0], False
    return [pool.kernel] * 2, [pool.stride] * 2, [pool.padding] * 2, pool.round_up


def _pairs(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the even and the odd rows, or columns."""
    even, odd = torch.unflatten(x, axis, (-1, 2)).unbind(axis + 1)
    return even, odd


def _larger(first: Tensor, second: Tensor, saved: Tensor | None) -> Tensor:
    if saved is not None:
        flags, second_wins = _new_flags(saved, first)
        torch.gt(second, first, out=second_wins)
        _pack(flags, saved)
    return torch.maximum(first, second)


def _shares(grad: Tensor, second_wins: Tensor) -> Iterator[Tensor]:
    """Yield the gradient of the first of each pair, and then of the second."""
    yield torch.where(second_wins, 0, grad)
    yield torch.where(second_wins, grad, 0)


def _as_maps(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """View the start of a flat tensor as maps."""
    images, channels, height, width = shape
    return values[: prod(shape)].view(images, height, width, channels).movedim(-1, 1)


def _new_flags(saved: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return a boolean for each bit of `saved`, and the view of them as maps that the caller must fill."""
    flags = saved.new_empty(8 * len(saved), dtype=torch.bool)
    if like.numel() < len(flags):
        flags[like.numel() :].zero_()
    return flags, _as_maps(flags, like.shape)


def _pack(flags: Tensor, saved: Tensor) -> None:
    """Store booleans as bits, four at a time. Each eighth of them takes its own bit of every byte."""
    words = flags.view(torch.int32).view(8, -1).bitwise_left_shift_(_bit_numbers(saved))
    torch.sum(words, 0, dtype=torch.int32, out=saved.view(torch.int32))


def _unpack(saved: Tensor, like: Tensor) -> Tensor:
    """Return the booleans that `_pack` has stored, as maps."""
    words = (saved.view(torch.int32) >> _bit_numbers(saved)).bitwise_and_(LOWEST_BITS)
    return _as_maps(words.view(-1).view(torch.bool), like.shape)


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.int32, device=like.device)[:, None]
