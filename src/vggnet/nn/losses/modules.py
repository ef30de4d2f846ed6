"""`PerceptualLoss`, `LPIPS` and `DISTS`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from math import isfinite
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vggnet.architecture import AveragePool, L2Pool, Layer, MaxPool
from vggnet.engine.backend import ABSOLUTE, CHARBONNIER, SQUARED, UNIT_SQUARED
from vggnet.errors import VGGError, check_choice
from vggnet.nn.from_module import open_any
from vggnet.nn.frozen import check_freezable
from vggnet.nn.losses import calibration
from vggnet.nn.losses.base import FeatureLoss, Features
from vggnet.nn.losses.terms import Difference, Gram, Similarity, Term
from vggnet.nn.network import NetworkBase
from vggnet.weights import Model, Source

Layers = Mapping[str, float] | Sequence[str]

KINDS = {"l1": ABSOLUTE, "l2": SQUARED, "charbonnier": CHARBONNIER}
DISTANCES = (*KINDS, "gram")
MIN_EPSILON = 1e-18
"""A smaller one's square is zero in float32."""
POOLINGS = ("max", "average", "l2")


class Preset(NamedTuple):
    layers: Mapping[str, float]
    distance: str
    model: str


PRESETS = {
    "johnson": Preset({"relu2_2": 1}, "l2", "vgg16"),  # arXiv 1603.08155, for super-resolution
    "srgan": Preset({"relu5_4": 1 / 12.75**2}, "l2", "vgg19"),  # arXiv 1609.04802
    "esrgan": Preset({"conv5_4": 1}, "l1", "vgg19"),  # arXiv 1809.00219
    "real-esrgan": Preset({"conv1_2": 0.1, "conv2_2": 0.1, "conv3_4": 1, "conv4_4": 1, "conv5_4": 1}, "l1", "vgg19"),
}


