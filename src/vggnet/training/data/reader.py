"""Decodes images. Small ones are decoded once and cached; the others are read whenever they are needed."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from vggnet import images
from vggnet.errors import PictureError, VGGError
from vggnet.images import Picture
from vggnet.images.boxes import Size
from vggnet.images.protocols import Pixels
from vggnet.training.data.torch_dataset import as_picture
from vggnet.utils.threads import in_parallel

MAX_CACHED_IMAGE_BYTES = 96 * 96 * 3
MAX_CACHE_BYTES = 2**30

type Transform = Callable[[Image.Image], Any]
"""A user's augmentation. It gives a PIL image, an array, or a (C, H, W) tensor in [0, 1]."""


class LostImageError(VGGError):
    """An image that was readable when the run began no longer is."""

    @classmethod
    def of(cls, path: Path, error: PictureError) -> Self:
        return cls(f"{path} can no longer be read ({error})")


class ImageReader:
    """Reads images as (H, W, 3) bytes, with a bounded cache that holds each small one at its latest scale."""

    def __init__(
        self,
        threads: int,
        pixel_range: images.PixelRange | None = None,
        pictures: Callable[[Path], Picture] | None = None,
        transform: Transform | None = None,
    ) -> None:
        """`pictures` gives the image of each name, if they are not files. Those may be random, so none is cached."""
        self.threads = threads
        self._pixel_range = pixel_range
        self.picture = pictures or (lambda path: path)
        self._max_cache_bytes = 0 if pictures else MAX_CACHE_BYTES
        self._transform = transform
        self._cache: dict[Path, tuple[Pixels, Size]] = {}
        self.cached_bytes = 0
        self._needs_threads = True

    def read(self, path: Path, shorter_side: int | None = None) -> tuple[Pixels, Size]:
        """Return the pixels, rescaled if `shorter_side` is given, and the image's original width and height."""
        cached = self._cache.get(path)
        if cached is not None and min(cached[0].shape[:2]) == shorter_side:
            return cached
        image, original_size = images.read_sized(self.picture(path), shorter_side, pixel_range=self._pixel_range)
        pixels = np.asarray(image)
        growth = pixels.size - (0 if cached is None else cached[0].size)
        if pixels.size <= MAX_CACHED_IMAGE_BYTES and self.cached_bytes + growth <= self._max_cache_bytes:
            self._cache[path] = pixels, original_size
            self.cached_bytes += growth
        if shorter_side or pixels.size > MAX_CACHED_IMAGE_BYTES:
            self._needs_threads = True
        return pixels, original_size

    def read_transformed(self, path: Path, shorter_side: int) -> tuple[Pixels, Size]:
        """Return what `read` does, after the user's transform. If that changes the size, the result is rescaled."""
        pixels, original_size = self.read(path, shorter_side)
        if self._transform:
            self._needs_threads = True
            pixels = np.asarray(images.read(as_picture(self._transform(Image.fromarray(pixels))), shorter_side))
        return pixels, original_size

    def map[T, R](self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `work`, which calls `read`, to each item.

        It uses several threads only if the last call had much to decode, since the rest of the work holds the GIL.
        """
        if not self._needs_threads:
            return list(map(work, items))
        self._needs_threads = False
        return in_parallel([partial(work, item) for item in items], self.threads)
