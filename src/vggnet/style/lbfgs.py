"""L-BFGS for an image under a network's loss, at one gradient a step."""

from collections import deque
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MAX_HISTORY, HISTORY_BYTES = 5, 250_000_000
"""A longer history gains next to nothing, and even one pair keeps most of the gain."""
FIRST_STEP, MAX_STEP = 0.01, 0.05
"""The root mean square of the pixels' change."""
BOLDNESS = 2.0
"""The usual initial scale, s·y / y·y, is too timid where ReLUs and pools make the gradient rough."""
CHROMA_SHARE, FINE_SHARE = 0.3, 0.08
"""How far colour, and the finest detail in brightness, move beside broad areas of brightness."""
POWER_DECAY, POWER_WINDOW, POWER_FLOOR = 0.9, 7, 0.1


class Pair(NamedTuple):
    """A change in the pixels, the change in the gradient that it made, and their dot product."""

    s: Tensor
    y: Tensor
    curvature: float


class LBFGS:
    """Limited-memory BFGS on contiguous (1, C, H, W) pixels, with a preconditioner in place of a line search.

    A step that raises the loss is taken back, and still teaches its curvature. `torch.optim.LBFGS` has no
    preconditioner, and does not see that pixels were clamped.
    """

    def __init__(self, pixels: Tensor) -> None:
        self._pixels = pixels
        self._pairs: deque[Pair] = deque(maxlen=history_for(pixels.nbytes))
        self._power = torch.zeros_like(pixels[:, :1])
        """A running mean of the squared gradient about each pixel."""
        self._best: tuple[Tensor, Tensor] | None = None
        """The pixels and the gradient at the lowest loss."""
        self._best_loss = inf
        self._scale: float | None = None
        self._trust = 1.0

    def step(self, grad: Tensor, loss: float) -> None:
        self._power.lerp_(box_blur(grad.square().sum(1, keepdim=True), POWER_WINDOW), 1 - POWER_DECAY)
        is_better = self._best is None or loss <= self._best_loss
        pair = self._go_on(grad) if is_better else self._go_back(grad)
        self._best_loss, self._trust = (loss, 1) if is_better else (self._best_loss, self._trust / 2)
        if not (mean_power := float(self._power.mean())) > 0:
            return
        gains = (self._power / mean_power).add_(POWER_FLOOR).rsqrt_()
        if pair and pair.curvature > 0:
            self._pairs.append(pair)
            self._scale = BOLDNESS * pair.curvature / _dot(pair.y, _precondition(pair.y.clone(), gains))
        direction = self._direction(gains)
        if length := (_dot(direction, direction) / direction.numel()) ** 0.5:
            factor = FIRST_STEP / length if self._scale is None else min(1, MAX_STEP / length)
            self._pixels.sub_(direction, alpha=self._trust * factor)
        if len(self._pairs) == self._pairs.maxlen:  # the next will replace it, and the loss needs the memory
            self._pairs.popleft()

    def _go_on(self, grad: Tensor) -> Pair | None:
        """Make these pixels the best, and return the pair that led here."""
        before, self._best = self._best, (self._pixels.clone(), grad)
        return None if before is None else _pair(before[0].neg_().add_(self._pixels), before[1].neg_().add_(grad))

    def _go_back(self, grad: Tensor) -> Pair:
        """Restore the best pixels, and return the pair that led away from them."""
        assert self._best
        best_pixels, best_grad = self._best
        pair = _pair(self._pixels - best_pixels, grad.sub_(best_grad))
        self._pixels.copy_(best_pixels)
        return pair

    def _direction(self, gains: Tensor) -> Tensor:
        """Return the estimated inverse Hessian times the gradient, by the two-loop recursion."""
        assert self._best
        direction, alphas = self._best[1].clone(), []
        for s, y, curvature in reversed(self._pairs):
            alphas.append(_dot(s, direction) / curvature)
            direction.sub_(y, alpha=alphas[-1])
        _precondition(direction, gains).mul_(self._scale or 1)
        for s, y, curvature in self._pairs:
            direction.add_(s, alpha=alphas.pop() - _dot(y, direction) / curvature)
        return direction


def history_for(image_bytes: int) -> int:
    """Return how many pairs are kept for an image of this size. Each is two copies of it."""
    return max(1, min(MAX_HISTORY, HISTORY_BYTES // (2 * image_bytes)))


def box_blur(maps: Tensor, side: int) -> Tensor:
    """Return the mean of the square about each pixel."""
    return functional.avg_pool2d(maps, side, 1, side // 2, count_include_pad=False)


def _precondition(grad: Tensor, gains: Tensor) -> Tensor:
    """Multiply by a guess at the inverse Hessian, in place. It is symmetric and positive definite.

    The loss curves most in fine detail, in colour, and where its gradient has been large, which `gains` make up for.
    """
    broad = brightness = grad.mul_(gains).mean(1, keepdim=True)
    for _ in range(2):
        broad = functional.avg_pool2d(broad, 3, 1, 1)  # padded with zeros, to be symmetric
    broad.mul_(1 - FINE_SHARE).add_(brightness, alpha=FINE_SHARE - CHROMA_SHARE)
    return grad.mul_(CHROMA_SHARE).add_(broad).mul_(gains)


def _pair(s: Tensor, y: Tensor) -> Pair:
    return Pair(s, y, _dot(s, y))


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())
