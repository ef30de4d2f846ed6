"""Reads a path, a file's bytes, an open file, a PIL image or an array as upright 8-bit sRGB."""

import io
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from vggnet.errors import PictureError, VGGError
from vggnet.images.depth import PixelRange, checked_range, from_array, to_eight_bits
from vggnet.images.geometry import MAX_PIXELS, check_size, rescale, rescaled_size

Bytes = bytes | bytearray | memoryview
Picture = str | os.PathLike[str] | Bytes | io.Reader[bytes] | Image.Image | np.ndarray
Loaded = tuple[Image.Image, tuple[int, int]]
"""An image as read, and the width and height of its upright original."""

# Pillow always loads the first five; reaching a later name makes it import all its plugins. JPEG includes MPO.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_REOPENED_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "JPEG2000")  # where load() can differ from reading the path
_MAX_EXACT_PIXELS = 4_000_000
_DRAFT_MARGIN = 2  # a JPEG is decoded at no less than this many times the wanted size

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What turns an image upright, by its EXIF orientation."""
_SIDEWAYS = {_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)}

# An open file has one position, and a PIL image loads lazily from one, so threads given the same must take turns.
_IMAGE_LOCKS = [threading.Lock() for _ in range(127)]


def is_single(pictures: object) -> bool:
    """Return whether this is one image and not a collection of them, as an array of four dimensions is."""
    if isinstance(pictures, str | Bytes) or _is_open_file(pictures) or not isinstance(pictures, Iterable):
        return True
    return getattr(pictures, "ndim", 4) in (0, 2, 3)


def _is_open_file(picture: object) -> bool:
    return hasattr(picture, "read")  # `io.Reader` misses a wrapper that passes calls on, as tempfile's does


def several(pictures: Any) -> Iterable[Picture]:
    """Return a collection of images as it is, and a single image in a list."""
    return [pictures] if is_single(pictures) else pictures


def rereadable(picture: Picture) -> Picture:
    """Return an open file's bytes, since a stream gives them only once, and any other image as it is.

    A file that can seek is read from its start, as Pillow does, and keeps its position.
    """
    if not _is_open_file(picture):
        return picture
    file: Any = picture
    try:
        with _IMAGE_LOCKS[id(file) % len(_IMAGE_LOCKS)]:
            if isinstance(file, io.TextIOBase):
                content = None
            elif hasattr(file, "seekable") and file.seekable():
                position = file.tell()
                file.seek(0)
                content = file.read()
                file.seek(position)
            else:
                content = file.read()
    except Exception as error:  # a stream raises whatever its source does
        raise PictureError(f"the file cannot be read: {error}") from error
    if not isinstance(content, Bytes):
        raise PictureError('the file does not give bytes: open it with the mode "rb"')
    return content


def read(picture: Picture, shorter_side: int | None = None, *, pixel_range: PixelRange | None = None) -> Image.Image:
    """Return a new RGB image: upright, 8-bit sRGB, on white, with no metadata, and rescaled to any `shorter_side`.

    Up to 4 megapixels, `read(picture, side)` equals `rescale(read(picture), side)`; above, it is quicker and close.
    `pixel_range` is the black and white of an image of more than 8 bits; it has no effect on others. A range that is
    a whole bit depth, such as (0, 4095), gives way to a file that states a lower depth or was scaled up from that one.
    Whatever is wrong with the image raises `PictureError`. Safe to call from several threads.

    >>> read(np.uint16([[0, 4095]]), pixel_range=(0, 4095)).getpixel((1, 0))
    (255, 255, 255)
    """
    return read_sized(picture, shorter_side, pixel_range=pixel_range)[0]


def read_sized(picture: Picture, shorter_side: int | None = None, *, pixel_range: PixelRange | None = None) -> Loaded:
    """Return what `read` does, and the upright original's width and height."""
    if pixel_range is not None:
        pixel_range = checked_range(pixel_range)
    with opened(picture) as (source, owned):
        image = from_array(source, pixel_range) if isinstance(source, np.ndarray) else source
        return _convert(image, shorter_side, pixel_range, owned=owned)


def read_named(
    picture: Picture, shorter_side: int | None = None, *, pixel_range: PixelRange | None = None
) -> Image.Image:
    """Return what `read` does, with a file's name in any error."""
    with naming(picture):
        return read(picture, shorter_side, pixel_range=pixel_range)


