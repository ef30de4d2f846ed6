"""The inputs that other libraries' weights expect: their names, and how to recognise one from the weights."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import astuple
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vggnet.errors import VGGError
from vggnet.weights.model import Convention, Floats, Model


class InputSpec(NamedTuple):
    """What a file's weights take: a normalisation and a channel order, and what else the file may not record."""

    convention: Convention
    """In RGB order, even if the weights take BGR."""
    bgr: bool = False
    rounds_up: bool = False
    """Whether pools round their output size up, for a file that does not record them."""
    size: int | None = None
    """The side of the square training images, for a file that does not record it."""


class FilterSample(NamedTuple):
    """Some of a published model's conv1_1 weights, by which it is recognised."""

    spec: InputSpec
    part: Any
    """An index into the (64, 3, 3, 3) weight."""
    values: list[float]


def _in_bytes(*mean: float) -> Convention:
    """Return the normalisation of pixels in 0-255, less this mean."""
    return Convention(tuple(value / 255 for value in mean), (1 / 255,) * 3)


TORCHVISION = InputSpec(Convention())
CAFFE = InputSpec(_in_bytes(123.68, 116.779, 103.939), bgr=True, rounds_up=True)
KERAS = CAFFE._replace(rounds_up=False)
NAMED = {
    "torchvision": TORCHVISION,
    "caffe": CAFFE,
    "caffe-rgb": CAFFE._replace(bgr=False),
    "keras": KERAS,
    "x/255": InputSpec(Convention((0.0,) * 3, (1.0,) * 3)),
    "x/127.5-1": InputSpec(Convention((0.5,) * 3, (0.5,) * 3)),
    "0-255": InputSpec(_in_bytes(0, 0, 0)),
}
CHOICES = f"{', '.join(NAMED)}, or MEAN/STD as in 0.5,0.5,0.5/0.25,0.25,0.25, with bgr: in front for BGR"
FOR_ANY_CHANNELS = "use x/255, x/127.5-1, 0-255, or MEAN/STD with one number each or one for each channel"
ANY = InputSpec(Convention())
"""Stands in where only the architecture is wanted, so that nothing is asked."""
MAX_FRACTION = 2
"""A stated mean or deviation above this is in units of 0-255."""

FIRST_FILTER = np.s_[0]
CORNERS = np.s_[:3, :, 0, 0]
# fmt: off
SAMPLES = [  # torchvision's VGG-16 and 19, then Oxford's
    FilterSample(TORCHVISION, FIRST_FILTER, [
        -0.554, 0.143, 0.529, -0.583, 0.357, 0.766, -0.690, -0.048, 0.484,
        0.175, 0.010, -0.081, 0.044, -0.070, -0.260, 0.132, -0.173, -0.132,
        0.313, -0.166, -0.428, 0.475, -0.083, -0.487, 0.632, 0.019, -0.278,
    ]),
    FilterSample(TORCHVISION, FIRST_FILTER, [
        -0.053, -0.049, -0.068, 0.015, 0.045, 0.002, 0.036, 0.020, 0.020,
        0.017, 0.055, -0.006, 0.142, 0.227, 0.138, 0.120, 0.200, 0.092,
        -0.045, 0.013, -0.014, 0.060, 0.140, 0.054, -0.001, 0.058, -0.030,
    ]),
    FilterSample(CAFFE, CORNERS, [0.429, 0.550, 0.480, 0.117, 0.021, -0.173, 0.034, 0.099, 0.038]),
    FilterSample(CAFFE, CORNERS, [0.341, 0.464, 0.394, 0.096, 0.034, -0.084, 0.018, 0.102, -0.036]),
]
# fmt: on
MAX_DRIFT, MAX_ROUNDING = 0.25, 0.02
"""The largest relative error from a sample: after fine-tuning, and in a copy of lower precision."""
PUBLISHED_HEAD = [4096, 4096, 1000]

# torchvision's files, by the start of their SHA-256: VGG-11, VGG-13, the four with batch norm, and SSD's VGG-16.
PUBLISHED = dict.fromkeys(("8a719046", "19584684", "6002323d", "abd245e5", "6c64b313", "c79401a0"), TORCHVISION)
PUBLISHED["88682ab5"] = SSD = InputSpec(_in_bytes(123, 117, 104))


