"""From a user's images to tensors, and from the painted pixels back into the photo."""

from math import log

import numpy as np
import torch
from PIL import Image, ImageChops, ImageStat
from torch import Tensor

from vggnet.errors import VGGError
from vggnet.images import Picture, PixelRange, UnknownRangeError, rereadable
from vggnet.images.boxes import Size
from vggnet.images.channels import LUMA
from vggnet.images.raster import Raster, read_raster
from vggnet.images.samples import MAX_UINT16

FAINT_ALPHA = 16
"""Below this opacity a resized pixel's colour is mostly rounding error."""
SHAPE_TOLERANCE = 0.03
NOISE = 0.1


def read_own(picture: Picture, pixel_range: PixelRange | None = None) -> Image.Image:
    """Read an image such as we write, as RGB or RGBA. Its 16 bits may be too dark to show that they are all used."""
    picture = rereadable(picture)
    try:
        return read_raster(picture).to_image()
    except UnknownRangeError:
        if pixel_range is None and isinstance(picture, np.ndarray):
            raise
        return read_raster(picture, pixel_range=pixel_range or (0, MAX_UINT16)).to_image()


def read_mask(picture: Picture) -> Image.Image:
    """Return a mask in mode L: its opacity if it has transparency, and otherwise its brightness."""
    if isinstance(picture, np.ndarray) and picture.dtype.kind in "iu" and np.isin(picture, (0, 1)).all():
        picture = picture.astype(bool)
    image = read_own(picture)
    mask = image.getchannel("A") if image.mode == "RGBA" else image.convert("L")
    return mask.point(lambda level: 255 * level) if mask.getextrema()[1] == 1 else mask  # as segmenters save them


def check_shape(role: str, size: Size, photo: Size) -> None:
    """Refuse an image that would have to be stretched to cover the photo."""
    if abs(log(size[0] * photo[1] / (size[1] * photo[0]))) > SHAPE_TOLERANCE:
        raise VGGError(
            f"the {role} is {size[0]}x{size[1]} and the photo {photo[0]}x{photo[1]}: give one of the same shape"
        )


def painted_area(photo: Raster, mask: Image.Image | None) -> Image.Image | None:
    """Return how much each pixel shows of the painting, in mode L, or None if all show it in full."""
    area = mask
    if photo.has_alpha:
        alpha = photo.to_image().getchannel("A")
        area = alpha if mask is None else ImageChops.multiply(alpha, mask)
    if area is not None and not area.getbbox():
        raise VGGError("there is nothing to paint: it needs pixels that are opaque, and white in any mask")
    return area


def to_tensor(image: Image.Image, size: Size, device: torch.device, *, grey: bool = False) -> Tensor:
    """Return the resized image as (1, C, H, W) in [0, 1].

    What is transparent becomes white. A soft edge keeps its own colour, or the result would have a fringe.
    """
    image = image.resize(size, Image.Resampling.LANCZOS)
    if image.mode == "RGBA":
        visible = image.getchannel("A").point(lambda alpha: min(255, alpha * 255 // FAINT_ALPHA))
        image = Image.composite(image.convert("RGB"), Image.new("RGB", size, "white"), visible)
    values = np.atleast_3d(np.array(image.convert("L") if grey else image))
    return torch.from_numpy(values).to(device).permute(2, 0, 1)[None].contiguous().float().div_(255)


def noise_like(style: Tensor, size: Size, seed: int) -> Tensor:
    """Return noise about a style's mean colour. A seed gives the same on every device."""
    shape = (*style.shape[:2], *size[::-1])
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=style.dtype, device="cpu")
    return (style.mean((2, 3), keepdim=True) + NOISE * noise.to(style.device)).clamp_(0, 1)


def match_brightness(image: Image.Image, photo: Image.Image, area: Image.Image | None) -> Image.Image:
    """Return the image in grey, with the mean and contrast that the photo has in an area."""
    grey = image.convert("L")
    reference = photo.convert("L") if area is None else photo.convert("L").resize(area.size)
    source, target = ImageStat.Stat(grey), ImageStat.Stat(reference, area)
    levels = (np.arange(256) - source.mean[0]) * target.stddev[0] / max(1, source.stddev[0]) + target.mean[0]
    return grey.point(levels.clip(0, 255).round().astype(int).tolist())


def lay_on(photo: Raster, pixels: Tensor, mask: Image.Image | None) -> Raster:
    """Return the photo with (1, C, H, W) sRGB pixels painted on it through a mask. Grey pixels get its colours.

    Its depth, its profile and its alpha stay, and so do its exact values wherever the mask is black.
    """
    result = Raster(photo.values.copy(), photo.profile)
    shares = None if mask is None else np.asarray(mask.resize(photo.size, Image.Resampling.BILINEAR))
    for rows in photo.bands():
        paint = pixels[0, :, rows].permute(1, 2, 0).contiguous().numpy(force=True)
        if paint.shape[2] == 1:
            colours = photo.srgb_colours(rows)
            paint = (colours + paint - colours @ np.array(LUMA, np.float32)[:, None]).clip(0, 1)
        paint = photo.from_srgb(paint) * photo.white
        if shares is not None:
            under = photo.values[rows, :, :3]
            paint = under + (paint - under) * (shares[rows, :, None] / np.float32(255))
        result.values[rows, :, :3] = np.rint(paint)
    return result