class PerceptualLoss(FeatureLoss):
    """A loss on the distance between two batches' feature maps.

    It is the sum over layers of each layer's weight times its mean distance. It has no parameters or buffers. Input is
    (N, 3, H, W), greyscale (N, 1, H, W), or (N, C, D, H, W) for videos and volumes, and is not normalised.

    - `layers`: a dict of layer names and weights; a list of names, each with the weight 1; or a preset: "johnson",
      "srgan", "esrgan" or "real-esrgan".
    - `value_range`: the values of black and white, such as (0, 1) or (-1, 1). Nothing is clamped.
    - `distance`: "l1", the default; "l2", the mean square; "charbonnier", the mean of sqrt(d² + `epsilon`²); or "gram",
      which compares Gram matrices, each divided by C H W.
    - `style`: more layers and weights, whose Gram matrices are compared.
    - `style_distance`: "l1", "l2" or "charbonnier", between Gram matrices. By default it is the `distance` that you
      name, and otherwise "l2".
    - `reduction`: "mean", "sum", or "none" for (N,).
    - `model`, `convention`: as for `load`. The default is the preset's model, or "vgg16". Only the layers up to the
      deepest one compared are copied.
    - `pooling`: "max", "average" or "l2". Max pooling leaves a fine grid in the gradient, and the others do not.
    - `preprocess`: False gives the first layer your values as they are, as in recipes that never normalised.
    - `check_range`: whether the first call refuses a target that seems to have another range. Highlights brighter than
      white, as in HDR, pass.
    - `memory`: the budget for activations in bytes, by default half of what is free. Larger input runs in tiles.

    Equal images give zero and a zero gradient, or zero to rounding if one is encoded. A NaN gives NaN. On a CPU,
    half-precision input is compared in float32 and gives a float32 result. Where the loss runs on PyTorch's layers, as
    for float64, call `.to()` before `torch.compile`; there is then no default memory budget.

    >>> loss = PerceptualLoss({"relu3_3": 1.0}, value_range=(0, 1))
    >>> black, white = torch.zeros(1, 3, 32, 32), torch.ones(1, 3, 32, 32)
    >>> float(loss(black, black)), round(float(loss(black, white)), 2)
    (0.0, 0.67)
    """

    def __init__(
        self,
        layers: Layers | str,
        *,
        value_range: Sequence[float],
        distance: str | None = None,
        style: Layers | None = None,
        style_distance: str | None = None,
        epsilon: float = 1e-3,
        reduction: str = "mean",
        model: Source | nn.Module | None = None,
        convention: str | None = None,
        pooling: str = "max",
        preprocess: bool = True,
        check_range: bool = True,
        memory: float | None = None,
    ) -> None:
        preset = PRESETS.get(layers.lower()) if isinstance(layers, str) else None
        if isinstance(layers, str) and not (preset or layers[-1:].isdigit()):
            raise VGGError(f"there is no preset {layers!r}: choose from {', '.join(PRESETS)}, or name layers")
        preset = preset or Preset(_weights(layers), "l1", "vgg16")
        named = check_choice("distance", distance, DISTANCES) if distance else None
        distance = named or preset.distance
        style_distance = check_choice("style_distance", style_distance or (named if named in KINDS else "l2"), KINDS)
        if not (_is_weight(epsilon) and epsilon >= MIN_EPSILON):
            raise VGGError(f"epsilon must be a number from {MIN_EPSILON} up, as in 1e-3, not {epsilon!r}")
        grams = _weights(style or ())
        net = _model_up_to(preset.model if model is None else model, convention, [*preset.layers, *grams], pooling)
        terms: list[Term] = []
        for name, weight in preset.layers.items():
            if distance == "gram":
                grams[name] = grams.get(name, 0) + weight
            else:
                channels = net.architecture.shapes()[name].channels
                weights = torch.full([channels], weight / channels, dtype=torch.float64, device="cpu")
                terms.append(Difference(name, KINDS[distance], weights, float(epsilon)))
        terms += [Gram(name, weight, KINDS[style_distance], float(epsilon)) for name, weight in grams.items()]
        super().__init__(
            net, terms, value_range, memory=memory, reduction=reduction, check_range=check_range, preprocess=preprocess
        )

    def forward(
        self, x: Tensor, target: Tensor | Features, style: Features | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Return the loss.

        `target` has N images, or one for all, or comes from `encode`. `mask` is (N or 1, 1, H, W), and weighs the
        positions. With `style` from `encode_style`, the Gram terms aim at that and the others at `target`.
        """
        return self._loss(x, target, style, mask)

    def terms(
        self, x: Tensor, target: Tensor | Features, style: Features | None = None, *, mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each layer's weighted term.

        Each includes the layer's Gram term, after the `reduction`. They add up to the loss, and have gradients.
        """
        return self._terms(x, target, style, mask)

    def encode_content(self, target: Tensor) -> Features:
        """Precompute a target's features without its Gram matrices. Pass the result beside a `style`."""
        return self._encode(target, [term for term in self._objective.value.terms if not isinstance(term, Gram)])

    def encode_style(self, *pictures: Tensor, weights: Sequence[float] | None = None) -> Features:
        """Precompute a style's Gram matrices. Several images, of any sizes, are blended by `weights`."""
        terms = [term for term in self._objective.value.terms if isinstance(term, Gram)]
        if not terms:
            raise VGGError('this loss has no Gram terms: give it style=, or distance="gram"')
        weights = [1] * len(pictures) if weights is None else weights
        if len(weights) != len(pictures) or not all(map(_is_weight, weights)) or not sum(weights):
            raise VGGError(f"each of the {len(pictures)} styles needs a weight of 0 or more, one above 0: {weights}")
        styles = [self._encode(y, terms) for y in pictures]
        shares = [weight / sum(weights) for weight in weights]
        if len({len(y) for y in pictures} - {1}) > 1:
            raise VGGError("styles that are blended need the same number of images, or one")
        return {
            key: reduce(torch.add, map(torch.mul, (style[key] for style in styles), shares, strict=True))
            for key in styles[0]
        }


class LPIPS(FeatureLoss):
    """The LPIPS perceptual distance, on VGG-16.

    It is version 0.1 of Zhang et al. (arXiv 1801.03924): the sum over five layers of the mean of `sum(w * (x / |x| - y
    / |y|)²)`, with `w` fitted to people's judgements.

    The result is (N,). `keepdim` gives (N, 1, 1, 1), as the lpips package does, and `spatial` gives (N, 1, H, W). A
    checkpoint may hold that package's keys in this module's place. `model` must be a copy of torchvision's VGG-16, in
    any format or at half precision. The input and the other arguments are as for `PerceptualLoss`.
    """

    def __init__(
        self,
        *,
        value_range: Sequence[float],
        spatial: bool = False,
        keepdim: bool = False,
        reduction: str = "none",
        model: Source | nn.Module = "vgg16",
        convention: str | None = None,
        check_range: bool = True,
        memory: float | None = None,
    ) -> None:
        net, weights = _calibrated("lpips", model, convention, "max")
        terms = [Difference(name, UNIT_SQUARED, weights[name]) for name in weights]
        super().__init__(
            net, terms, value_range, memory=memory, reduction=reduction, check_range=check_range, keepdim=keepdim
        )
        self.spatial = spatial
        self.register_load_state_dict_pre_hook(calibration.drop_lpips_keys)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor, target: Tensor | Features, *, mask: Tensor | None = None) -> Tensor:
        """Return the distances.

        `target` has N images, or one for all, or comes from `encode`. `mask` is (N or 1, 1, H, W), and weighs the
        positions.
        """
        if not self.spatial:
            return super().forward(x, target, mask=mask)
        if mask is not None or self.reduction != "none":
            raise VGGError(
                "a spatial map takes no mask or reduction: leave out spatial=True, or weigh the map yourself"
            )
        return self.map(x, target)

    def map(self, x: Tensor, target: Tensor | Features) -> Tensor:
        """Return an (N, 1, H, W) map of the distances. Each layer's map is upsampled, and they are added up."""
        maps = self._objective.value.maps(*self._operands(x, target)[:3])
        total = reduce(torch.add, (functional.interpolate(part, x.shape[-2:], mode="bilinear") for part in maps))
        return total.view(len(x), 1, *x.shape[2:])


