"""The terms of a loss, each of which compares one layer's (N, C, H, W) maps `x` and `y`.

A term is a function of sums over positions. Those merge across tiles, so tiling changes nothing. A `mask` is
(N or 1, 1, H, W), and weighs the positions. Over a whole map its mean is 1, or else it is all zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vggnet.engine.backend import ABSOLUTE, CHARBONNIER, SQUARED, UNIT_EPSILON, UNIT_SQUARED
from vggnet.nn.ops.backends import is_tracing

PIXELS = ""
"""Stands for the image itself where a layer is named."""
TARGET_PIXELS = "pixels"
"""The key under which an encoded target keeps its pixels, which show an L1 term where the two images agree."""

Gradient = Callable[[Tensor, Tensor], Tensor]

_uploaded: WeakKeyDictionary[Term, dict[tuple[torch.device, torch.dtype], Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """One summand of a loss."""

    layer: str

    @property
    def key(self) -> str:
        """The name of its target among encoded features."""
        return f"map:{self.layer}"

    @abstractmethod
    def sums(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        """Return the sums over these positions, with the images along the first axis."""

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the sums over two sets of positions together."""
        return first + second

    @abstractmethod
    def value(self, sums: Tensor, positions: int) -> Tensor:
        """Return the term, (N,), from the sums over all positions."""


