"""`vggnet.preprocess`: from images to a network's input."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from vggnet import images
from vggnet.errors import VGGError, check_whole
from vggnet.images import Picture, PixelRange
from vggnet.images.geometry import covering_scale
from vggnet.images.protocols import Protocol
from vggnet.nn.compat import FollowsMoves
from vggnet.nn.network import NetworkBase

IMAGENET_SIZE = 224


def preprocess(
    pictures: Picture | Iterable[Picture],
    net: NetworkBase | None = None,
    *,
    scale: int | None = None,
    crop: bool = True,
    pixel_range: PixelRange | None = None,
) -> Tensor:
    """Turn images into an (N, C, H, W) batch in [0, 1].

    `pictures` is one image or several, in any form that `images.read` takes. Each is resized and centre-cropped as a
    `Classifier` would. The size, scale, channels, pixel range, device and dtype are those of `net`. Without one, the
    batch is RGB, cropped to 224 pixels from 256.

    `scale` is the length to which the shorter side is resized. `crop=False` keeps each whole image, and they must then
    have one shape. `pixel_range` gives the values of black and white in 16-bit or float images.

    >>> preprocess("examples/cat.jpg").shape, preprocess("examples/cat.jpg", scale=64, crop=False).shape
    (torch.Size([1, 3, 224, 224]), torch.Size([1, 3, 64, 96]))
    """
    (channels, height, width), protocol, like = (3, IMAGENET_SIZE, IMAGENET_SIZE), None, torch.empty(0)
    if isinstance(net, NetworkBase):
        images.check_channels(net.architecture)
        (channels, height, width), protocol = net.architecture.input_shape, net.protocol
        like = net.placement if isinstance(net, FollowsMoves) else next(net.parameters(), like)
    elif net is not None:
        raise VGGError(f"preprocess takes a network from vggnet.load or vggnet.create, not {type(net).__name__}")
    size = min(height, width)
    protocol = protocol or Protocol.named("center", size)
    scale = protocol.scales[0] if scale is None else scale
    check_whole(f"the scale for a crop of {size}" if crop else "scale", scale, size if crop else 1)
    pixel_range = protocol.pixel_range if pixel_range is None else pixel_range

    views = []
    for picture in images.several(pictures):
        shorter_side = scale
        if crop and height != width:  # how far an oblong crop needs it rescaled depends on the image's own shape
            picture = images.rereadable(picture)
            original = images.read_named(picture, pixel_range=pixel_range).size
            shorter_side = covering_scale(original, (width, height), scale)
        pixels = np.asarray(images.read_named(picture, shorter_side, pixel_range=pixel_range))
        views.append(images.with_channels(images.centre_crop(pixels, height, width) if crop else pixels, channels))
    if not views:
        raise VGGError("give at least one image")
    if len({view.shape for view in views}) > 1:
        raise VGGError("uncropped images of different shapes make no batch: give one at a time, or crop them")
    return torch.from_numpy(np.stack(views)).permute(0, 3, 1, 2).contiguous().to(like) / 255
