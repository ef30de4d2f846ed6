"""Between pictures and tensors, in colour or as brightness alone (Gatys et al., arXiv 1606.05897)."""

import numpy as np
import torch
from PIL import Image, ImageStat
from torch import Tensor

from vggnet.style.sizes import Size


def to_tensor(picture: Image.Image, size: Size, device: torch.device) -> Tensor:
    values = np.atleast_3d(np.array(picture.resize(size, Image.Resampling.LANCZOS)))
    return torch.from_numpy(values).to(device).permute(2, 0, 1)[None].contiguous().float().div_(255)


def to_picture(pixels: Tensor, photo: Image.Image) -> Image.Image:
    """Grey pixels get the photo's colours."""
    bands = [Image.fromarray(channel.mul(255).round_().byte().numpy(force=True)) for channel in pixels[0]]
    if len(bands) == 3:
        return Image.merge("RGB", bands)
    _, *colours = photo.resize(bands[0].size, Image.Resampling.LANCZOS).convert("YCbCr").split()
    return Image.merge("YCbCr", [*bands, *colours]).convert("RGB")


def grey_like(painting: Image.Image, photo: Image.Image) -> Image.Image:
    """The painting in grey, with the photo's brightness and contrast."""
    grey = painting.convert("L")
    own, wanted = ImageStat.Stat(grey), ImageStat.Stat(photo.convert("L"))
    levels = (np.arange(256) - own.mean[0]) * wanted.stddev[0] / max(1, own.stddev[0]) + wanted.mean[0]
    return grey.point(levels.clip(0, 255).round().astype(int).tolist())
