"""The views of an image that a network gets at test time: section 3.2 of the paper, and AlexNet's ten crops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture.geometry import MAX_SCALE
from vggnet.errors import PictureError, VGGError
from vggnet.images.boxes import Frame, Size
from vggnet.images.depth import PixelRange, checked_range
from vggnet.images.geometry import centre_corner, covering_scale, rescaled_size

Pixels = NDArray[np.uint8]
"""(H, W, 3) RGB."""
Method = Callable[[Size, int], list[Frame]]
"""Returns the views, from a rescaled image's size and the network's training size."""

MAX_DENSE_PIXELS = 16_000_000
"""VGG-16 needs about 6 GB for an image of this size."""
MAX_DENSE_ASPECT = 50
"""Beyond any panorama. A thin rule from a web page would otherwise grow to many megapixels."""


def centre(size: Size, side: int, width: int | None = None) -> list[Frame]:
    """Return the central crop, which is square unless it has another `width`."""
    crop = width or side, side
    return [Frame(size, *centre_corner(size, crop), *crop)]


def grid(size: Size, side: int, count: int = 5) -> list[Frame]:
    """Return `count` by `count` evenly spaced crops, row by row."""
    lefts, tops = ([i * (length - side) // (count - 1) for i in range(count)] for length in size)
    return [Frame(size, left, top, side, side) for top, left in product(tops, lefts)]


def corners_and_centre(size: Size, side: int) -> list[Frame]:
    """Return the four corner crops and the central one."""
    return grid(size, side, count=2) + centre(size, side)


def whole(size: Size, side: int = 0) -> list[Frame]:
    """Return the uncropped image as one view, for dense evaluation."""
    width, height = size
    if max(height, width) > MAX_DENSE_ASPECT * min(height, width):
        raise PictureError(f"too thin to run densely: one side is more than {MAX_DENSE_ASPECT} times the other")
    if height * width > MAX_DENSE_PIXELS:
        raise PictureError(
            f"too large to run densely: {width}x{height} pixels once rescaled, and the limit is {MAX_DENSE_PIXELS:,}"
        )
    return [Frame(size, 0, 0, width, height)]


METHODS: dict[str, tuple[Method, ...]] = {
    "center": (centre,),
    "ten-crop": (corners_and_centre,),
    "dense": (whole,),
    "multi-crop": (grid,),
    "dense+multi-crop": (whole, grid),
}


def usual_scale(size: int) -> int:
    """Return the shorter side to which ImageNet's protocol rescales an image, for a crop of this size.

    >>> usual_scale(224)
    256
    """
    return size * 8 // 7


@dataclass(frozen=True)
class Protocol:
    """How images are rescaled, cropped and mirrored at test time. A model file records one."""

    name: str
    """A key of `METHODS`."""
    scales: tuple[int, ...]
    """The paper's Q: the lengths to which the shorter side is rescaled."""
    mirror: bool
    averages_scores: bool = False
    """Whether views are averaged before the softmax, as an SVM on averaged descriptors needs, or after it."""
    pixel_range: PixelRange | None = None
    """The values that are black and white in images of more than 8 bits."""
    inferred: bool = field(default=False, kw_only=True)
    """Whether this is only a scale inferred for another library's model. It then holds for every method."""

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise VGGError(f"there is no protocol {self.name!r}: choose from {', '.join(METHODS)}")
        if not self.scales or not all(type(scale) is int and 0 < scale <= MAX_SCALE for scale in self.scales):
            raise VGGError(f"scales are whole numbers from 1 to {MAX_SCALE}, as in 256,384, not {list(self.scales)}")
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", checked_range(self.pixel_range))  # JSON gives a list

    @classmethod
    def named(cls, name: str, size: int) -> Protocol:
        """Return a protocol's usual settings, for a network trained at `size`.

        >>> print(Protocol.named("dense", 224))
        dense, shorter side 256 pixels, mirrored
        """
        name = str(name).lower().replace("centre", "center")
        return cls(name, (usual_scale(size),), mirror=name != "center")

    @classmethod
    def uncropped(cls, size: int) -> Protocol:
        """Return the protocol for another library's model that was trained on whole images of its own size."""
        return cls("center", (size,), mirror=False, inferred=True)

    def frames(self, original: Size, side: int, width: int | None = None) -> list[list[Frame]]:
        """Return an image's views for a network trained at `side`: a list for each method and each scale in turn.

        Only `center` takes the `width` of an oblong training image.
        """
        assert not width or self.name == "center"
        sizes = [rescaled_size(original, covering_scale(original, (width or side, side), q)) for q in self.scales]
        methods: tuple[Method, ...] = (partial(centre, width=width),) if width else METHODS[self.name]
        groups = [method(size, side) for method, size in product(methods, sizes)]
        if self.mirror:
            return [group + [frame._replace(mirrored=True) for frame in group] for group in groups]
        return groups

    def __str__(self) -> str:
        sides = " and ".join(map(str, self.scales))
        return f"{self.name}, shorter side {sides} pixels" + (", mirrored" if self.mirror else "")
