"""What every loss does about its input, and which runner it takes."""

from collections.abc import Sequence
from math import inf
from numbers import Real

import torch
from torch import Tensor, nn

from vggnet.architecture.stack import smallest_input
from vggnet.errors import VGGError
from vggnet.frozen import Frozen
from vggnet.frozen.handles import Handle
from vggnet.frozen.operators import needs_gradient, suits_engine
from vggnet.network.modules import at_least_float32
from vggnet.network.runner import check_range, is_recording
from vggnet.perceptual import operator
from vggnet.perceptual.objective import Objective
from vggnet.perceptual.terms import Features, Gram, Term


class Distance(nn.Module):
    """A sum of terms between (N, 3, H, W) or grey (N, 1, H, W) pictures. It has no parameters and no state."""

    def __init__(self, net: Frozen, terms: Sequence[Term], value_range: Sequence[float], memory: float | None) -> None:
        super().__init__()
        try:
            low, high = map(float, value_range)
        except (TypeError, ValueError):
            low = high = 0
        if not 0 < high - low < inf:
            raise VGGError(f"value_range is black's and white's value, as in (0, 1) or (-1, 1), not {value_range!r}")
        self.value_range = low, high
        if not (memory is None or (isinstance(memory, Real) and 1 <= memory < 2**63)):
            raise VGGError(f"memory is a number of bytes, as in 2e9, not {memory!r}")
        self.net = net
        self._objective = Handle(Objective(net, terms, None if memory is None else int(memory)))
        self._checks_range = True

    def encode(self, target: Tensor) -> Features:
        """The features of a target that stays the same, to pass in its place. No gradient reaches it."""
        return self._encode(target, self._objective.owned.terms)

    def _encode(self, target: Tensor, terms: Sequence[Term]) -> Features:
        with torch.no_grad():
            y = self._pictures(target, "the target", checks=True)
            return Features(self._objective.owned.encode(y, terms), None if _only_grams(terms) else tuple(y.shape[2:]))

    def _values(self, x: Tensor, target: Tensor | Features, style: Features | None = None) -> Tensor:
        """(N,)."""
        objective = self._objective.owned
        x, y, fixed = self._operands(x, target, style)
        on_engine = suits_engine(x) and (y is None or suits_engine(y))
        if y is None or not needs_gradient(y):
            return self._one_way(x, y, fixed) if on_engine else objective.values(x, *self._aligned(x, y, fixed))
        if not on_engine or style is not None:
            return objective.values(x, *self._aligned(x, y, fixed))
        # Every term is symmetric, so the target's gradient is that of the loss with the two swapped.
        swapped = self._one_way(y.expand(len(x), -1, -1, -1), x.detach(), {})
        return self._one_way(x, y.detach(), {}) + (swapped - swapped.detach()) if needs_gradient(x) else swapped

    def _one_way(self, x: Tensor, y: Tensor | None, fixed: dict[str, Tensor]) -> Tensor:
        return operator.values(self._objective, x, *self._aligned(x, y, fixed))

    def _aligned(
        self, x: Tensor, y: Tensor | None, fixed: dict[str, Tensor]
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """A target of another size cannot run beside the picture, tile by tile, so it runs first."""
        if y is None or y.shape[2:] == x.shape[2:]:
            return y, fixed
        objective = self._objective.owned
        return None, fixed | objective.encode(y, objective.live_terms(fixed))

    def _operands(
        self, x: Tensor, target: Tensor | Features, style: Features | None = None
    ) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
        x, y, terms = self._pictures(x, "the input", checks=False), None, self._objective.owned.terms
        if not isinstance(style, Features | None):
            raise VGGError("style takes what the loss's encode_style gives, and not pictures")
        given = (target.tensors if isinstance(target, Features) else {}) | (style.tensors if style else {})
        fixed = {term.key: given[term.key].to(x) for term in terms if term.key in given}
        live = self._objective.owned.live_terms(fixed)
        if isinstance(target, Features):
            size = target.size
            if live:
                raise VGGError(f"the target's features lack {live[0].layer or 'the pixels'}: use this loss's encode")
        else:
            y = self._pictures(target, "the target", checks=True)
            size = None if _only_grams(live) else tuple(y.shape[2:])
            if y.device != x.device:
                raise VGGError(f"the input is on {x.device} and the target on {y.device}: move one of them")
            if x.dtype != y.dtype:
                x, y, fixed = x.double(), y.double(), {key: tensor.double() for key, tensor in fixed.items()}
        if size and size != tuple(x.shape[2:]):
            raise VGGError(f"the input is {x.shape[2]}x{x.shape[3]} and the target {size[0]}x{size[1]}: resize one")
        for tensor in [*fixed.values(), *([] if y is None else [y])]:
            if len(tensor) not in (1, len(x)):
                raise VGGError(f"there are {len(tensor)} targets for {len(x)} inputs: give as many, or one for all")
        return x, y if live else None, fixed

    def _pictures(self, x: Tensor, role: str, checks: bool) -> Tensor:
        """RGB in [0, 1], not clamped, and in float32 or better."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise VGGError(
                f"{role} must be a float tensor, not {x.dtype if isinstance(x, Tensor) else type(x).__name__}"
            )
        if x.ndim != 4 or x.shape[1] not in (1, 3) or not len(x):
            raise VGGError(
                f"{role} must have the shape (N, 3, height, width), or 1 channel if grey, not {tuple(x.shape)}"
            )
        self._check_size(x)
        if checks and not is_recording() and self._checks_range:
            check_range(x, self.value_range)
            self._checks_range = False
        x, (low, high) = at_least_float32(x), self.value_range
        return (x if (low, high) == (0, 1) else (x - low) / (high - low)).expand(-1, 3, -1, -1)

    def _check_size(self, x: Tensor) -> None:
        tiler = self._objective.owned.tiler
        if min(x.shape[2:]) >= tiler.smallest_side:
            return
        fitting = [
            layer.name
            for i, layer in enumerate(tiler.layers)
            if smallest_input(tiler.layers[: i + 1]) <= min(x.shape[2:])
        ]
        raise VGGError(
            f"a picture of {x.shape[2]}x{x.shape[3]} is too small for {tiler.layers[-1].name}, which needs at least "
            f"{tiler.smallest_side}x{tiler.smallest_side}; layers that fit are {', '.join(fitting) or 'none'}"
        )


def _only_grams(terms: Sequence[Term]) -> bool:
    return all(isinstance(term, Gram) for term in terms)
