"""Find pictures and read them as upright 8-bit sRGB, with NumPy and Pillow alone."""

from vggnet.images.finding import find, is_picture
from vggnet.images.geometry import centre_crop, rescale
from vggnet.images.limits import MAX_PIXELS, configure_pillow
from vggnet.images.reading import Picture, is_single, read, read_named, several

__all__ = [
    "MAX_PIXELS",
    "Picture",
    "centre_crop",
    "configure_pillow",
    "find",
    "is_picture",
    "is_single",
    "read",
    "read_named",
    "rescale",
    "several",
]
