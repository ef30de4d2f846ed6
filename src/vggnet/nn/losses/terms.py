"""The terms of a loss, each of which compares one layer's (N, C, H, W) maps `x` and `y`.

A term is a function of sums over positions. Those add up across tiles, so tiling changes nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from vggnet.engine.backend import ABSOLUTE, UNIT_EPSILON, UNIT_SQUARED

PIXELS = ""
"""Stands for the image itself where a layer is named."""
TARGET_PIXELS = "pixels"
"""The key under which an encoded target keeps its pixels, which show an L1 term where the two images agree."""

Gradient = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """One summand of a loss."""

    layer: str

    @property
    def key(self) -> str:
        """The name of its target among encoded features."""
        return f"map:{self.layer}"

    @abstractmethod
    def sums(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the sums over these positions, with the images along the first axis."""

    @abstractmethod
    def value(self, sums: Tensor, positions: int) -> Tensor:
        """Return the term, (N,), from the sums over all positions."""


@dataclass(frozen=True, eq=False)
class Difference(Term):
    """The mean over positions of `sum(weights * |x - y|)`, or of the squares, or of those between unit vectors."""

    kind: int
    weights: Tensor

    def map(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the distance at each position, (N, 1, H, W)."""
        difference = _unit(x) - _unit(y) if self.kind == UNIT_SQUARED else x - y
        errors = difference.abs() if self.kind == ABSOLUTE else difference.square()
        return (errors * _moved_to(self.weights, errors)[:, None, None]).sum(1, keepdim=True)

    def sums(self, x: Tensor, y: Tensor) -> Tensor:
        return self.map(x, y).sum((1, 2, 3))

    def value(self, sums: Tensor, positions: int) -> Tensor:
        return sums / positions


class Statistic(Term):
    """A term whose gradient at any position depends on the whole map."""

    @abstractmethod
    def gradient(self, sums: Tensor, positions: int) -> Gradient:
        """Return a function from any part of the maps to that part of the value's gradient for `x`."""


@dataclass(frozen=True, eq=False)
class Gram(Statistic):
    """The mean squared difference of Gram matrices, each divided by C H W. `y` may be its mean products already."""

    weight: float

    @property
    def key(self) -> str:
        return f"gram:{self.layer}"

    def sums(self, x: Tensor, y: Tensor) -> Tensor:
        return products(x) - (products(y) if y.ndim == 4 else _as_float64(y) * (x.shape[2] * x.shape[3]))

    def value(self, sums: Tensor, positions: int) -> Tensor:
        return self.weight * (sums / (sums.shape[1] * positions)).square().mean((1, 2))

    def gradient(self, sums: Tensor, positions: int) -> Gradient:
        grad_gram = (sums * (4 * self.weight / (sums.shape[1] ** 4 * positions**2))).float()
        return lambda x, y: (x.flatten(2).mT @ grad_gram).mT.reshape(x.shape)


@dataclass(frozen=True, eq=False)
class Similarity(Statistic):
    """DISTS's weighted sum over channels of two dissimilarities: of the means (texture), and about them (structure).

    They are `(mean x - mean y)² / (mean² x + mean² y + c)` and `var(x - y) / (var x + var y + c)`: one less the paper's
    similarities, in a form that gives exactly zero for equal images.
    """

    weights: Tensor
    CONSTANT = 1e-6

    def sums(self, x: Tensor, y: Tensor) -> Tensor:
        """Return (N, 3, 2, C): for `x`, `y` and their difference, the sums of the values and of the squares."""
        return torch.stack([_moments(maps) for maps in (x, y.expand_as(x), x - y)], 1)

    def value(self, sums: Tensor, positions: int) -> Tensor:
        _, ratios, _ = self._ratios(sums, positions)
        return (_moved_to(self.weights, sums) * ratios).sum((1, 2))

    def gradient(self, sums: Tensor, positions: int) -> Gradient:
        gap_scale, mean, scale, shift = self.factors(sums, positions)[..., None, None].unbind(1)
        return lambda x, y: torch.addcmul(shift, x - mean, scale).addcmul_(x - y, gap_scale)

    def factors(self, sums: Tensor, positions: int) -> Tensor:
        """Return (N, 4, C): the factors in the gradient, `(x - y) * gap_scale + (x - mean) * scale + shift`."""
        means, ratios, denominators = self._ratios(sums, positions)
        (mean, _, mean_gap), (texture, structure) = means.unbind(1), ratios.unbind(1)
        texture_scale, gap_scale = (2 * _moved_to(self.weights, sums) / (denominators * positions)).unbind(1)
        shift = texture_scale * (mean_gap - texture * mean) - gap_scale * mean_gap
        return torch.stack([gap_scale, mean, -gap_scale * structure, shift], 1).float()

    def _ratios(self, sums: Tensor, positions: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (N, 3, C) means, and the two dissimilarities and their denominators, both (N, 2, C)."""
        means, squares = (sums / positions).unbind(2)
        powers = torch.stack([means.square(), squares - means.square()], 2)
        denominators = powers[:, 0] + powers[:, 1] + self.CONSTANT
        return means, powers[:, 2] / denominators, denominators


def has_l1(terms: Iterable[Term]) -> bool:
    return any(isinstance(term, Difference) and term.kind == ABSOLUTE for term in terms)


def products(maps: Tensor) -> Tensor:
    """Return (N, C, C): each pair of channels' product, summed over positions."""
    flat = maps.flatten(2)
    return _as_float64(flat @ flat.mT)


def _moments(maps: Tensor) -> Tensor:
    """Return (N, 2, C) sums of values and squares. It centres them first, or float32 would lose a small variance."""
    count = maps.shape[2] * maps.shape[3]
    rough = maps.sum((2, 3), keepdim=True).detach() / max(1, count)
    centred = maps - rough
    mean = _as_float64(rough[..., 0, 0])
    rest = _as_float64(centred.sum((2, 3)))
    spread = _as_float64(centred.square().sum((2, 3)))
    return torch.stack([mean * count + rest, spread + mean * (mean * count + 2 * rest)], 1)


def _unit(maps: Tensor) -> Tensor:
    unit: Tensor = maps / (torch.linalg.vector_norm(maps, dim=1, keepdim=True) + UNIT_EPSILON)
    return unit


def _moved_to(weights: Tensor, like: Tensor) -> Tensor:
    return weights.to(like, non_blocking=True, copy=True)  # without waiting for a GPU to catch up


def _as_float64(sums: Tensor) -> Tensor:
    return sums if sums.is_mps else sums.double()  # Apple's GPUs have no float64
