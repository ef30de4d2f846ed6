"""What all losses share: checking their input, encoding targets, and choosing between the engine and autograd."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vggnet.architecture.geometry import smallest_input
from vggnet.errors import VGGError, check_choice
from vggnet.images.channels import IMAGE_CHANNELS, LUMA
from vggnet.nn.devices import at_least_float32, on_device_of
from vggnet.nn.frozen import Frozen
from vggnet.nn.losses.fused import fused_loss, fused_terms
from vggnet.nn.losses.objective import Objective
from vggnet.nn.losses.terms import TARGET_PIXELS, Gram, Term, needs_ties, normalised
from vggnet.nn.network import check_range
from vggnet.nn.ops.backends import CPU, backend_kind, compute_dtype, is_tracing, runs_on_engine
from vggnet.nn.ops.register import Handle, wants_grad
from vggnet.weights import Convention, Model

Features = Mapping[str, Tensor]
"""What a loss needs of a fixed target. The keys name the model, the kind of term and the layer."""
REDUCTIONS = "mean", "sum", "none"
MAX_MEAN_BRIGHTNESS = 4
"""In whites. A target with highlights can be any amount brighter, but one whose mean is has another range."""


class Operands(NamedTuple):
    """A call's arguments, as `Objective.values` takes them. The slices of videos or volumes make one batch."""

    x: Tensor
    y: Tensor | None
    """The target's images, if any term needs them."""
    encoded: dict[str, Tensor]
    mask: Tensor | None


