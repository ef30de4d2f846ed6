"""Finds images and reads them as upright 8-bit sRGB, with NumPy and Pillow alone.

`discovery` lists the files, and `loader` reads one. Images of more than 8 bits go through `samples`, which decodes
their stored values, and `depth`, which scales those. `raster` reads and writes images that keep their depth, alpha and
profile. It, `boxes` and `protocols` are imported only by those who need them.
"""

from vggnet.images.channels import check_channels, with_channels
from vggnet.images.depth import PixelRange, UnknownRangeError, checked_range
from vggnet.images.discovery import expand_folders, find
from vggnet.images.geometry import MAX_PIXELS, centre_crop, rescale
from vggnet.images.loader import (
    Picture,
    configure_pillow,
    is_single,
    read,
    read_named,
    read_sized,
    rereadable,
    several,
    upright_size,
)

__all__ = [
    "MAX_PIXELS",
    "Picture",
    "PixelRange",
    "UnknownRangeError",
    "centre_crop",
    "check_channels",
    "checked_range",
    "configure_pillow",
    "expand_folders",
    "find",
    "is_single",
    "read",
    "read_named",
    "read_sized",
    "rereadable",
    "rescale",
    "several",
    "upright_size",
    "with_channels",
]
