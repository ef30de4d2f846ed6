"""How large a picture may be."""

import warnings

from PIL import Image

from vggnet.errors import PictureError

MAX_PIXELS = 210_000_000  # a little above the photos of 200-megapixel phones


def check_size(size: tuple[int, int], when: str = "") -> None:
    width, height = size
    if width * height == 0:
        raise PictureError(f"no pixels: the size is {width}x{height}")
    if width * height > MAX_PIXELS:
        raise PictureError(f"too large: {width}x{height} pixels{when}, and the limit is {MAX_PIXELS:,}")


def explain_pillow_limit() -> str:
    """Why Pillow's own guard refused a picture. It does so at twice its setting."""
    limit = 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    if limit >= MAX_PIXELS:
        return f"too large: the limit is {MAX_PIXELS:,} pixels"
    return f"too large for Pillow's limit of {limit:,} pixels; raise PIL.Image.MAX_IMAGE_PIXELS to lift it"


def configure_pillow() -> None:
    """Make `MAX_PIXELS` the only limit, and silence Pillow's warnings about size and damaged metadata.

    Both settings are global, so this is for a program that owns its process; the library never calls it.
    """
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # not None: some formats allocate while opening, before our check
    warnings.filterwarnings("ignore", module=r"PIL\.")
