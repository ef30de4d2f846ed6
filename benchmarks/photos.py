"""The user's photos as tensors."""

from itertools import cycle, islice

import numpy as np
import torch
from PIL import ImageOps
from torchvision.transforms.functional import gaussian_blur

from vggnet import images


def batch_of(folder, count, height, width=None):
    """(count, 3, height, width) in [0, 1], each the middle of a photo."""
    files = islice(cycle(images.find([folder])), count)
    pixels = np.stack([ImageOps.fit(images.read(file), (width or height, height)) for file in files])
    return torch.from_numpy(pixels).movedim(-1, 1).contiguous() / 255


def with_targets(folder, count, side):
    """Photos, and the same a little blurred."""
    x = batch_of(folder, count, side)
    return x, gaussian_blur(x, 5)
