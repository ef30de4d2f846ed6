"""Perceptual losses as people compute them today, on the same VGG-16 weights as ours. All take RGB in [0, 1]."""

from functools import cache, partial
from importlib.resources import files
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torchvision
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch.nn import functional

from peers.tasks import MEAN, STD

FIVE_LAYERS = {"relu1_2": 3, "relu2_2": 8, "relu3_3": 15, "relu4_3": 22, "relu5_3": 29}
# Both packages ship their calibration in the format from before PyTorch 1.6, which `weights_only` refuses. Those files
# are as trusted as the packages' code, and PyTorch's reader keeps these oracles independent of ours.
load_packaged = partial(torch.load, map_location="cpu", weights_only=False)


def features():
    """torchvision's trunk alone, so that the head does not count against a peer's memory."""
    with torch.device("meta"):
        trunk = torchvision.models.vgg16().features
    with safe_open(try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors"), "pt") as file:
        trunk.load_state_dict({key: file.get_tensor(f"features.{key}") for key in trunk.state_dict()}, assign=True)
    return trunk.eval().requires_grad_(False)


def normalised(x):
    mean, std = _statistics(x.device, x.dtype)
    return (x - mean) / std


@cache
def _statistics(device, dtype):
    return torch.tensor([MEAN, STD], device=device, dtype=dtype)[..., None, None]


def activations(trunk, x, indices):
    x, found = normalised(x), []
    for index, layer in enumerate(trunk[: max(indices) + 1]):
        x = layer(x)
        found += [x] * (index in indices)
    return found


def plain_loss(dtype=torch.float32):
    trunk, indices = features().to(dtype), FIVE_LAYERS.values()
    return lambda x, y: sum(
        map(functional.l1_loss, activations(trunk, x, indices), activations(trunk, y, indices), strict=True)
    )


def basicsr_loss(weights, style_weight, dtype=torch.float32):
    """BasicSR's formula with its default criterion, L1, for weights by the index of a layer."""
    trunk = features().to(dtype)
    for module in trunk:
        module.inplace = False

    def gram(maps):
        return maps.flatten(2) @ maps.flatten(2).mT / maps[0].numel()

    def loss(x, y):
        layers = zip(weights.values(), activations(trunk, x, weights), activations(trunk, y, weights), strict=True)
        l1 = functional.l1_loss
        return sum(weight * (l1(a, b) + style_weight * l1(gram(a), gram(b))) for weight, a, b in layers)

    return loss


def with_our_weights(make):
    with patch("torchvision.models.vgg16", return_value=SimpleNamespace(features=features())):
        return make().requires_grad_(False)


def authors_lpips(dtype=torch.float32, **options):
    import lpips

    with patch("torch.load", load_packaged):
        metric = with_our_weights(lambda: lpips.LPIPS(net="vgg", verbose=False, **options)).to(dtype)
    return lambda x, y: metric(x, y, normalize=True)


def authors_dists(dtype=torch.float32):
    from DISTS_pytorch import DISTS

    metric = with_our_weights(lambda: DISTS(load_weights=False))  # it looks for its weights in the wrong folder
    weights = load_packaged(files("DISTS_pytorch") / "weights.pt")
    metric.alpha.data, metric.beta.data = weights["alpha"], weights["beta"]
    metric.to(dtype)
    return lambda x, y: metric(x, y, require_grad=True)