@dataclass(frozen=True, eq=False)
class Difference(Term):
    """The mean over positions of `sum(weights * distance(x, y))`, for one of the back ends' kinds of distance."""

    kind: int
    weights: Tensor
    epsilon: float = 0

    def map(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the distance at each position, (N, 1, H, W)."""
        difference = _unit(x) - _unit(y) if self.kind == UNIT_SQUARED else x - y
        errors = _penalty(difference, self.kind, self.epsilon)
        return (errors * weights_like(self, errors)[:, None, None]).sum(1, keepdim=True)

    def map_and_gradient(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return `map`, and the gradient of its sum for `x`, with few passes over memory. Autograd cannot follow it."""
        x, y, weights = x.movedim(1, -1), y.movedim(1, -1), weights_like(self, x)
        if self.kind == UNIT_SQUARED:
            length, other_length = (torch.linalg.vector_norm(z, dim=-1, keepdim=True) for z in (x, y))
            to_unit, other_to_unit = (1 / (z + UNIT_EPSILON) for z in (length, other_length))
            difference = (x * to_unit).sub_(y * other_to_unit)
            grad = difference * weights
            distances = difference.mul_(grad).sum(-1, keepdim=True)
            radial = torch.mul(grad, x, out=difference).sum(-1, keepdim=True) * to_unit / _nonzero(length)
            grad.addcmul_(x, radial, value=-1).mul_(2 * to_unit)
        else:
            difference = x - y
            distances = _penalty(difference, self.kind, self.epsilon).mul_(weights).sum(-1, keepdim=True)
            grad = _slope(difference, self.kind, self.epsilon).mul_(weights)
        return distances.movedim(-1, 1), grad.movedim(-1, 1)

    def sums(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        return masked(self.map(x, y), mask).sum((1, 2, 3))

    def value(self, sums: Tensor, positions: int) -> Tensor:
        return sums / positions


class Statistic(Term):
    """A term whose gradient at any position depends on the whole map."""

    @abstractmethod
    def gradient(self, sums: Tensor, positions: int) -> Gradient:
        """Return a function from any part of the maps to that part of the value's gradient for `x`, before the mask."""


@dataclass(frozen=True, eq=False)
class Gram(Statistic):
    """The mean distance between Gram matrices, each divided by C H W. `y` may be its mean products already."""

    weight: float
    kind: int = SQUARED
    epsilon: float = 0

    @property
    def key(self) -> str:
        return f"gram:{self.layer}"

    def sums(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        return products(x, mask) - (products(y, mask) if y.ndim == 4 else y * _count(x, mask)[..., None])

    def value(self, sums: Tensor, positions: int) -> Tensor:
        return self.weight * _penalty(sums / (sums.shape[1] * positions), self.kind, self.epsilon).mean((1, 2))

    def gradient(self, sums: Tensor, positions: int) -> Gradient:
        channels = sums.shape[1]
        slopes = _slope(sums / (channels * positions), self.kind, self.epsilon)
        grad_gram = slopes * (2 * self.weight / (channels**3 * positions))
        return lambda x, y: (x.flatten(2).mT @ grad_gram).mT.reshape(x.shape)


@dataclass(frozen=True, eq=False)
class Similarity(Statistic):
    """DISTS's weighted sum over channels of two dissimilarities: of the means (texture), and about them (structure).

    They are `(mean x - mean y)² / (mean² x + mean² y + c)` and `var(x - y) / (var x + var y + c)`: one less the paper's
    similarities, in a form that gives exactly zero for equal images.
    """

    weights: Tensor
    CONSTANT = 1e-6

    def sums(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        """Return (N, 3, 3, C): for `x`, `y` and their difference, the count, the mean and the squares about that.

        Plain sums of squares would lose a small variance in float32.
        """
        return torch.stack([_moments(maps, mask) for maps in (x, y.expand_as(x), x - y)], 1)

    def centred(self, plain_sums: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return `sums`, from a back end's `moments` of these maps."""
        totals, squares = plain_sums.unbind(2)
        count = _count(x, None if mask is None else mask.to(totals))[..., None].expand_as(totals).to(totals)
        mean = totals / _nonzero(count)
        return torch.stack([count, mean, squares - totals * mean], 2)

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        (count, mean, squares), (other_count, other_mean, other_squares) = first.unbind(2), second.unbind(2)
        gap, share = other_mean - mean, other_count / _nonzero(count + other_count)
        between = gap.square() * count * share
        return torch.stack([count + other_count, mean + gap * share, squares + other_squares + between], 2)

    def value(self, sums: Tensor, positions: int) -> Tensor:
        _, ratios, _ = self._ratios(sums, positions)
        return (weights_like(self, sums) * ratios).sum((1, 2))

    def gradient(self, sums: Tensor, positions: int) -> Gradient:
        gap_scale, mean, scale, shift = self.factors(sums, positions)[..., None, None].unbind(1)
        return lambda x, y: (x - mean).mul_(scale).add_(shift).addcmul_(x - y, gap_scale)

    def factors(self, sums: Tensor, positions: int) -> Tensor:
        """Return (N, 4, C): the factors in the gradient, `(x - y) * gap_scale + (x - mean) * scale + shift`."""
        means, ratios, denominators = self._ratios(sums, positions)
        (mean, _, mean_gap), (texture, structure) = means.unbind(1), ratios.unbind(1)
        texture_scale, gap_scale = (2 * weights_like(self, sums) / (denominators * positions)).unbind(1)
        shift = texture_scale * (mean_gap - texture * mean) - gap_scale * mean_gap
        return torch.stack([gap_scale, mean, -gap_scale * structure, shift], 1).float()

    def _ratios(self, sums: Tensor, positions: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (N, 3, C) means, and the two dissimilarities and their denominators, both (N, 2, C)."""
        _, means, squares = sums.unbind(2)
        powers = torch.stack([means.square(), squares / positions], 2)
        denominators = powers[:, 0] + powers[:, 1] + self.CONSTANT
        return means, powers[:, 2] / denominators, denominators


def needs_ties(terms: Iterable[Term]) -> bool:
    """Return whether any term is so steep at zero that rounding would decide its gradient where the images agree."""
    return any(isinstance(term, Difference) and term.kind in (ABSOLUTE, CHARBONNIER) for term in terms)


def products(maps: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return (N, C, C): each pair of channels' product, summed over positions."""
    return masked(maps, mask).flatten(2) @ maps.flatten(2).mT


def masked(maps: Tensor, mask: Tensor | None) -> Tensor:
    return maps if mask is None else maps * mask


def weights_like(term: Difference | Similarity, like: Tensor) -> Tensor:
    """Return a term's weights with a tensor's device and type. They are copied once, since a copy waits for a GPU."""
    if is_tracing() or type(like) is not Tensor:
        return term.weights.to(like.dtype).to(like.device, non_blocking=True)
    copies, key = _uploaded.setdefault(term, {}), (like.device, like.dtype)
    if key not in copies:
        with torch.inference_mode(False):  # or autograd could not save them in a later call
            copies[key] = term.weights.to(like.dtype, copy=True).to(like.device)
    return copies[key]


def _penalty(difference: Tensor, kind: int, epsilon: float) -> Tensor:
    if kind == CHARBONNIER:
        return (difference.square() + epsilon**2).sqrt()
    return difference.abs() if kind == ABSOLUTE else difference.square()


def _slope(difference: Tensor, kind: int, epsilon: float) -> Tensor:
    """Overwrite `difference` with the derivative of `_penalty`, and return it."""
    if kind == CHARBONNIER:
        return difference.div_(_penalty(difference, kind, epsilon))
    if kind == ABSOLUTE:
        return torch.add(difference.sign(), difference, alpha=0, out=difference)  # `sign` alone would hide a NaN
    return difference.mul_(2)


def _count(maps: Tensor, mask: Tensor | None) -> Tensor:
    """Return (N or 1, 1): the number of positions, each by its weight."""
    return maps.new_full((1, 1), maps.shape[2] * maps.shape[3]) if mask is None else mask.sum((2, 3))


def _moments(maps: Tensor, mask: Tensor | None) -> Tensor:
    count = _count(maps, mask)
    mean = masked(maps, mask).sum((2, 3)) / _nonzero(count)
    squares = masked((maps - mean[..., None, None]).square(), mask).sum((2, 3))
    return torch.stack([count.expand_as(mean), mean, squares], 1)


def _unit(maps: Tensor) -> Tensor:
    unit: Tensor = maps / (torch.linalg.vector_norm(maps, dim=1, keepdim=True) + UNIT_EPSILON)
    return unit


def normalised(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return weights whose mean over these axes is 1. Zeros alone stay zeros."""
    return mask / _nonzero(mask.mean(axes, keepdim=True))


def _nonzero(divisor: Tensor) -> Tensor:
    """Return a divisor with 1 for 0, for a quotient whose numerator is then zero too."""
    return divisor.masked_fill(divisor == 0, 1)