@contextmanager
def opened(picture: Picture) -> Iterator[tuple[Image.Image | np.ndarray, bool]]:
    """Yield a picture as an image to decode, or as its array, and whether that may be changed.

    Whatever goes wrong in the block raises `PictureError`.
    """
    picture = rereadable(picture)
    try:
        if isinstance(picture, str | os.PathLike | Bytes):
            with (
                io.BufferedReader(io.BytesIO(picture))
                if isinstance(picture, Bytes)
                else Path(picture).open("rb") as file
            ):
                if not file.peek(1):
                    raise PictureError("the file is empty")
                yield open_image(file), True
        elif isinstance(picture, Image.Image):
            with _IMAGE_LOCKS[id(picture) % len(_IMAGE_LOCKS)]:
                image = _reopened(picture)
                yield image, image is not picture
        elif isinstance(picture, np.ndarray):
            yield picture, False
        else:
            raise PictureError(
                f"expected a path, bytes, an open file, a PIL image or a NumPy array, not {type(picture).__name__}"
            )
    except VGGError:
        raise
    except Exception as error:  # decoders raise nearly every built-in type on damaged files
        raise PictureError(_cause(error)) from error


@contextmanager
def naming(picture: Picture) -> Iterator[None]:
    """Put a file's name in front of any `PictureError`."""
    try:
        yield
    except PictureError as error:
        if isinstance(picture, str | os.PathLike):
            raise type(error)(f"{picture}: {error}") from error
        raise


def upright_size(path: Path) -> tuple[int, int]:
    """Return the width and height that `read` gives a file's image, from its header alone."""
    try:
        with path.open("rb") as file:
            image = open_image(file)
            # TIFF's size is upright already, and a PNG without EXIF in its header would be decoded in search of some.
            is_upright = image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info)
            return image.size[::-1] if not is_upright and upright_transpose(image) in _SIDEWAYS else image.size
    except VGGError:
        raise
    except Exception as error:
        raise PictureError(_cause(error)) from error


def configure_pillow() -> None:
    """Make `MAX_PIXELS` the only limit, and silence Pillow's warnings about size and damaged metadata.

    Both settings are global, so this is for a program that owns its process; the library never calls it.
    """
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # not None: some formats allocate while opening, before our check
    warnings.filterwarnings("ignore", module=r"PIL\.")


def open_image(file: IO[bytes], info: dict[Any, Any] | None = None, frame: int = 0) -> ImageFile.ImageFile:
    """Open the image in a file, which must stay open until the pixels are loaded. `info` replaces its metadata."""
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        return _open_heif(file)
    if frame:
        image.seek(frame)
    if info is not None:
        image.info.clear()  # in place: a PNG adds to this dictionary as it loads
        image.info.update(info)
    if image.format == "PNG" and "transparency" in image.info:
        _scale_transparent_colour(image)
    return image


