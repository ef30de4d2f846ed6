"""An image with all that `read` flattens: its transparency, its 16 bits and its own colour space."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vggnet.errors import VGGError
from vggnet.images.depth import PixelRange, from_array, to_eight_bits, to_sixteen_bits
from vggnet.images.geometry import check_size
from vggnet.images.loader import Picture, naming, opened, read, srgb_transform, to_srgb, upright_transpose
from vggnet.utils.files import check_suffix, replacing

LOSSY: dict[str, Any] = {"quality": 95, "subsampling": 0}
TIFF, JPEG = (".tif", ".tiff"), (".jpg", ".jpeg")
SUFFIXES = ".png", *TIFF, *JPEG, ".webp"
MAX_SIDES = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}
BAND_PIXELS = 1 << 20
PRINT_DPI = 300


@dataclass(frozen=True)
class Raster:
    """Upright (H, W, 3) RGB, or (H, W, 4) with straight alpha, as `uint8` or `uint16`."""

    values: NDArray[Any]
    profile: bytes | None = None
    """An ICC profile that colours can be converted to and from. None stands for sRGB."""

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    @property
    def white(self) -> int:
        return int(np.iinfo(self.values.dtype).max)

    @property
    def has_alpha(self) -> bool:
        return bool(self.values.shape[2] == 4)

    def bands(self) -> Iterator[slice]:
        """Yield ranges of rows that are small enough to hold as floats."""
        width, height = self.size
        rows = max(1, BAND_PIXELS // width)
        return (slice(start, start + rows) for start in range(0, height, rows))

    def to_bits(self, bits: int) -> Raster:
        """Return a copy with 8 or 16 bits a channel."""
        copy = Raster(np.empty(self.values.shape, f"uint{bits}"), self.profile)
        for rows in self.bands():
            copy.values[rows] = np.rint(self.values[rows] * np.float32(copy.white / self.white))
        return copy

    def to_image(self) -> Image.Image:
        """Return it as 8-bit sRGB, in mode RGB or RGBA."""
        if self.values.dtype == np.uint8:
            return _with_alpha(*to_srgb(Image.fromarray(self.values), self.profile))
        values = self.to_bits(8).values
        if self._is_not_srgb:  # from all 16 bits, since 8 would band in a wide or linear space
            for rows in self.bands():
                values[rows, :, :3] = np.rint(255 * self.srgb_colours(rows))
        return Image.fromarray(values)

    def srgb_colours(self, rows: slice) -> NDArray[np.float32]:
        """Return some rows' colours as sRGB in [0, 1]."""
        colours = self.values[rows, :, :3] / np.float32(self.white)
        return _convert_colours(colours, self.profile, None) if self._is_not_srgb else colours

    def from_srgb(self, colours: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return (H, W, 3) sRGB colours in [0, 1] in this image's colour space."""
        return _convert_colours(colours, None, self.profile) if self._is_not_srgb else colours

    @property
    def _is_not_srgb(self) -> bool:
        return self.profile is not None and srgb_transform(self.profile, "RGB") is not None

    def resize(self, size: tuple[int, int]) -> Raster:
        """Return it at a width and height, by Lanczos's filter. The colours of transparent pixels do not spread."""
        if size == self.size:
            return self
        if self.values.dtype == np.uint8:
            return Raster(np.asarray(Image.fromarray(self.values).resize(size, Image.Resampling.LANCZOS)), self.profile)

        def resized(plane: NDArray[Any]) -> NDArray[Any]:  # Pillow has no mode for deep colour
            return np.asarray(Image.fromarray(np.asarray(plane, np.float32)).resize(size, Image.Resampling.LANCZOS))

        values = np.empty((size[1], size[0], self.values.shape[2]), np.uint16)
        opacity: Any = 1
        coverage: Any = 1
        if self.has_alpha:
            opacity = self.values[..., 3].astype(np.float32)
            coverage = resized(opacity).clip(1e-3)
            values[..., 3] = np.rint(coverage.clip(0, self.white))
        for channel in range(3):
            values[..., channel] = np.rint(resized(self.values[..., channel] * opacity) / coverage).clip(0, self.white)
        return Raster(values, self.profile)


def read_raster(picture: Picture, *, pixel_range: PixelRange | None = None) -> Raster:
    """Read an image as `read_named` does, but keep its alpha, its depth and any profile for RGB.

    >>> read_raster(np.uint16([[[4095, 2048, 0, 4095]]]), pixel_range=(0, 4095)).values.tolist()
    [[[65535, 32776, 0]]]
    """
    with naming(picture), opened(picture) as (source, _):
        if isinstance(source, np.ndarray):
            deep = to_sixteen_bits(source, pixel_range)
            values, profile = np.asarray(from_array(source, pixel_range)) if deep is None else deep, None
        else:
            values, profile = _decode(source, pixel_range)
        values = np.atleast_3d(values)
        if values.shape[2] < 3:
            values = values[..., [0, 0, 0, 1][: values.shape[2] + 2]]
        raster = Raster(values, profile)
        is_opaque = raster.has_alpha and values[..., 3].min() == raster.white
        return Raster(values[..., :3], profile) if is_opaque else raster


def _decode(source: Image.Image, pixel_range: PixelRange | None) -> tuple[NDArray[Any], bytes | None]:
    """Return an image's upright values and their profile. Those that cannot keep their profile become 8-bit sRGB."""
    check_size(source.size)
    values = to_sixteen_bits(source, pixel_range)
    profile = source.info.get("icc_profile")
    if values is None:
        image = to_eight_bits(source, pixel_range)
        is_kept = image.mode in ("RGB", "RGBA") and _is_rgb_space(profile)
        values = np.asarray(image if is_kept else _with_alpha(*to_srgb(image, profile)))
    else:
        mode = "L" if np.atleast_3d(values).shape[2] < 3 else "RGB"
        is_kept = mode == "RGB" and _is_rgb_space(profile)
        if not is_kept and isinstance(profile, bytes) and srgb_transform(profile, mode):
            values = np.asarray(_with_alpha(*to_srgb(Image.fromarray((values >> 8).astype(np.uint8)), profile)))
    if (turn := upright_transpose(source)) is not None:
        planes = np.moveaxis(np.atleast_3d(values), 2, 0)
        values = np.dstack([np.asarray(Image.fromarray(plane).transpose(turn)) for plane in planes])
    return values, profile if is_kept else None


def _with_alpha(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    return image if alpha is None else Image.merge("RGBA", [*image.split(), alpha])


def _is_rgb_space(profile: object) -> bool:
    """Return whether this is an ICC profile for RGB that converts both ways. A scanner's may convert only from it."""
    if not isinstance(profile, bytes):
        return False
    from imagecodecs import CmsError

    try:
        _convert_colours(_convert_colours(np.zeros((1, 1, 3), np.float32), profile, None), None, profile)
    except CmsError:
        return False
    return True


def _convert_colours(colours: NDArray[np.float32], source: bytes | None, target: bytes | None) -> NDArray[np.float32]:
    """Convert (H, W, 3) colours in [0, 1] between profiles, where None is sRGB. Pillow would round them to 8 bits."""
    from imagecodecs import cms_profile, cms_transform

    srgb = cms_profile("srgb")
    converted = cms_transform(colours, source or srgb, target or srgb, colorspace="rgb", outcolorspace="rgb")
    return np.clip(converted, 0, 1, out=converted)


def check_format(path: Path, side: int, bits: int | None = None) -> None:
    """Refuse a file name whose format cannot hold an image with this longer side and depth."""
    check_suffix(path, *SUFFIXES)
    suffix = path.suffix.lower()
    if side > (max_side := MAX_SIDES.get(suffix, side)):
        raise VGGError(f"{path} cannot be more than {max_side:,} pixels a side: write PNG or TIFF")
    if bits not in (None, 8, 16):
        raise VGGError(f"an image has 8 or 16 bits a channel, not {bits!r}")
    if bits == 16 and suffix not in TIFF:
        raise VGGError(f"{path} cannot be written with 16 bits a channel: write TIFF")


def write_image(image: Image.Image, path: Path) -> None:
    """Write an 8-bit image atomically, in the format that the extension names. In JPEG it is laid on white."""
    suffix = path.suffix.lower()
    with replacing(path) as draft:
        (read(image) if suffix in JPEG else image).save(draft, **(LOSSY if suffix in MAX_SIDES else {}))


def write_tiff(raster: Raster, path: Path) -> None:
    """Write a TIFF atomically, at the raster's depth and with its profile. Pillow cannot write 16-bit colour."""
    from imagecodecs import cms_profile, tiff_encode

    content = tiff_encode(
        raster.values,
        photometric="rgb",
        planarconfig="contig",
        extrasample="unassalpha" if raster.has_alpha else None,
        iccprofile=raster.profile or cms_profile("srgb"),
        resolution=(PRINT_DPI, PRINT_DPI),
        resolutionunit="inch",
    )
    with replacing(path) as draft:
        draft.write_bytes(content)