def parse(text: str) -> InputSpec:
    """Parse a user's `[bgr:]NAME[@SIZE]` or `[bgr:]MEAN/STD[@SIZE]`. Numbers are in the weights' order of channels.

    >>> parse("bgr:0.1,0.2,0.3/1,1,1@96")
    InputSpec(convention=Convention(mean=(0.3, 0.2, 0.1), std=(1.0, 1.0, 1.0)), bgr=True, rounds_up=False, size=96)
    """
    parts = re.fullmatch(r"(bgr:)?(.*?)(?:@([1-9]\d{0,3}))?", str(text).lower().replace(" ", ""))
    spec = parts and (NAMED.get(parts[2]) or _from_numbers(parts[2]))
    if not parts or not spec or (parts[1] and spec.bgr):
        raise VGGError(f"there is no convention {text!r}: choose from {CHOICES}")
    if parts[1]:
        spec = as_bgr(spec)
    return spec._replace(size=int(parts[3])) if parts[3] else spec


def _from_numbers(text: str) -> InputSpec | None:
    """Parse `MEAN/STD`, or return None."""
    try:
        mean, std = (tuple(map(float, part.split(","))) for part in text.split("/"))
        unit = 255 if max(mean + std) > MAX_FRACTION else 1
        convention = Convention(tuple(value / unit for value in mean), tuple(value / unit for value in std))
    except ValueError:
        return None
    return InputSpec(convention) if all(map(isfinite, mean + std)) else None


def for_channels(spec: InputSpec, channels: int) -> InputSpec:
    """Return the input for weights that take this many channels. One that treats all alike suits any number."""
    mean, std = spec.convention.mean, spec.convention.std
    if spec.bgr and channels != 3:
        raise VGGError(f"it takes {channels}-channel images, and the stated convention is for BGR: {FOR_ANY_CHANNELS}")
    if len(mean) == channels:
        return spec
    if spec is not ANY and len(set(zip(mean, std, strict=True))) > 1:
        raise VGGError(
            f"it takes {channels}-channel images, and the stated convention is for {len(mean)}: {FOR_ANY_CHANNELS}"
        )
    return spec._replace(convention=Convention(mean[:1] * channels, std[:1] * channels))


def are_close(first: Convention, second: Convention) -> bool:
    return len(first.mean) == len(second.mean) and np.allclose(astuple(first), astuple(second))


def check_agrees(model: Model, stated: InputSpec | None, subject: str = "it") -> Model:
    """Return a model that records its input convention, unless the user has stated another."""
    if not stated or stated is ANY:
        return model
    if not are_close(model.convention, for_channels(stated, model.architecture.in_channels).convention):
        raise VGGError(
            f"{subject} records its own input convention, which is not the stated one: leave that option out"
        )
    return model


def as_bgr(spec: InputSpec) -> InputSpec:
    """Return the input whose mean and deviation are those of `spec`, read as blue, green and red."""
    return spec._replace(convention=Convention(spec.convention.mean[::-1], spec.convention.std[::-1]), bgr=True)


def ask_for_convention(cause: str) -> VGGError:
    """Return the error that asks the user to state a file's input."""
    return VGGError(
        f"{cause}: give the preprocessing of its training code as --convention or convention=, from {CHOICES}"
    )


def unrecognised(first_weight: Floats) -> VGGError:
    """Return the error for weights that are no published model's, with what their conv1_1 suggests."""
    if origin := by_filters(first_weight):
        name = next(name for name, spec in NAMED.items() if spec == origin)
        cause = f"it was retrained from a model that takes the input {name}, and may have been given another"
        return ask_for_convention(cause)
    if first_weight.ndim == 4 and (channels := first_weight.shape[1]) != 3:
        return VGGError(
            f"it does not record how its {channels}-channel images are scaled: with --convention or convention=, "
            + FOR_ANY_CHANNELS
        )
    return ask_for_convention("it does not record how its input is normalised, and is no published model")


def by_weights(first_weight: Floats, head_widths: Sequence[int]) -> InputSpec | None:
    """Return the input of the published model with this conv1_1, unless the head's linear layers are new."""
    return by_filters(first_weight, MAX_ROUNDING) if list(head_widths) in ([], PUBLISHED_HEAD) else None


def by_filters(weight: Floats, tolerance: float = MAX_DRIFT) -> InputSpec | None:
    """Return the input of the published model whose conv1_1 this is, or was before fine-tuning."""
    if weight.shape != (64, 3, 3, 3):
        return None
    for sample in SAMPLES:
        drift = np.linalg.norm(weight[sample.part].ravel() - sample.values)
        if_swapped = np.linalg.norm(weight[:, ::-1][sample.part].ravel() - sample.values)  # ports often swap R and B
        if drift < min(tolerance * np.linalg.norm(sample.values), if_swapped / 2):
            return sample.spec
    return None


def by_hash(path: Path) -> InputSpec | None:
    """Return the input of the file that torchvision publishes with this content."""
    with path.open("rb") as file:
        return PUBLISHED.get(hashlib.file_digest(file, "sha256").hexdigest()[:8])
