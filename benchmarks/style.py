"""The loss of stylised images under `stylize`'s default objective, computed on torchvision's layers.

python benchmarks/style.py PHOTO STYLE RESULT...

It scores files, so it can compare releases, options and other programs.
"""

import sys

import torch
from peers.losses import activations, features
from peers.tasks import CONTENT_LAYER, STYLE_LAYERS
from PIL import Image
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

from vggnet import images
from vggnet.style import objective, sizes

WEIGHTS = [*objective.CONTENT_LAYERS.values(), *objective.STYLE_LAYERS.values()]


def statistics(trunk, image, size):
    """Return the content layer's maps, and each style layer's Gram matrix."""
    x = to_tensor(image.resize(size, Image.Resampling.LANCZOS))[None]
    *shallow, content, deepest = activations(trunk, x, [*STYLE_LAYERS.values(), CONTENT_LAYER])
    rows = [maps[0].flatten(1).double() for maps in (*shallow, deepest)]
    return [content, *(own @ own.T / own.numel() for own in rows)]


def targets(trunk, photo, style, size):
    return [statistics(trunk, photo, size)[0], *statistics(trunk, style, sizes.style_size(style.size, size, 1))[1:]]


def losses(trunk, photo, style, result):
    """Return the content and style terms together, and the penalty on noise."""
    first_size = sizes.schedule(photo.size, max(result.size), None)[0].size
    scales = [target.square().mean() for target in targets(trunk, photo, style, first_size)]
    actual, wanted = statistics(trunk, result, result.size), targets(trunk, photo, style, result.size)
    rows = zip(WEIGHTS, scales, actual, wanted, strict=True)
    terms = sum(weight / scale * functional.mse_loss(ours, target) for weight, scale, ours, target in rows)
    x = to_tensor(result)
    roughness = sum(x.diff(dim=axis).square().sum() for axis in (1, 2)) / (2 * x.numel())
    return float(terms), objective.SMOOTHNESS * float(roughness)


if __name__ == "__main__":
    photo, style, *results = map(images.read_named, sys.argv[1:])
    print("| result | content and style | noise | total |")
    with torch.no_grad():
        trunk = features()
        for name, result in zip(sys.argv[3:], results, strict=True):
            terms, noise = losses(trunk, photo, style, result)
            print(f"| {name} | {terms:.4f} | {noise:.4f} | {terms + noise:.4f} |", flush=True)
