"""Section 3.1's augmentation: a random scale, crop and flip, and AlexNet's colour shift.

Also vertical flips, rotation, contrast and CutMix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from vggnet.images.boxes import Frame, Size
from vggnet.images.protocols import Pixels
from vggnet.training.settings import Recipe
from vggnet.weights import Floats


class RandomCrop(NamedTuple):
    """A crop that is drawn before the image's size is known."""

    scale: int
    y: float
    x: float
    """With `y`, where it lies among the possible positions, each from 0 to below 1."""
    mirrored: bool
    upside_down: bool = False
    angle: float = 0
    """In degrees, anticlockwise."""
    contrast: float = 1
    """A factor on each pixel's distance from the crop's mean grey."""


@dataclass(frozen=True)
class Augmentation:
    """Draws the recipe's crops, of side `size`, and colour shifts for images whose RGB has this `covariance`."""

    recipe: Recipe
    size: int
    scales: Sequence[int]
    covariance: Sequence[Sequence[float]]

    def draw_crops(self, generator: np.random.Generator, mirrored: NDArray[np.bool_]) -> list[RandomCrop]:
        """Return a crop for each item of `mirrored`."""
        scales = generator.integers(self.scales[0], self.scales[-1], len(mirrored), endpoint=True)
        y, x = generator.random((2, len(mirrored))).tolist()
        # From a stream of their own, so that turning one on changes no other draw.
        flips, turns, contrasts = generator.spawn(1)[0].uniform(-1, 1, (3, len(mirrored)))
        recipe = self.recipe
        changes = (flips < 0) & recipe.vertical_flip, turns * recipe.rotation, 1 + contrasts * recipe.contrast
        columns = scales.tolist(), y, x, mirrored.tolist(), *(values.tolist() for values in changes)
        return list(map(RandomCrop, *columns, strict=True))

    def draw_colour_shifts(self, generator: np.random.Generator, count: int) -> Floats:
        """Return (count, 3) shifts: the principal components of RGB, each times its eigenvalue and a normal draw."""
        values, vectors = np.linalg.eigh(self.covariance)
        draws = generator.normal(0, self.recipe.colour_shift, (count, 3))
        shifts: Floats = ((draws * values) @ vectors.T).astype(np.float32)
        return shifts

    def frame(self, crop: RandomCrop, rescaled: Size) -> Frame:
        """Place the crop on an image of this width and height. With padding it can reach outside the image."""
        width, height = rescaled
        padding = self.recipe.padding
        margin = 2 * padding - self.size + 1
        left = int(crop.x * (width + margin)) - padding
        top = int(crop.y * (height + margin)) - padding
        return Frame(rescaled, left, top, self.size, self.size, crop.mirrored)


def crop_pixels(pixels: Pixels, frame: Frame) -> Pixels:
    """Copy the frame out of a rescaled (H, W, 3) image, which is reflected at its edges."""
    rows = _reflected_indices(frame.top, frame.height, len(pixels))
    columns = _reflected_indices(frame.left, frame.width, frame.size[0])
    return pixels.take(rows, 0).take(columns[::-1] if frame.mirrored else columns, 1)


def augmented_crop(pixels: Pixels, frame: Frame, crop: RandomCrop) -> Pixels:
    """Return what `crop_pixels` does, with the crop's rotation about the frame's middle, its flip and its contrast."""
    margin = ceil(frame.width * (sqrt(2) - 1) / 2) + 1 if crop.angle else 0  # so that the corners have pixels
    side = frame.width + 2 * margin
    pixels = crop_pixels(
        pixels, frame._replace(left=frame.left - margin, top=frame.top - margin, width=side, height=side)
    )
    if crop.angle or crop.contrast != 1:
        image = Image.fromarray(pixels).rotate(crop.angle, Image.Resampling.BILINEAR)
        image = image.crop((margin, margin, side - margin, side - margin))
        pixels = np.asarray(ImageEnhance.Contrast(image).enhance(crop.contrast))
    return pixels[::-1] if crop.upside_down else pixels


def cutmix(crops: Pixels, targets: Floats, widths: Sequence[int]) -> None:
    """Apply CutMix (Yun et al., arXiv 1905.04899) in place, to (N, H, W, 3) crops and their (N, classes) targets.

    Each pair swaps its left strips, of that pair's width, and as much of its targets.

    >>> crops, targets = np.arange(2, dtype=np.uint8).repeat(12).reshape(2, 1, 4, 3), np.eye(2, dtype=np.float32)
    >>> cutmix(crops, targets, widths=[1])
    >>> crops[:, 0, :, 0].tolist(), targets.tolist()
    ([[1, 0, 0, 0], [0, 1, 1, 1]], [[0.75, 0.25], [0.25, 0.75]])
    """
    for first, width in zip(range(0, len(crops) - 1, 2), widths, strict=False):
        pair = slice(first, first + 2)
        crops[pair, :, :width] = crops[pair, :, :width][::-1]
        targets[pair] += width / crops.shape[2] * (targets[pair][::-1] - targets[pair])


@lru_cache(maxsize=1024)
def _reflected_indices(start: int, count: int, length: int) -> NDArray[np.intp]:
    last = length - 1
    indices: NDArray[np.intp] = last - np.abs(last - np.arange(start, start + count) % max(1, 2 * last))
    return indices