class FeatureLoss(nn.Module):
    """Compares (N, 3, H, W) or grey (N, 1, H, W) images by a network's features. It has no parameters or buffers.

    A grey network gets the brightness of RGB. One with other channels takes only those. Videos and volumes are
    (N, C, D, H, W), and a sample's loss is the mean over its D slices.
    """

    def __init__(
        self,
        model: Model,
        terms: Sequence[Term],
        value_range: Sequence[float],
        *,
        memory: float | None,
        reduction: str,
        check_range: bool,
        keepdim: bool = False,
        preprocess: bool = True,
    ) -> None:
        super().__init__()
        try:
            low, high = map(float, value_range)
        except TypeError, ValueError:
            low = high = 0
        if not 0 < high - low < inf:
            raise VGGError(f"value_range is black's and white's value, as in (0, 1) or (-1, 1), not {value_range!r}")
        if not (memory is None or (isinstance(memory, Real) and 1 <= memory < 2**63)):
            raise VGGError(f"memory is a number of bytes, as in 2e9, not {memory!r}")
        if not preprocess:  # a convention that undoes the scaling to [0, 1]
            mean, std = ((value / (high - low),) * model.architecture.in_channels for value in (-low, 1))
            model = replace(model, convention=Convention(mean, std))
        self.value_range = low, high
        self.reduction, self.keepdim = check_choice("reduction", reduction, REDUCTIONS), keepdim
        self.net = Frozen(model)
        self._objective = Handle(Objective(self.net, terms, None if memory is None else int(memory)))
        self._fingerprint = _fingerprint(model)
        self._checks_range, self._checks_mask = check_range, True

    def forward(self, x: Tensor, target: Tensor | Features, *, mask: Tensor | None = None) -> Tensor:
        """Return the loss.

        `target` has N images, or one for all, or comes from `encode`. `mask` is (N or 1, 1, H, W), and weighs the
        positions.
        """
        return self._loss(x, target, None, mask)

    def terms(self, x: Tensor, target: Tensor | Features, *, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Return each layer's weighted term.

        They come after the `reduction`, add up to the loss, and have gradients. About half a kilobyte a pixel is kept
        until `backward`. If that exceeds the memory budget, `backward` runs the network again instead.
        """
        return self._terms(x, target, None, mask)

    def encode(self, target: Tensor) -> Features:
        """Precompute a fixed target's features, to pass in its place.

        The result is a dict of tensors, which `torch.save` can store. No gradient reaches it, and a loss with another
        model, pooling or image size refuses it. For an L1 or Charbonnier loss it includes the target's pixels, which
        show where the two images agree.
        """
        return self._encode(target, self._objective.value.terms)

    def _encode(self, target: Tensor, terms: Sequence[Term]) -> Features:
        with torch.no_grad():
            encoded = self._objective.value.encode(self._as_input(target, "the target", checks=True), terms)
        return {f"{self._fingerprint}:{key}": tensor for key, tensor in encoded.items()}

    def _loss(self, x: Tensor, target: Tensor | Features, style: Features | None, mask: Tensor | None) -> Tensor:
        return self._reduced(self._values(x, target, style, mask, by_layer=False), x)

    def _terms(
        self, x: Tensor, target: Tensor | Features, style: Features | None, mask: Tensor | None
    ) -> dict[str, Tensor]:
        values, names = self._values(x, target, style, mask, by_layer=True), self._objective.value.layers
        return {name or "pixels": self._reduced(values[row], x) for row, name in enumerate(names)}

    def _reduced(self, values: Tensor, x: Tensor) -> Tensor:
        if self.reduction != "none":
            values = values.mean() if self.reduction == "mean" else values.sum()
        return values.reshape(-1, *[1] * (x.ndim - 1)) if self.keepdim else values

    def _values(
        self, input: Tensor, target: Tensor | Features, style: Features | None, mask: Tensor | None, *, by_layer: bool
    ) -> Tensor:
        """Return each sample's loss, as (N,) or (layers, N)."""
        operands = self._operands(input, target, style, mask)
        values = self._image_values(operands, compute_dtype(input), by_layer)
        if operands.mask is not None:
            # An image counts by its share of its sample's mask, and so not at all if its own is empty.
            weights = operands.mask.mean((1, 2, 3)).expand(len(operands.x)).view(len(input), -1)
            values = values * normalised(weights, (1,)).flatten()
        return values if input.ndim == 4 else torch.unflatten(values, -1, (len(input), -1)).mean(-1)

    def _image_values(self, operands: Operands, dtype: torch.dtype, by_layer: bool) -> Tensor:
        """Return each image's loss, from the engine's one operator if that can give every gradient that is wanted."""
        x, y, encoded, mask = operands
        objective = self._objective.value
        target_needs_grad = y is not None and wants_grad(y)
        if y is not None and y.shape[2:] != x.shape[2:]:  # it cannot run beside the input, tile by tile
            encoded |= objective.encode(y, objective.unencoded(encoded))
            y = None
        needs_autograd = (target_needs_grad and encoded) or (mask is not None and wants_grad(mask))
        on_engine = runs_on_engine(x, dtype) and (y is None or runs_on_engine(y, dtype))
        if needs_autograd or not on_engine or (by_layer and torch.compiler.is_compiling()):
            values = objective.values(x, y, encoded, mask)
            return values if by_layer else values.sum(0)
        fused = partial(fused_terms if by_layer else fused_loss, self._objective, dtype)
        if y is None or not target_needs_grad:
            return fused(x, y, encoded, mask)
        # Every term is symmetric, so the target's gradient is that of the loss with the two swapped.
        swapped = fused(y.expand_as(x), x, {}, mask)
        return fused(x, y, {}, mask) + (swapped - swapped.detach()) if wants_grad(x) else swapped

    def _operands(
        self, input: Tensor, target: Tensor | Features, style: Features | None = None, mask: Tensor | None = None
    ) -> Operands:
        """Check a call's arguments, and return them as the objective takes them."""
        # What a model has made can be anywhere at first, and some code passes that second.
        is_swapped = isinstance(target, Tensor) and wants_grad(target) and not getattr(input, "requires_grad", True)
        x = self._as_input(input, "the input", checks=is_swapped)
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
            if input.shape[2:-2] != target.shape[2:-2] and (target.ndim == 5 or len(target) > 1):
                shapes = f"the input is {tuple(input.shape)} and the target {tuple(target.shape)}"
                raise VGGError(f"{shapes}: match their slices")
            if target.ndim == 5 and len(target) == 1:
                y = y.repeat(len(input), 1, 1, 1)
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
        return Operands(x, y, encoded, None if mask is None else self._as_mask(mask, input).to(x.dtype))

    def _as_mask(self, mask: Tensor, input: Tensor) -> Tensor:
        """Return a mask as (images or 1, 1, H, W). One of that shape serves every slice of a video or volume."""
        if not isinstance(mask, Tensor) or mask.is_complex():
            raise VGGError(f"the mask must be a tensor of weights or booleans, not {type(mask).__name__}")
        actual = tuple(mask.shape)
        if (mask.ndim, input.ndim) == (4, 5):
            mask = mask[:, :, None]
        shape = (len(input), 1, *input.shape[2:])
        broadcasts = all(has in (1, needs) for has, needs in zip(mask.shape, shape, strict=False))
        if not (broadcasts and mask.ndim == input.ndim and mask.shape[-2:] == shape[-2:]):
            raise VGGError(f"the mask must have the shape {shape}, or be one for all samples, not {actual}")
        if mask.device != input.device:
            raise VGGError(f"the input is on {input.device} and the mask on {mask.device}: move one of them")
        # Looking at values makes a GPU wait, so there it is done once.
        if not (is_tracing() or mask.is_meta) and (self._checks_mask or backend_kind(mask.device) is CPU):
            if (least := float(mask.detach().min())) < 0:
                raise VGGError(f"a mask's weights cannot be negative, and this one's go down to {least:.3g}")
            self._checks_mask = False
        return mask if mask.ndim == 4 else _slices(mask.expand(shape))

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
        if needs_ties(terms) and pixels is not None and pixels.shape[1:] == x.shape[1:]:
            encoded[TARGET_PIXELS] = pixels.detach().to(x)
        return encoded

    def _as_input(self, x: Tensor, role: str, checks: bool) -> Tensor:
        """Return a batch as the network takes it, not clamped, in float32 or better. A target `checks` its range."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            actual = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise VGGError(f"{role} must be a float tensor, not {actual}")
        channels = self.net.architecture.in_channels
        takes_images = channels in IMAGE_CHANNELS
        allowed = IMAGE_CHANNELS if takes_images else [channels]
        if x.ndim not in (4, 5) or x.shape[1] not in allowed or not prod(x.shape[:-2]):
            shape = "(N, 3, H, W), or (N, 1, H, W) if grey" if takes_images else f"(N, {channels}, H, W)"
            slices = "; the slices of a video or volume come after the channels" if x.ndim == 5 else ""
            raise VGGError(f"{role} must have the shape {shape}, not {tuple(x.shape)}{slices}")
        x = x if x.ndim == 4 else _slices(x)
        self._check_size(x)
        if checks and not is_tracing() and self._checks_range:
            _check_range(x.detach(), self.value_range)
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


def _slices(x: Tensor) -> Tensor:
    """Return (N, C, D, H, W) as a batch of N D images."""
    return x.movedim(2, 1).flatten(0, 1)


def _check_range(x: Tensor, value_range: tuple[float, float]) -> None:
    """Refuse a target that seems to have another range. It may have highlights brighter than white, as HDR does."""
    black, white = value_range
    if not x.is_meta and _is_normalised(x, value_range):
        raise VGGError(
            f"the loss takes RGB in [{black:g}, {white:g}], but the target looks already normalised: leave that step "
            "out, since the loss does it. If its values are right, pass check_range=False"
        )
    if not x.is_meta and x.min() >= black - (white - black) / 2:
        is_too_bright = at_least_float32(x).mean() > black + MAX_MEAN_BRIGHTNESS * (white - black)
        if not (is_too_bright or torch.equal(x, x.round())):  # whole numbers are a dark picture's bytes
            return
    try:
        check_range(x, value_range)
    except VGGError as error:
        raise VGGError(f"{error}. If they are right, pass check_range=False") from None


def _is_normalised(x: Tensor, value_range: tuple[float, float]) -> bool:
    """Return whether images bear the marks of ImageNet's normalisation, which can leave a bright one within range."""
    imagenet = Convention()
    if x.shape[1] != len(imagenet.mean):
        return False
    x = at_least_float32(x)
    mean, std = (on_device_of(x, values)[:, None, None] for values in (imagenet.mean, imagenet.std))
    levels = 255 * (x * std + mean)
    if levels.min() < -1 or levels.max() > 256:
        return False
    black, white = value_range
    span = white - black
    is_bright = x.mean() > black + span / 2  # HDR goes below black only by ringing, in dark scenes
    overshoots_both_ends = is_bright and x.min() < black - span / 10 and x.max() > white + span / 2
    return bool(overshoots_both_ends or (levels - levels.round()).abs().max() < 0.001)  # or it gives back bytes


def _size(x: Tensor) -> str:
    return f"{x.shape[2]}x{x.shape[3]}"


def _fingerprint(model: Model) -> str:
    """Return a hash of a model's layers and a sample of each tensor. Saved targets hold it, so it must not change."""
    digest = hashlib.sha256(repr((model.architecture.layers, model.convention)).encode())
    for tensor in model.tensors.values():
        digest.update(tensor.flat[:: tensor.size // 64 + 1].tobytes())
    return digest.hexdigest()[:12]
