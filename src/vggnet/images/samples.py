"""Decodes the values that an image of more than 8 bits stores, and the depth that its file states.

Pillow cuts deep colour to 8 bits and ignores most stated depths, so each format needs its own way round that.

Colour JPEG 2000, and compressed TIFF with separate colour planes, can be read at their full range only. TIFF with
16-bit grey and alpha, or with float colour, cannot be opened.
"""

import re
import sys
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from vggnet.errors import PictureError

MAX_UINT16 = 65535
FULL_SCALES = [2**bits - 1 for bits in range(8, 17)]
"""The largest value of each bit depth."""

_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
_JPEG2000_START = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_OFFSET = 42


@dataclass(frozen=True)
class Samples:
    """The stored values of a deep image, and what its file says about them."""

    values: NDArray[Any]
    """(H, W) for grey, or (H, W, 3)."""
    alpha: NDArray[Any] | None = None
    white: int | None = None
    """The value of white, if the file states it. Sixteen bits are the usual container for any depth, and state none."""
    unscaled_white: int | None = None
    """What white was before the file's writer scaled it up."""
    pillow_white: int | None = None
    """What Pillow took for white, if it has decoded the image to 8 bits."""
    truncated: bool = False
    """Whether only the top 8 bits of each value could be decoded."""
    premultiplied: bool = False
    inverted: bool = False
    """Whether zero is white."""


def from_channels(array: NDArray[Any]) -> Samples:
    """Split (H, W) or (H, W, C) values into grey or colour, and alpha."""
    channels = np.atleast_3d(array)
    count = channels.shape[2]
    return Samples(channels[..., :3] if count > 2 else channels[..., 0], channels[..., -1] if count in (2, 4) else None)


def distinct_levels(values: NDArray[Any]) -> NDArray[np.intp]:
    """Return the distinct values among integers of at most 16 bits, without sorting them all."""
    present = np.zeros(MAX_UINT16 + 1, bool)
    present[values] = True
    return np.flatnonzero(present)


def decode(image: Image.Image) -> Samples | None:
    """Decode an image, and return its samples if they have more than 8 bits."""
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp:  # loading drops the file and its layout
        match image.format:
            case "PNG" if image.tell() == 0 and ";16" in _raw_mode(image):
                return _decode_png(image, image.fp)
            case "TIFF" if image.mode in ("RGB", "RGBA") and _tags(image)[Tag.BitsPerSample][0] == 16:
                return _with_tiff_tags(_decode_colour_tiff(image, image.fp), image)
            case "PPM" if _maxval(image) > 255:
                return _decode_netpbm(image, image.fp)
            case "JPEG2000":
                return _decode_jpeg2000(image, image.fp)
    image.load()
    if image.mode[0] not in "IF":
        return None
    samples = _grey_samples(image)
    return _with_tiff_tags(samples, image) if image.format == "TIFF" else samples


def _grey_samples(image: Image.Image) -> Samples:
    """Return the samples of a loaded image in one of Pillow's deep modes, which are all grey."""
    values = np.asarray(image)
    if image.format == "PPM" and image.mode == "I":  # Pillow opens 16-bit PGM as 32-bit
        values = values.astype(np.uint16)
    return Samples(values, values != image.info["transparency"] if "transparency" in image.info else None)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Return the name of the unpacker that Pillow would use, such as `RGB;16B`."""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decode_again(image: ImageFile.ImageFile, file: IO[bytes], old: str, new: str) -> Image.Image:
    """Decode the image's file once more, with `old` replaced by `new` in the name of Pillow's unpacker."""

    def renamed(arguments: Any) -> Any:
        if isinstance(arguments, str):
            return arguments.replace(old, new)
        return renamed(arguments[0]), *arguments[1:]

    copy = Image.open(file, formats=[str(image.format)])
    copy.seek(image.tell())
    copy.tile = [tile._replace(args=renamed(tile.args)) for tile in copy.tile]
    copy.load()
    return copy


def _from_bytes(high_bytes: Any, low_bytes: Any) -> Samples:
    """Return 16-bit samples from two 8-bit decodes."""
    values = np.asarray(high_bytes).astype(np.uint16)
    values <<= 8
    values |= np.asarray(low_bytes)
    return replace(from_channels(values), pillow_white=MAX_UINT16)


def _decode_png(image: ImageFile.ImageFile, file: IO[bytes]) -> Samples:
    """Decode a 16-bit PNG."""
    significant_bits = _png_chunk(file, b"sBIT")
    if image.mode.startswith("I"):
        image.load()
        samples = _grey_samples(image)
    elif _raw_mode(image) == "LA;16B":
        both_bytes = np.asarray(_decode_again(image, file, "LA;16B", "RGBA"))
        samples = _from_bytes(both_bytes[..., ::2], both_bytes[..., 1::2])
        image.load()
    else:
        # Pillow keeps each sample's high byte. Told the wrong byte order, it keeps the low one.
        low_bytes = _decode_again(image, file, ";16B", ";16L")
        samples = _from_bytes(image, low_bytes)
        if "transparency" in image.info and "transparency" in low_bytes.info:
            samples = replace(samples, alpha=(samples.values != low_bytes.info["transparency"]).any(axis=2))
    bits = max(significant_bits[: 3 if samples.values.ndim == 3 else 1], default=0)
    return _with_significant_bits(samples, bits) if 0 < bits <= 16 else samples


def _png_chunk(file: IO[bytes], name: bytes) -> bytes:
    """Return the start of a chunk that precedes the pixels, or nothing. Pillow skips the ones that it does not know."""
    position = 8
    while True:
        file.seek(position)
        header = file.read(8)
        length = int.from_bytes(header[:4])
        if header[4:] == name:
            return file.read(min(length, 4))
        if header[4:] in (b"IDAT", b""):
            return b""
        position += length + 12


def _with_significant_bits(samples: Samples, bits: int) -> Samples:
    """Apply PNG's sBIT. The standard scales samples up to 16 bits and many cameras do not; the values tell which."""
    white = 2**bits - 1
    shift = 16 - bits
    levels = distinct_levels(samples.values)
    originals = levels >> shift
    looks_scaled = (levels == originals << shift).all() or (abs(levels - originals * MAX_UINT16 / white) <= 1).all()
    looks_unscaled = levels[-1] <= white
    if bits == 16 or (looks_unscaled and not looks_scaled):
        return replace(samples, white=white)
    if looks_scaled and not looks_unscaled:
        return replace(samples, white=MAX_UINT16, unscaled_white=white)
    return samples


