"""Reading an image with its alpha, depth and profile."""

import io

import numpy as np
import pytest
from imagecodecs import cms_profile, png_encode, tiff_encode
from PIL import Image

from vggnet.errors import PictureError
from vggnet.images import read
from vggnet.images.raster import Raster, read_raster

DEEP = np.random.default_rng(0).integers(0, 65536, (12, 20, 4), np.uint16)
WIDE, GREY = cms_profile("adobergb"), cms_profile("gray", gamma=1.8)


def saved(mode, format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((DEEP >> 8).astype(np.uint8)).convert(mode).save(file := io.BytesIO(), format, exif=exif, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "dtype", "profile"),
    [
        (saved("RGB", "JPEG", icc_profile=WIDE), np.uint8, WIDE),
        (saved("RGBA", "PNG", icc_profile=WIDE), np.uint8, WIDE),
        (saved("LA", "PNG", icc_profile=GREY), np.uint8, None),
        (saved("RGB", "JPEG", icc_profile=GREY), np.uint8, None),
        (saved("RGB", "PNG", icc_profile=b"broken"), np.uint8, None),
        (saved("CMYK", "JPEG"), np.uint8, None),
        (saved("P", "PNG"), np.uint8, None),
        (png_encode(DEEP), np.uint16, None),
        (png_encode(DEEP[..., :2].copy()), np.uint16, None),
        (tiff_encode(DEEP[..., 0].copy(), iccprofile=GREY), np.uint8, None),
        (tiff_encode(DEEP[..., :3] // 2 + 30000, photometric="rgb", iccprofile=WIDE), np.uint16, WIDE),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_it_shows_what_read_gives(content, dtype, profile):
    raster = read_raster(content)
    assert (raster.values.dtype, raster.profile) == (dtype, profile)
    assert np.abs(np.asarray(read(raster.to_image()), int) - read(content)).mean() < 1


def test_all_bits_are_kept():
    assert np.array_equal(read_raster(png_encode(DEEP)).values, DEEP)


def test_errors_name_the_file(tmp_path):
    with pytest.raises(PictureError, match=r"none\.png: no such file"):
        read_raster(tmp_path / "none.png")


@pytest.mark.parametrize("bits", [8, 16])
def test_hidden_colours_do_not_spread_when_resized(bits):
    values = np.zeros((8, 40, 4), np.uint8)
    values[:, :21], values[:, 21:] = (255, 0, 0, 255), (0, 255, 0, 0)
    small = Raster(values).to_bits(bits).resize((10, 2)).to_bits(8).values
    assert 0 < small[0, 5, 3] < 255
    assert (small[small[..., 3] > 0, :3] == (255, 0, 0)).all()
