"""Saliency: the pixels on which a class's score, or a channel, depends."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import batched
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vggnet import images
from vggnet.datasets.labels import Classes
from vggnet.errors import VGGError, check_choice
from vggnet.images import Picture
from vggnet.images.protocols import Pixels
from vggnet.nn.network import NetworkBase
from vggnet.plots.tiles import Grid, coloured, sheet
from vggnet.tasks.locate.heat import HEAT_METHODS, stretch_to_unit
from vggnet.tasks.show.gradients import network, noise, to_tensor, with_gradients
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject
from vggnet.weights import Floats

CAPTIONS = {"gradient": "gradient", "smoothgrad": "SmoothGrad", "grad-cam": "Grad-CAM", "layer-cam": "Layer-CAM"}
DEFAULT_METHODS = "gradient", "smoothgrad", "grad-cam"
SAMPLES, NOISE = 32, 0.15
"""SmoothGrad's noisy copies, and the standard deviation of their noise."""
BATCH_PIXELS = 8 * 224 * 336
"""The copies in a batch share one reading of the head's weights."""
MAX_TARGETS = 24
HEAT_OPACITY = 0.65


def saliency(
    subject: Subject,
    image: Picture,
    layer: Sequence[str] | None = None,
    channels: Sequence[int] | None = None,
    classes: Classes | None = None,
    method: Sequence[str] = DEFAULT_METHODS,
    scale: int | None = None,
    steps: int = SAMPLES,
    seed: int = 0,
) -> Shown:
    """Show a row of maps for each class, by default the top one. `layer` is the one that Grad-CAM weighs.

    With `channels`, or in a model without classes, the rows are for channels of `layer`. A class's score is its logit,
    averaged over the image. Heat maps are stretched over the image and to [0, 1], as pytorch-grad-cam's are.
    """
    methods = [check_choice("method", name, CAPTIONS) for name in method]
    if layer and len(layer) > 1:
        raise VGGError("saliency takes one layer: call it for each")
    heat_layer = layer[0] if layer else subject.architecture.feature_layer
    _, indices = subject.targets(None, channels, classes)
    explains_class = channels is None and subject.architecture.head
    target = subject.architecture.score_layer if explains_class else heat_layer
    indices = subject.channels(target, indices, 0)
    if len(indices) > MAX_TARGETS:
        raise VGGError(f"a figure has room for the saliency of {MAX_TARGETS} classes or channels, not {len(indices)}")
    pixels, _ = subject.read(image, scale)
    subject.check_fits(pixels.shape[:2], [target])

    maps = {}
    with with_gradients(subject) as device:
        net, x = network(subject, [target], pixels.shape[:2], device), to_tensor(subject, pixels, device)
        features = net.activations(x, heat_layer)[heat_layer].requires_grad_()
        outputs = features if target == heat_layer else net.activations(features, target, after=heat_layer)[target]
        scores = subject.finite(outputs[0].mean((1, 2)).numpy(force=True))
        indices = indices or [int(scores[: len(subject.labels) if explains_class else None].argmax())]
        for name in methods:
            if name == "gradient":
                maps[name] = _gradient_maps(net, x, target, indices)
            elif name == "smoothgrad":
                copies = _noisy_copies(subject, x, steps, seed)
                maps[name] = reduce(np.add, (_gradient_maps(net, batch, target, indices) for batch in copies))
                maps[name] /= steps
            else:
                heat = [_heat(name, features, grad) for grad in _gradients(outputs, features, indices)]
                maps[name] = _over_image(np.stack(heat), pixels.shape[:2])

    def grid(row: int, index: int) -> Grid:
        tiles = [pixels, *(_tile(name, maps[name][row], pixels) for name in maps)]
        names = [CAPTIONS[name] + (f" at {heat_layer}" if name in HEAT_METHODS else "") for name in maps]
        heading = f"class: {subject.caption(target, index)}" if explains_class else f"{target}, channel {index}"
        return Grid(tiles, ["image", *names], heading, smooth=True)

    arrays = {"image": pixels, "indices": np.array(indices), **maps}
    return Shown(arrays, partial(sheet, [grid(row, index) for row, index in enumerate(indices)]))


def _gradients(outputs: Tensor, x: Tensor, indices: Sequence[int]) -> Iterator[Tensor]:
    """Yield the gradient for `x` of each of these channels' mean in the (N, C, h, w) outputs."""
    for index in indices:
        yield torch.autograd.grad(outputs[:, index].mean((1, 2)).sum(), x, retain_graph=True)[0]


def _gradient_maps(net: NetworkBase, x: Tensor, layer: str, indices: Sequence[int]) -> Floats:
    """Return (indices, H, W), summed over the batch: the largest magnitude of a pixel's colours (arXiv 1312.6034)."""
    x = x.detach().requires_grad_()
    gradients = _gradients(net.activations(x, layer)[layer], x, indices)
    return torch.stack([grad.abs().amax(1).sum(0) for grad in gradients]).numpy(force=True)


def _noisy_copies(subject: Subject, x: Tensor, count: int, seed: int) -> Iterator[Tensor]:
    """Yield batches of the image with noise added, over which SmoothGrad (arXiv 1706.03825) averages."""
    generator = torch.Generator().manual_seed(seed)
    size = ceil(BATCH_PIXELS / x[0, 0].numel())
    for batch in batched(subject.progress(range(count), total=count, unit=" copies"), size, strict=False):
        yield x + NOISE * noise((len(batch), *x.shape[1:]), generator).to(x)


def _heat(method: str, features: Tensor, gradient: Tensor) -> Floats:
    """Return the (h, w) heat, from a layer's (1, C, h, w) output and its gradient."""
    flat = (tensor[0].flatten(1).numpy(force=True) for tensor in (features, gradient))
    return HEAT_METHODS[method](*flat).clip(min=0).reshape(features.shape[2:])


def _over_image(heat: Floats, sides: Sequence[int]) -> Floats:
    """Return a layer's (K, h, w) heat stretched over the image, as in Grad-CAM's paper, and from 0 to 1."""
    stretched = functional.interpolate(torch.from_numpy(heat)[None].double(), sides, mode="bilinear")[0]
    return stretch_to_unit(stretched.numpy()).astype(np.float32)


def _tile(method: str, values: Floats, pixels: Pixels) -> Pixels:
    """Return a map in colour. The coarse ones lie over the image in grey."""
    if method not in HEAT_METHODS:
        return coloured(values / (np.quantile(values, 0.995) or values.max() or 1), "inferno")
    blend = HEAT_OPACITY * coloured(values, "inferno") + (1 - HEAT_OPACITY) * images.with_channels(pixels, 1)
    return blend.round().astype(np.uint8)
