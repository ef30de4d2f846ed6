"""The limit on an image's size, and rescaling and cropping that equal torchvision's."""

from math import ceil
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from vggnet.errors import PictureError, VGGError

MAX_PIXELS = 210_000_000  # a little above the photos of 200-megapixel phones


def check_size(size: tuple[int, int], when: str = "") -> None:
    """Raise `PictureError` if a (width, height) is empty or too large. `when` follows the size in the message."""
    width, height = size
    if width * height == 0:
        raise PictureError(f"no pixels: the size is {width}x{height}")
    if width * height > MAX_PIXELS:
        raise PictureError(f"too large: {width}x{height} pixels{when}, and the limit is {MAX_PIXELS:,}")


def rescaled_size(size: tuple[int, int], shorter_side: int) -> tuple[int, int]:
    """Return the (width, height) with that shorter side. The longer one is rounded down.

    >>> rescaled_size((500, 375), 256)
    (341, 256)
    """
    if shorter_side < 1:
        raise VGGError(f"the shorter side must be at least 1 pixel, not {shorter_side}")
    width, height = (side * shorter_side // min(size) for side in size)
    check_size((width, height), " once rescaled")
    return width, height


def rescale(image: Image.Image, shorter_side: int) -> Image.Image:
    """Return a resized copy, bilinear and antialiased, as torchvision's `Resize(shorter_side)` does."""
    return image.resize(rescaled_size(image.size, shorter_side), Image.Resampling.BILINEAR)


def covering_scale(size: tuple[int, int], crop: tuple[int, int], scale: int) -> int:
    """Return the least shorter side at which an image covers a crop that is enlarged to a shorter side of `scale`.

    Both are (width, height). For a square crop it is `scale`.

    >>> covering_scale((400, 300), (128, 96), 96), covering_scale((300, 400), (128, 96), 96)
    (96, 128)
    """
    needed = (side * scale // min(crop) for side in crop)
    return max(ceil(length * min(size) / side) for length, side in zip(needed, size, strict=True))


def centre_corner(size: tuple[int, int], crop: tuple[int, int]) -> tuple[int, int]:
    """Return the left and top of the central crop. They round half to even, as torchvision's do."""
    (width, height), (crop_width, crop_height) = size, crop
    if crop_width > width or crop_height > height:
        raise PictureError(f"too small: {width}x{height} pixels for a crop of {crop_width}x{crop_height}")
    return round((width - crop_width) / 2), round((height - crop_height) / 2)


def centre_crop(pixels: NDArray[Any], side: int, width: int | None = None) -> NDArray[Any]:
    """Return the central (side, width, C) part of (H, W, C) pixels, as a view. By default it is square."""
    width = width or side
    left, top = centre_corner((pixels.shape[1], pixels.shape[0]), (width, side))
    return pixels[top : top + side, left : left + width]