def _tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _decode_colour_tiff(image: ImageFile.ImageFile, file: IO[bytes]) -> Samples:
    """Decode a TIFF of 16-bit colour, by reading it in both byte orders."""
    bands, _, order = _raw_mode(image).partition(";16")
    if _tags(image).get(Tag.PlanarConfiguration) == 2 and image.tile[0].codec_name == "libtiff":
        return replace(_from_bytes(image, np.uint8(0)), truncated=True)  # that decoder chooses its own unpackers
    other_order = "B" if order.replace("N", _NATIVE_ORDER) == "L" else "L"
    if bands != "RGBa":
        low_bytes = _decode_again(image, file, f";16{order}", f";16{other_order}")
        return _from_bytes(image, low_bytes)
    high, low = (_decode_again(image, file, f"a;16{order}", f"A;16{end}") for end in (order, other_order))
    image.load()
    return replace(_from_bytes(high, low), premultiplied=True)


def _with_tiff_tags(samples: Samples, image: Image.Image) -> Samples:
    """Apply what a TIFF's tags say about sign, inversion and depth."""
    tags = _tags(image)
    if image.mode == "F" or not tags:
        return samples
    samples = replace(samples, inverted=tags.get(Tag.PhotometricInterpretation) == 0)  # Pillow inverts up to 8 bits
    if image.mode == "I" and tags.get(Tag.SampleFormat, (1,))[0] == 1:
        samples = replace(samples, values=samples.values.view(np.uint32))
    if tags[Tag.BitsPerSample] == (12,):
        return replace(samples, white=4095)
    # Some writers give the brightest value of each image, which would put every file on a scale of its own.
    white = int(np.max(tags.get(Tag.MaxSampleValue, 0)))
    is_depth = white in FULL_SCALES and white < MAX_UINT16
    if is_depth and samples.values.min() >= 0 and samples.values.max() <= white:
        return replace(samples, white=white)
    return samples


def _maxval(image: ImageFile.ImageFile) -> int:
    """Return the largest value that a Netpbm header allows."""
    match image.tile[0].args:
        case (str(), int(maxval)):
            return maxval
        case "I;16B":
            return MAX_UINT16
    return 255


def _decode_netpbm(image: ImageFile.ImageFile, file: IO[bytes]) -> Samples:
    """Decode a deep PGM or PPM from its raster, since Pillow rescales that."""
    count = image.height * image.width * len(image.getbands())
    file.seek(image.tile[0].offset)
    if image.tile[0].codec_name == "ppm_plain":
        values = np.array(list(map(int, re.sub(rb"#.*", b"", file.read()).split()[:count])), np.uint16)
    else:
        raster = file.read(2 * count)
        values = np.frombuffer(raster, ">u2", len(raster) // 2)
    if len(values) < count:
        raise PictureError("the file is truncated")
    maxval = _maxval(image)
    samples = from_channels(values.reshape(image.height, image.width, -1))
    return replace(samples, white=maxval if maxval < MAX_UINT16 else None)


def _decode_jpeg2000(image: ImageFile.ImageFile, file: IO[bytes]) -> Samples | None:
    """Decode a JPEG 2000 image, and return its samples if its header states more than 8 bits."""
    file.seek(0)
    content = file.read()
    depth = content[content.index(_JPEG2000_START) + _JPEG2000_DEPTH_OFFSET]
    bits = min((depth & 0x7F) + 1, 16)
    image.load()
    if bits <= 8:
        return None
    white = 2**bits - 1
    # Pillow shifts the values to fill its 8 or 16 bits, and adds half the range to signed ones.
    if image.mode.startswith("I"):
        samples = Samples(np.asarray(image) >> (16 - bits))
        if depth & 0x80:  # signed
            return Samples(samples.values.astype(np.int32) - 2 ** (bits - 1))
    else:
        top_bits = np.asarray(image).astype(np.uint16) << (bits - 8)
        samples = replace(from_channels(top_bits), pillow_white=white, truncated=True)
    return replace(samples, white=white if bits < 16 else None)
