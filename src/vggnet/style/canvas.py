"""A picture under Adam. All is done in place, since at print size one copy is hundreds of megabytes."""

from collections.abc import Callable
from math import cos, pi, sqrt

import torch
from torch import Tensor
from torch.nn import functional

from vggnet.style.sizes import Size

RATE, DECAYS = 0.025, (0.9, 0.99)
SMOOTHNESS = 10.0
"""The weight of half the mean squared difference between neighbours."""


class Canvas:
    def __init__(self, pixels: Tensor, size: Size) -> None:
        self.pixels = functional.interpolate(pixels, size[::-1], mode="bicubic").clamp_(0, 1)
        self._mean, self._power, self._steps = torch.zeros_like(self.pixels), torch.zeros_like(self.pixels), 0

    def descend(self, loss: Callable[[Tensor], Tensor], steps: int) -> float:
        """Take the next of this many steps. They shrink towards the last, which leaves no jitter."""
        with torch.enable_grad():
            x = self.pixels.detach().requires_grad_()
            value = loss(x)
            (gradient,) = torch.autograd.grad(value, x)
        self._add_smoothness(gradient.mul_(x.numel()))
        self._steps += 1
        self._mean.lerp_(gradient, 1 - DECAYS[0])
        self._power.lerp_(gradient.square_(), 1 - DECAYS[1])
        unbiased = sqrt(1 - DECAYS[1] ** self._steps) / (1 - DECAYS[0] ** self._steps)
        rate = RATE * (1 + cos(pi * self._steps / (steps + 1))) / 2
        spread = torch.sqrt(self._power, out=gradient).add_(1e-8)
        self.pixels.addcdiv_(self._mean, spread, value=-rate * unbiased).clamp_(0, 1)
        return value.item()

    def _add_smoothness(self, gradient: Tensor) -> None:
        for x, slopes in ((self.pixels, gradient), (self.pixels.mT, gradient.mT)):
            for own, neighbour in ((slice(1, None), slice(-1)), (slice(-1), slice(1, None))):
                slopes[..., own].add_(x[..., own], alpha=SMOOTHNESS).sub_(x[..., neighbour], alpha=SMOOTHNESS)
