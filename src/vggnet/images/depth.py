"""Brings arrays and images of any depth to 8 or 16 bits, and decides which stored values are black and white."""

from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vggnet.errors import PictureError, VGGError
from vggnet.images.geometry import check_size
from vggnet.images.samples import FULL_SCALES, MAX_UINT16, Samples, decode, distinct_levels, from_channels

PixelRange = tuple[float, float]
"""The stored values that are black and white, such as (0, 4095)."""

MAX_SENSOR_VALUE = 2**14 - 1
"""Cameras and scanners put up to 14 bits into 16 without scaling them."""
MAX_MARKER_LEVELS = 16
"""So few levels above a sensor's range may be marks for missing data, or burnt-in text."""
MAX_BAND_LEVELS = 32
"""An image that would keep so few of its levels in 8 bits may have an offset, as CT scans and thermal images do."""
FLOAT_OVERSHOOT = 0.5
"""How far beyond [0, 1] resampling or noise may take the values of a float image."""
_CHANNELS = (1, 3, 4)


class UnknownRangeError(PictureError):
    """An image of more than 8 bits does not show which values are black and white, so the caller has to say."""


def checked_range(value: Any) -> PixelRange:
    """Return a pair of numbers as a pixel range, or raise `VGGError`."""
    try:
        low, high = value
    except TypeError, ValueError:
        low = high = None
    if isinstance(low, Real) and isinstance(high, Real):
        black, white = float(low), float(high)
        if black < white and isfinite(white - black):
            return black, white
    raise VGGError(f"a pixel range is the value of black, then the higher one of white, as in 0,4095, not {value!r}")


def from_array(array: NDArray[Any], pixel_range: PixelRange | None) -> Image.Image:
    """Return an L, RGB or RGBA image of (H, W) or (H, W, C) values."""
    _check_array(array)
    if array.dtype == bool:
        array = _scale(array, (0, 1), np.uint8)
    if array.dtype == np.uint8:
        return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    samples = from_channels(array)
    return _from_samples(samples, _choose_range(samples, pixel_range))


def _check_array(array: NDArray[Any]) -> None:
    if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS:
        raise PictureError(f"an array of shape {array.shape} looks channel-first; pass array.transpose(1, 2, 0)")
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in _CHANNELS):
        raise PictureError(f"an array of shape {array.shape} is not one image: (H, W), or (H, W, C) with C 1, 3 or 4")
    check_size((array.shape[1], array.shape[0]))
    if array.dtype.kind not in "buif":
        raise PictureError(f"an array of {array.dtype} does not hold pixels; use integers, floats or bool")