class DISTS(FeatureLoss):
    """The DISTS perceptual distance, which tolerates resampled textures.

    It is that of Ding et al. (arXiv 2004.07728), at the images' own size, and gives (N,). `model` must be a copy of
    torchvision's VGG-16. The input and the other arguments are as for `PerceptualLoss`.
    """

    def __init__(
        self,
        *,
        value_range: Sequence[float],
        reduction: str = "none",
        model: Source | nn.Module = "vgg16",
        convention: str | None = None,
        check_range: bool = True,
        memory: float | None = None,
    ) -> None:
        net, weights = _calibrated("dists", model, convention, "l2")
        total = sum(float(part.double().sum()) for part in weights.values())
        terms = [Similarity(name, part.double() / total) for name, part in weights.items()]
        super().__init__(net, terms, value_range, memory=memory, reduction=reduction, check_range=check_range)


def _model_up_to(source: Source | nn.Module, convention: str | None, names: Iterable[str], pooling: str) -> Model:
    """Return a model as far as the deepest of `names`, with its max-pools replaced by `pooling`."""
    model = open_any(source, convention)
    architecture = model.architecture
    pooling = check_choice("pooling", pooling, POOLINGS)
    if not (depths := [architecture.index(name) for name in names]):
        raise VGGError(f"name at least one layer: choose from {', '.join(architecture.names)}")
    layers = architecture.layers[: max(depths) + 1]
    if isinstance(source, NetworkBase):
        check_freezable(source, [layer.name for layer in layers])
    return model.with_layers(_pooled(layer, pooling) for layer in layers)


def _pooled(layer: Layer, pooling: str) -> Layer:
    if not isinstance(layer, MaxPool) or pooling == "max":
        return layer
    if pooling == "l2":
        return L2Pool(layer.name, stride=layer.stride)
    # The engine has no average that rounds up, and a loss needs no particular size of map.
    return AveragePool(layer.name, kernel=layer.kernel, stride=layer.stride, padding=layer.padding)


def _calibrated(
    metric: str, model: Source | nn.Module, convention: str | None, pooling: str
) -> tuple[Model, dict[str, Tensor]]:
    """Return the model for a metric, and its authors' weights for each layer's channels."""
    weights = calibration.channel_weights(metric)
    net = _model_up_to(model, convention, filter(None, weights), "max")
    calibration.check_model(metric, net)
    return net.with_layers(_pooled(layer, pooling) for layer in net.architecture.layers), weights


def _weights(layers: Layers | str) -> dict[str, float]:
    """Return each layer's weight, from a name, a list of names or a mapping."""
    names = [layers] if isinstance(layers, str) else layers
    if not isinstance(names, Iterable):
        raise VGGError(f'layers go by name, as in ["relu3_3"] or {{"relu3_3": 1.0}}, not {layers!r}')
    weights = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, 1.0)
    for name, weight in weights.items():
        if not _is_weight(weight):
            raise VGGError(f"the weight of {name} must be a number of 0 or more, not {weight!r}")
    return {name: float(weight) for name, weight in weights.items()}


def _is_weight(weight: object) -> bool:
    return isinstance(weight, Real) and isfinite(weight) and float(weight) >= 0
