"""What all losses share: checking their input, encoding targets, and choosing between the engine and autograd."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from math import inf
from numbers import Real

import torch
from torch import Tensor, nn

from vggnet.architecture.geometry import smallest_input
from vggnet.errors import VGGError
from vggnet.images.channels import IMAGE_CHANNELS, LUMA
from vggnet.nn.devices import at_least_float32, on_device_of
from vggnet.nn.frozen import Frozen
from vggnet.nn.losses.fused import fused_loss
from vggnet.nn.losses.objective import Objective
from vggnet.nn.losses.terms import TARGET_PIXELS, Gram, Term, has_l1
from vggnet.nn.network import check_range
from vggnet.nn.ops.backends import compute_dtype, is_tracing, runs_on_engine
from vggnet.nn.ops.register import Handle, wants_grad
from vggnet.weights import Model

Features = Mapping[str, Tensor]
"""What a loss needs of a fixed target. The keys name the model, the kind of term and the layer."""


class FeatureLoss(nn.Module):
    """Compares (N, 3, H, W) or grey (N, 1, H, W) images by a network's features. It has no parameters or buffers.

    A grey network gets the brightness of RGB. One with other channels takes only those.
    """

    def __init__(self, model: Model, terms: Sequence[Term], value_range: Sequence[float], memory: float | None) -> None:
        super().__init__()
        try:
            low, high = map(float, value_range)
        except TypeError, ValueError:
            low = high = 0
        if not 0 < high - low < inf:
            raise VGGError(f"value_range is black's and white's value, as in (0, 1) or (-1, 1), not {value_range!r}")
        if not (memory is None or (isinstance(memory, Real) and 1 <= memory < 2**63)):
            raise VGGError(f"memory is a number of bytes, as in 2e9, not {memory!r}")
        self.value_range = low, high
        self.net = Frozen(model)
        self._objective = Handle(Objective(self.net, terms, None if memory is None else int(memory)))
        self._fingerprint = _fingerprint(model)
        self._checks_range = True

    def encode(self, target: Tensor) -> Features:
        """Return the features of a target that stays the same, to pass in its place. No gradient reaches it."""
        return self._encode(target, self._objective.value.terms)

    def _encode(self, target: Tensor, terms: Sequence[Term]) -> Features:
        with torch.no_grad():
            encoded = self._objective.value.encode(self._as_input(target, "the target", checks=True), terms)
        return {f"{self._fingerprint}:{key}": tensor for key, tensor in encoded.items()}

    def _values(self, input: Tensor, target: Tensor | Features, style: Features | None = None) -> Tensor:
        """Return each image's loss, (N,)."""
        x, y, encoded = self._operands(input, target, style)
        objective = self._objective.value
        target_needs_grad = y is not None and wants_grad(y)
        if y is not None and y.shape[2:] != x.shape[2:]:  # it cannot run beside the input, tile by tile
            encoded |= objective.encode(y, objective.unencoded(encoded))
            y = None
        on_engine = runs_on_engine(x, objective.tiler.layers) and (y is None or runs_on_engine(y))
        if not on_engine or (target_needs_grad and encoded):
            return objective.values(x, y, encoded)
        fused = partial(fused_loss, self._objective, compute_dtype(input))
        if y is None or not target_needs_grad:
            return fused(x, y, encoded)
        # Every term is symmetric, so the target's gradient is that of the loss with the two swapped.
        swapped = fused(y.expand_as(x), x, {})
        return fused(x, y, {}) + (swapped - swapped.detach()) if wants_grad(x) else swapped

    def _operands(
        self, x: Tensor, target: Tensor | Features, style: Features | None = None
    ) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
        """Return the input, the target's images if any term needs them, and the other terms' encoded targets."""
        x = self._as_input(x, "the input", checks=False)
        grams = [term for term in self._objective.value.terms if isinstance(term, Gram)]
        if style is not None and not (grams and isinstance(style, Mapping)):
            raise VGGError("style takes what encode_style gives, in a loss that has Gram terms")
        encoded = {} if style is None else self._decode(style, grams, x)
        unencoded = self._objective.value.unencoded(encoded)
        y = None
        if isinstance(target, Mapping):
            encoded |= self._decode(target, unencoded, x)
        elif unencoded:
            y = self._as_input(target, "the target", checks=True)
            if y.device != x.device:
                raise VGGError(f"the input is on {x.device} and the target on {y.device}: move one of them")
            if y.shape[2:] != x.shape[2:] and any(term not in grams for term in unencoded):
                raise VGGError(f"the input is {_size(x)} and the target {_size(y)}: resize one")
            if x.dtype != y.dtype:
                x, y = x.double(), y.double()
                encoded = {key: tensor.double() for key, tensor in encoded.items()}
        for tensor in [*encoded.values(), *([] if y is None else [y])]:
            if len(tensor) not in (1, len(x)):
                raise VGGError(f"there are {len(tensor)} targets for {len(x)} inputs: give as many, or one for all")
        return x, y, encoded

    def _decode(self, features: Features, terms: Sequence[Term], x: Tensor) -> dict[str, Tensor]:
        """Return these terms' targets from `features`, like `x`. Those of another model or size are refused."""
        shapes = self._objective.value.tiler.shapes(*x.shape[2:])
        encoded = {}
        for term in terms:
            tensor, shape = features.get(f"{self._fingerprint}:{term.key}"), tuple(shapes[term.layer])
            if tensor is None:
                raise VGGError(f"these features lack this loss's {term.layer or 'pixels'}: encode the target with it")
            if tuple(tensor.shape[1:]) != ((shape[0], shape[0]) if isinstance(term, Gram) else shape):
                raise VGGError(f"features of shape {tuple(tensor.shape)} do not fit an input of {_size(x)}")
            encoded[term.key] = tensor.detach().to(x)
        pixels = features.get(f"{self._fingerprint}:{TARGET_PIXELS}")
        if has_l1(terms) and pixels is not None and pixels.shape[1:] == x.shape[1:]:
            encoded[TARGET_PIXELS] = pixels.detach().to(x)
        return encoded

    def _as_input(self, x: Tensor, role: str, checks: bool) -> Tensor:
        """Return a batch as the network takes it, not clamped, in float32 or better. A target `checks` its range."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            actual = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise VGGError(f"{role} must be a float tensor, not {actual}")
        channels = self.net.architecture.in_channels
        takes_images = channels in IMAGE_CHANNELS
        if x.ndim != 4 or x.shape[1] not in (IMAGE_CHANNELS if takes_images else [channels]) or not len(x):
            shape = "(N, 3, H, W), or (N, 1, H, W) if grey" if takes_images else f"(N, {channels}, H, W)"
            raise VGGError(f"{role} must have the shape {shape}, not {tuple(x.shape)}")
        self._check_size(x)
        if checks and not is_tracing() and self._checks_range:
            check_range(x, self.value_range)
            self._checks_range = False
        x = at_least_float32(x)
        if x.shape[1] > channels:
            x = (x * on_device_of(x, LUMA)[:, None, None]).sum(1, keepdim=True)
        low, high = self.value_range
        return (x if (low, high) == (0, 1) else (x - low) / (high - low)).expand(-1, channels, -1, -1)

    def _check_size(self, x: Tensor) -> None:
        layers, needed = self._objective.value.tiler.layers, self._objective.value.tiler.smallest_side
        if (side := min(x.shape[2:])) < needed:
            fitting = [layer.name for depth, layer in enumerate(layers, 1) if smallest_input(layers[:depth]) <= side]
            raise VGGError(
                f"an image of {_size(x)} is too small for {layers[-1].name}, which needs at least {needed}x{needed}; "
                f"layers that fit are {', '.join(fitting) or 'none'}"
            )


def _size(x: Tensor) -> str:
    return f"{x.shape[2]}x{x.shape[3]}"


def _fingerprint(model: Model) -> str:
    """Return a hash of a model's layers and a sample of each tensor. Saved targets hold it, so it must not change."""
    digest = hashlib.sha256(repr((model.architecture.layers, model.convention)).encode())
    for tensor in model.tensors.values():
        digest.update(tensor.flat[:: tensor.size // 64 + 1].tobytes())
    return digest.hexdigest()[:12]