def _open_heif(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open a HEIC file. This is the last format to be tried."""
    from pillow_heif import HeifImageFile  # used directly: registering it would change Image.open for everyone

    if _has_truncated_box(file):  # libheif would paint the missing tiles of a phone's photo green
        raise PictureError("the file is truncated")
    try:
        file.seek(0)
        image: ImageFile.ImageFile = HeifImageFile(file)
    except OSError, SyntaxError:
        raise PictureError("not an image in a supported format, or its header is damaged") from None
    return image


def _has_truncated_box(file: IO[bytes]) -> bool:
    """Return whether the data of a HEIC or AVIF container runs past the end of its file."""
    start, end = 0, file.seek(0, os.SEEK_END)
    while start < end:
        file.seek(start)
        header = file.read(16)
        kind, length = header[4:8], int.from_bytes(header[:4])
        if length == 1:  # a 64-bit length follows
            length = int.from_bytes(header[8:])
        if length < 8 or (start == 0 and kind != b"ftyp"):
            return False
        start += length
        if start > end and kind in (b"meta", b"mdat"):  # anything else may be a trailer that a phone appended
            return True
    return False


def _scale_transparent_colour(png: ImageFile.ImageFile) -> None:
    """Bring a PNG's transparent colour to 8 bits, as Pillow brings its pixels.

    A grey that Pillow has scaled already repeats the file's bits, and so stays as it is.
    """
    colour = png.info["transparency"]
    match png.tile[0].args:
        case "L;2":
            png.info["transparency"] = colour % 4 * 85
        case "L;4":
            png.info["transparency"] = colour % 16 * 17
        case "RGB;16B":
            png.info["transparency"] = tuple(channel >> 8 for channel in colour)


def _reopened(image: Image.Image) -> Image.Image:
    """Return a caller's PIL image, opened again from its file if that gives the same pixels as reading the path."""
    if isinstance(image, ImageFile.ImageFile) and image.tile:  # not loaded yet
        if image.fp is None and image.format != "AVIF":  # which keeps its file in memory
            raise PictureError("the image was closed before its pixels were loaded")
        if image.fp and _can_reopen(image):
            return open_image(image.fp, image.info, image.tell())
    return image


def _can_reopen(image: ImageFile.ImageFile) -> bool:
    """Return whether opening the file again gives the pixels that the caller has chosen."""
    is_reduced = bool(image.decoderconfig) or isinstance(image.reduce, int)  # by JPEG's draft, or JPEG 2000's setting
    return image.format in _REOPENED_FORMATS and not is_reduced and (image.tell() == 0 or image.format == "TIFF")


def _convert(image: Image.Image, shorter_side: int | None, pixel_range: PixelRange | None, *, owned: bool) -> Loaded:
    """Decode, convert, turn and rescale an image. One that is not `owned` gets loaded, but is never changed."""
    check_size(original := image.size)
    size = image.size if shorter_side is None else rescaled_size(image.size, shorter_side)
    if image.width * image.height > _MAX_EXACT_PIXELS and size < image.size:
        # Shrinking first leaves few pixels to convert and turn. The box omits the padding of a reduced decode.
        can_draft = owned and image.format in ("JPEG", "MPO")  # HEIF's draft is a thumbnail, perhaps a stale one
        draft = image.draft(None, (_DRAFT_MARGIN * size[0], _DRAFT_MARGIN * size[1])) if can_draft else None
        result = to_eight_bits(image, pixel_range).resize(size, Image.Resampling.BILINEAR, draft[1] if draft else None)
    else:
        result = to_eight_bits(image, pixel_range)
    result = _on_white(*to_srgb(result, image.info.get("icc_profile")))
    if (turn := upright_transpose(image)) is not None:
        result = result.transpose(turn)
    if shorter_side is not None:
        result = rescale(result, shorter_side)
    if result is image:
        result = image.copy()
    result.info = {}  # or reading the result again would turn and convert it twice
    return result, original[::-1] if turn in _SIDEWAYS else original


def upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the turn that a loaded image still needs. The TIFF and HEIF decoders make theirs and reset the tag."""
    # Not ImageOps.exif_transpose: it writes the EXIF block back, which fails on many damaged ones.
    try:
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the pixels
        return None


def to_srgb(image: Image.Image, profile: object) -> tuple[Image.Image, Image.Image | None]:
    """Return an 8-bit image as sRGB in mode RGB, and any alpha. `profile` is what its file held as an ICC profile."""
    alpha = None
    if image.mode in ("LA", "RGBA"):
        image, alpha = image.convert(image.mode[:-1]), image.getchannel("A")
    if isinstance(profile, bytes) and (transform := srgb_transform(profile, image.mode)):
        image = transform(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image, alpha


def _on_white(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha is None:
        return image
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=alpha)
    return background


@lru_cache(maxsize=32)
def srgb_transform(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """Return the conversion to sRGB, or None if the profile is sRGB already, is broken, or is for another mode."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    # sRGB goes by many names, so a profile is judged by what it does to a chart: no more than rounding.
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    chart = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(64, 64, 3)).convert(mode)
    change = np.asarray(transform.apply(chart), dtype=int) - np.asarray(chart.convert("RGB"))
    return transform.apply if np.abs(change).max() > 1 else None


def _cause(error: Exception) -> str:
    """Return one line that says why decoding failed."""
    match error:
        case Image.DecompressionBombError():
            limit = 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)  # Pillow refuses at twice its setting
            if limit >= MAX_PIXELS:
                return f"too large: the limit is {MAX_PIXELS:,} pixels"
            return f"too large for Pillow's limit of {limit:,} pixels; raise PIL.Image.MAX_IMAGE_PIXELS to lift it"
        case MemoryError():
            return "not enough memory to decode it"
        case IsADirectoryError():
            return "a folder, not an image"
        case OSError(strerror=str(reason)):
            return reason.lower()
    detail = " ".join(str(error).split()) or type(error).__name__
    return "the file is truncated" if "truncated" in detail.lower() else f"cannot be decoded: {detail}"