def to_eight_bits(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    """Decode an image into mode L, LA, RGB, RGBA, CMYK or LAB, with any transparent colour turned into alpha."""
    if (samples := decode(image)) is not None:
        pixel_range = _image_range(image, samples, pixel_range)
        if pixel_range != (0, samples.pillow_white):
            return _from_samples(samples, pixel_range)
    if image.mode in ("CMYK", "LAB"):
        return image
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    if image.mode == "P":
        image = image.copy()  # convert() writes the transparency into its source's palette
    return image if image.mode == mode else image.convert(mode)


def to_sixteen_bits(source: Image.Image | NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint16] | None:
    """Decode an image into (H, W) grey or (H, W, C) values with straight alpha, or None if 8 bits hold all it has."""
    if isinstance(source, np.ndarray):
        _check_array(source)
        if source.dtype in (bool, np.uint8):
            return None
        channels = from_channels(source)
        return _scale_samples(channels, _choose_range(channels, pixel_range), np.uint16)
    if (samples := decode(source)) is None:
        return None
    pixel_range = _image_range(source, samples, pixel_range)
    if samples.truncated and pixel_range == (0, samples.pillow_white):
        return None
    values = _scale_samples(samples, pixel_range, np.uint16)
    if samples.premultiplied:
        values[..., :3] = _scale(values[..., :3] / np.maximum(values[..., 3:], 1, dtype=np.float32), (0, 1), np.uint16)
    return values


def _image_range(image: Image.Image, samples: Samples, pixel_range: PixelRange | None) -> PixelRange:
    """Return `_choose_range`, except where Pillow's format or mode settles the range."""
    if image.format == "HEIF":  # its decoder has scaled the stated depth to 16 bits
        return 0, MAX_UINT16
    if pixel_range is None and image.mode == "I" and samples.white is None:
        values = samples.values
        if values.itemsize == 4 and values.min() >= 0 and values.max() <= 255:  # 8 bits in Pillow's mode for integers
            return 0, 255
    return _choose_range(samples, pixel_range)


def _from_samples(samples: Samples, pixel_range: PixelRange) -> Image.Image:
    """Return an 8-bit image of the samples, with straight alpha if they have any."""
    image = Image.fromarray(_scale_samples(samples, pixel_range, np.uint8))
    return Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA") if samples.premultiplied else image


def _scale_samples[T: (np.uint8, np.uint16)](samples: Samples, pixel_range: PixelRange, dtype: type[T]) -> NDArray[T]:
    """Return the samples on the full scale of `dtype`, with any alpha as the last channel."""
    if samples.truncated:
        raise PictureError("only its top 8 bits can be decoded, too few for this range: convert it to a 16-bit PNG")
    pixels = _scale(samples.values, pixel_range, dtype)
    if samples.inverted:
        pixels = ~pixels
    if samples.alpha is None:
        return pixels
    return np.dstack([pixels, _scale(samples.alpha, (0, _opaque_value(samples.alpha, pixel_range[1])), dtype)])


def _opaque_value(alpha: NDArray[Any], white: float) -> float:
    """Return the value of full opacity. Writers put alpha on the scale of the colours, or on its type's own."""
    highest = float(alpha.max())
    if not np.isfinite(highest):
        raise PictureError("alpha values include NaN or infinity")
    if alpha.dtype.kind in "bf" and highest <= 1 + FLOAT_OVERSHOOT:
        return 1
    if highest <= white:
        return max(white, 1)
    return highest if highest in FULL_SCALES else MAX_UINT16


def _scale[T: (np.uint8, np.uint16)](values: NDArray[Any], pixel_range: PixelRange, dtype: type[T]) -> NDArray[T]:
    """Scale the range to all that `dtype` holds, clip and round."""
    (black, white), top = pixel_range, np.iinfo(dtype).max
    above_black = np.subtract(values, black, dtype=float) if black else values
    scaled: NDArray[np.float32] = np.multiply(above_black, top / (white - black), dtype=np.float32)
    return scaled.clip(0, top, out=scaled).round(out=scaled).astype(dtype)


def _choose_range(samples: Samples, requested: PixelRange | None) -> PixelRange:
    """Return the values to map to 0 and 255: the requested ones, else the file's, else those that are beyond doubt."""
    values = samples.values
    if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        raise PictureError("float values include NaN or infinity, perhaps from a division by zero while normalising")
    if requested is None:
        return 0, samples.white or _infer_white(values)
    black, white = requested
    if samples.white:
        file_white = samples.unscaled_white or samples.white
        if _is_bit_depth(requested) and white >= file_white:  # the depth of other, deeper files
            return 0, samples.white
        if samples.unscaled_white and white <= file_white:
            return black * samples.white / file_white, white * samples.white / file_white
    _check_fit(values, requested)
    return requested


def _infer_white(values: NDArray[Any]) -> int:
    """Return white if the values leave no doubt. Fitting it to each image would give a data set many scales."""
    low, high = values.min().item(), values.max().item()
    if values.dtype.kind == "f":
        if low >= -FLOAT_OVERSHOOT and high <= 1 + FLOAT_OVERSHOOT:
            return 1
        kind, hint = ("already normalised", "-1,1") if low < 0 else ("like 0-255 or more", "0,255")
        raise _range_error(f"float values from {low:.4g} to {high:.4g} look {kind}, where [0, 1] is expected", hint)
    if low >= 0 and high <= MAX_UINT16:
        is_uint16 = values.dtype.kind == "u" and values.itemsize == 2
        levels = distinct_levels(values)
        if (is_uint16 or high > 0) and not (levels % 257).any():  # 8 bits, scaled up
            return MAX_UINT16
        if is_uint16 and _fills_sixteen_bits(levels):
            return MAX_UINT16
        if is_uint16:
            cause = f"16-bit values from {low} to {high} may be dark, or of fewer bits"
            raise _range_error(cause, "0,65535 or 0,4095")
    raise _range_error(f"{values.dtype.name} values from {low} to {high} have no known black and white", "0,4095")


def _fills_sixteen_bits(levels: NDArray[np.intp]) -> bool:
    """Return whether these levels need more than 14 bits for more than a few marks, and are not in a narrow band."""
    if len(np.unique(levels >> 8)) <= MAX_BAND_LEVELS < len(levels):
        return False
    above = int(np.count_nonzero(levels > MAX_SENSOR_VALUE))
    return above > MAX_MARKER_LEVELS or 10 * above > len(levels)


def _is_bit_depth(pixel_range: PixelRange) -> bool:
    """Return whether this is all that some number of bits can hold, and so not a window that is meant to clip."""
    return pixel_range[0] == 0 and pixel_range[1] in FULL_SCALES


def _check_fit(values: NDArray[Any], pixel_range: PixelRange) -> None:
    """Refuse an image on another scale than the range, which may be a model's, since it would come out blank."""
    black, white = pixel_range
    unfit = f"do not fit the pixel range {black:g},{white:g}"
    is_full_scale = _is_bit_depth(pixel_range) or pixel_range == (0, 1)
    if is_full_scale and np.count_nonzero(values > 2 * white) > values.size / 2:
        raise _range_error(f"values up to {values.max():g} {unfit}", "0,65535")
    if values.dtype.kind == "f" and white - black >= 255 and 0 <= values.min() < values.max() <= 1:
        raise _range_error(f"float values within [0, 1] {unfit}", "0,1")


def _range_error(cause: str, example: str) -> UnknownRangeError:
    return UnknownRangeError(f"{cause}: give black and white with --pixel-range (pixel_range=), as in {example}")
