"""The loop that makes images by gradient descent on a loss, from a small size up to the wanted one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import cos, pi, prod, sqrt
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from vggnet.images.boxes import Size

type Loss = Callable[[Tensor], Tensor]
"""Gives the scalar to minimise, for (N, C, H, W) images in [0, 1]."""


class Level(NamedTuple):
    """A width and height to work at, and the steps to take there."""

    size: Size
    steps: int


@dataclass(frozen=True)
class Iterate:
    """The state after a step."""

    size: Size
    done: float
    """The share of the whole work, from 0 to 1, counted in pixels times steps."""
    loss: float
    """The loss before the step."""
    pixels: Callable[[], Tensor]
    """Returns the images as they are at the time of that call. A later step may overwrite the tensor."""


class Parametrisation:
    """What the optimiser changes in place of the images. This one is the pixels themselves, kept in [0, 1]."""

    def encode(self, pixels: Tensor) -> Tensor:
        """Return the real parameters that stand for these images. It is called at the start of each level."""
        return pixels

    def decode(self, parameters: Tensor) -> Tensor:
        """Return the images, differentiably."""
        return parameters

    def project(self, parameters: Tensor) -> None:
        """Bring the parameters back into their range after a step, in place."""
        parameters.clamp_(0, 1)


class Optimiser(Protocol):
    """Changes a tensor of parameters in place."""

    def step(self, grad: Tensor, loss: float) -> None:
        """Take a step from the gradient and the loss at the parameters. It may overwrite `grad`."""


class Adam:
    """Adam (arXiv 1412.6980), with a learning rate that falls along a cosine over `steps`, which leaves no jitter.

    It is written out because `torch.optim.Adam` allocates a temporary as large as the image, which at print size is
    hundreds of megabytes.
    """

    def __init__(
        self, parameters: Tensor, steps: int, *, learning_rate: float, betas: tuple[float, float] = (0.9, 0.99)
    ) -> None:
        self._parameters, self._steps, self._learning_rate, self._betas = parameters, steps, learning_rate, betas
        self._exp_avg, self._exp_avg_sq = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self._step = 0

    def step(self, grad: Tensor, loss: float) -> None:
        beta1, beta2 = self._betas
        self._step += 1
        grad.mul_(grad.numel())  # the gradient of a mean over pixels would be lost beside the epsilon
        self._exp_avg.lerp_(grad, 1 - beta1)
        self._exp_avg_sq.lerp_(grad.square_(), 1 - beta2)
        bias_correction = sqrt(1 - beta2**self._step) / (1 - beta1**self._step)
        learning_rate = self._learning_rate * (1 + cos(pi * self._step / (self._steps + 1))) / 2
        denominator = torch.sqrt(self._exp_avg_sq, out=grad).add_(1e-8)
        self._parameters.addcdiv_(self._exp_avg, denominator, value=-learning_rate * bias_correction)


def resize(pixels: Tensor, size: Size) -> Tensor:
    """Return a copy of (N, C, H, W) images in [0, 1] at this width and height."""
    shrinks = size[0] < pixels.shape[3]
    return functional.interpolate(pixels, size[::-1], mode="bicubic", antialias=shrinks).clamp_(0, 1)


def optimise(
    pixels: Tensor,
    levels: Sequence[Level],
    loss_at: Callable[[Size], Loss],
    optimiser: Callable[[Tensor, int], Optimiser],
    *,
    parametrisation: Parametrisation | None = None,
    resize: Callable[[Tensor, Size], Tensor] = resize,
) -> Iterator[Iterate]:
    """Minimise a loss from these (N, C, H, W) images in [0, 1], and yield after each step.

    At each level, the first too, `resize` makes a copy of the images at its size, `loss_at` makes its loss, and
    `optimiser` is called with the parameters and the number of steps. It does not run in `torch.inference_mode`.

    >>> from functools import partial
    >>> start, levels = torch.zeros(1, 3, 4, 4), [Level((4, 4), 40), Level((8, 8), 10)]
    >>> to_grey = lambda size: lambda x: (x - 0.5).square().mean()
    >>> *_, last = optimise(start, levels, to_grey, partial(Adam, learning_rate=0.05))
    >>> last.done, last.pixels().shape, round(float(last.pixels().mean()), 1)
    (1.0, torch.Size([1, 3, 8, 8]), 0.5)
    """
    space = parametrisation or Parametrisation()
    parameters: Tensor | None = None

    def current() -> Tensor:
        return pixels if parameters is None else space.decode(parameters)

    work, total_work = 0, sum(prod(size) * steps for size, steps in levels)
    for size, steps in levels:
        loss = loss_at(size)
        pixels = resize(current(), size)
        parameters = space.encode(pixels)
        stepper = optimiser(parameters, steps)
        for _ in range(steps):
            value = _step(parameters, space, loss, stepper)
            work += prod(size)
            yield Iterate(size, work / total_work, value, current)
        del loss, stepper  # before the next, larger ones are made


def _step(parameters: Tensor, space: Parametrisation, loss: Loss, optimiser: Optimiser) -> float:
    """Take one step, and return the loss before it."""
    with torch.enable_grad():
        leaf = parameters.detach().requires_grad_()
        value = loss(space.decode(leaf))
        (grad,) = torch.autograd.grad(value, leaf)
    before = value.item()
    optimiser.step(grad, before)
    space.project(parameters)
    return before
