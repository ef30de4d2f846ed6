"""What a stylised image minimises: the content and style terms, and a penalty on noise."""

import warnings
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from vggnet.images.boxes import Size
from vggnet.nn.losses.fused import LIVE_MAPS
from vggnet.nn.losses.modules import PerceptualLoss
from vggnet.nn.losses.terms import Difference, Gram, Term
from vggnet.synthesis import Optimiser

CONTENT_LAYERS = {"relu4_2": 0.3}
STYLE_LAYERS = {"relu1_1": 4.0, "relu2_1": 2.0, "relu3_1": 1.0, "relu4_1": 0.6, "relu5_1": 0.3}
SMOOTHNESS = 10.0
"""The weight of half the mean squared difference between neighbouring pixels."""
TILED_WORK = 1.5
"""Tiles go forward twice, since the Gram matrices must be known before any of them goes back."""


class StyleLoss(PerceptualLoss):
    """The content and Gram terms of Gatys et al., for images in [0, 1].

    A higher `strength` weakens the content's term, and None leaves it out.
    """

    def __init__(self, strength: float | None, **options: Any) -> None:
        content = {} if strength is None else {name: weight / strength for name, weight in CONTENT_LAYERS.items()}
        super().__init__(content, style=STYLE_LAYERS, value_range=(0, 1), distance="l2", **options)

    def balance(self, *targets: Tensor) -> None:
        """Divide each term by its target's mean square, so that the same defaults suit weights of any scale."""
        objective = self._objective.value
        objective.terms = tuple(map(_relative_to_target, objective.terms, targets, strict=True))

    def demand(self, size: Size, device: torch.device) -> tuple[float, int]:
        """Return about what a step takes at a size: its work, as pixels of an image in one piece, and its bytes."""
        objective, (width, height) = self._objective.value, size
        widest = max(map(prod, objective.tiler.shapes(height, width).values()))
        pixel_bytes = (LIVE_MAPS + 1) * torch.float32.itemsize * widest / (width * height)
        with warnings.catch_warnings(action="ignore"):  # the step itself warns of a budget that is too small
            _, tiles = objective.tiler.split(1, height, width, int(objective.budget(device) / pixel_bytes))
        areas = [prod(span.stop - span.start for span in tile) for tile in tiles]
        return sum(areas) * (TILED_WORK if len(tiles) > 1 else 1), int(max(areas) * pixel_bytes)


def _relative_to_target(term: Term, target: Tensor) -> Term:
    if isinstance(term, Gram):
        return replace(term, weight=term.weight / _mean_square(target / target.shape[1]))
    assert isinstance(term, Difference)
    return replace(term, weights=term.weights / _mean_square(target))


def _mean_square(target: Tensor) -> float:
    return float(target.square().mean()) or 1


@dataclass(frozen=True)
class Smoothed:
    """An optimiser of (1, C, H, W) pixels that also minimises the differences between neighbours.

    The penalty's gradient is added in place, since at print size each copy in autograd is hundreds of megabytes.
    """

    optimiser: Optimiser
    pixels: Tensor

    def step(self, grad: Tensor, loss: float) -> None:
        weight = SMOOTHNESS / self.pixels.numel()
        for axis in (2, 3):
            differences = self.pixels.diff(dim=axis)
            grad.narrow(axis, 1, differences.shape[axis]).add_(differences, alpha=weight)
            grad.narrow(axis, 0, differences.shape[axis]).sub_(differences, alpha=weight)
            loss += weight / 2 * float(differences.square_().sum())
            del differences
        self.optimiser.step(grad, loss)
