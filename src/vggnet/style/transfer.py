"""One style transfer or texture synthesis: its options, its estimate, its run and its result."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod, sqrt
from numbers import Real
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
import psutil
import torch
from PIL import Image, ImageStat
from torch import Tensor, nn

from vggnet import images
from vggnet.errors import VGGError
from vggnet.images import Picture, PixelRange
from vggnet.images.boxes import Size
from vggnet.images.raster import JPEG, TIFF, Raster, check_format, read_raster, write_image, write_tiff
from vggnet.nn.devices import find_device, half_of_free, refusing_oom
from vggnet.nn.factory import load
from vggnet.nn.losses.base import Features
from vggnet.nn.network import NetworkBase
from vggnet.style import pictures
from vggnet.style.lbfgs import LBFGS, box_blur, history_for
from vggnet.style.objective import Smoothed, StyleLoss
from vggnet.style.sizes import DEFAULT_SIDE, MIN_SIDE, levels_after, scaled, schedule, style_size
from vggnet.synthesis import Iterate, Level, Loss, optimise, resize
from vggnet.tasks.members import choose_pixel_range
from vggnet.utils.files import check_writable
from vggnet.weights import Source

MIN_FACTOR, MAX_OPTION = 0.0001, 100_000
MAX_UNTILED_PIXELS, PRINT_MEMORY = 2048 * 2048, 1.2e9
"""Above this size the optimiser's own state is large, and tiles of more than these bytes would save little time."""
SHARPENING = 0.5
TRIAL_STEPS = 3
CPU_TRIAL_PIXELS, GPU_TRIAL_PIXELS = 200_000, 1_000_000
"""From about this size up, a step's time is in proportion to the area."""
WORKING_COPIES = 7
"""What a step holds beside activations and history, in images: the pixels, gradients, photo and content features."""
LESS_MEMORY = "use a smaller size or memory budget"


@dataclass(frozen=True)
class Step:
    """What `stylize` reports after each step."""

    size: Size
    """The width and height that it is working at."""
    done: float
    """The share of the whole work, from 0 to 1."""
    loss: float
    picture: Callable[[], Image.Image]
    """Returns the image as it is at the time of that call."""


class Estimate(NamedTuple):
    """About what a run will take."""

    seconds: float
    memory: int
    """The most bytes that the process will hold on the device."""
    available: int
    """The bytes that it can have there."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `stylize`. `picture` is the image so far, enlarged to the final size."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture


class Options(TypedDict, total=False):
    """The keywords of `StyleTransfer`."""

    size: int | None
    strength: float
    style_scale: float
    blend: Sequence[float] | None
    keep_colours: bool
    mask: Picture | None
    init: Picture | None
    seed: int
    steps: int | None
    model: Source | nn.Module
    convention: str | None
    memory: float | None
    device: str
    pixel_range: PixelRange | None


def stylize(
    content: Picture | None,
    style: Picture | Sequence[Picture],
    *,
    on_step: Callable[[Step], object] = lambda step: None,
    **options: Unpack[Options],
) -> Image.Image:
    """Repaint a photo in another image's style.

    It returns the `content` image in the style of `style`. With None for the content it makes a new sample of the
    style's texture.

    The options are those of `vggnet.style.StyleTransfer`. The result is RGBA if the content has transparency.

    >>> steps = []
    >>> image = stylize("examples/cat.jpg", "examples/cat.jpg", size=48, steps=2, on_step=steps.append)
    >>> image.size, [step.done for step in steps]
    ((48, 32), [0.5, 1.0])
    """
    transfer = StyleTransfer(content, style, **options)
    transfer.run(on_step)
    return transfer.picture()


class StyleTransfer:
    """A painting whose images and options are read and checked. It can be estimated, run, and then saved.

    `size` is the longer side: 512, or that of `init`. `strength` weighs the style against the content, and
    `style_scale` sizes its strokes. Several styles are mixed in the proportions of `blend`. `keep_colours` transfers
    only the brightness (Gatys et al., arXiv 1606.05897). `mask` is white where to paint. `init` is an image to go on
    from. Without content it makes a texture from the noise of `seed` (Gatys et al., arXiv 1505.07376). `steps` are
    those at the last size. `memory` is the budget for activations, in bytes.
    """

    def __init__(
        self,
        content: Picture | None,
        style: Picture | Sequence[Picture],
        *,
        size: int | None = None,
        strength: float = 1.0,
        style_scale: float = 1.0,
        blend: Sequence[float] | None = None,
        keep_colours: bool = False,
        mask: Picture | None = None,
        init: Picture | None = None,
        seed: int = 0,
        steps: int | None = None,
        model: Source | nn.Module = "vgg16",
        convention: str | None = None,
        memory: float | None = None,
        device: str = "cpu",
        pixel_range: PixelRange | None = None,
    ) -> None:
        _check_range(1, **{name: value for name, value in [("size", size), ("steps", steps)] if value is not None})
        _check_range(MIN_FACTOR, strength=strength, style_scale=style_scale)
        if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**63):
            raise VGGError(f"the seed must be a whole number of 0 or more, not {seed!r}")
        if content is None and (mask is not None or keep_colours or strength != 1):
            raise VGGError("a mask, a strength and keeping colours need a photo: give one before the style")
        self._device, self._style_scale, self._blend, self._seed = find_device(device), style_scale, blend, int(seed)
        if not isinstance(model, NetworkBase):
            model, convention = load(model, head=False, convention=convention), None
        images.check_channels(model.architecture)
        self._is_grey = keep_colours or model.architecture.in_channels == 1  # a grey model has no say in colours

        pixel_range = choose_pixel_range(model, pixel_range)
        photo = None if content is None else read_raster(content, pixel_range=pixel_range)
        self._styles = [images.read_named(picture, pixel_range=pixel_range) for picture in images.several(style)]
        if not self._styles:
            raise VGGError("give at least one style image")
        self._init = None if init is None else pictures.read_own(init, pixel_range)
        self._mask = None if mask is None else pictures.read_mask(mask)
        shape = (photo or self._init or self._styles[0]).size
        for role, image in ("mask", self._mask), ("init image", self._init):
            if image:
                pictures.check_shape(role, image.size, shape)

        levels = schedule(shape, size or (max(self._init.size) if self._init else DEFAULT_SIDE), steps)
        self.levels = levels_after(levels, self._init.size) if self._init else levels
        """Each size that it works at, with its steps."""
        self.size = levels[-1].size
        for image in self._styles:
            style_size(image.size, self.size, style_scale)  # refuses now what would be too large at the end

        self._content = photo.to_image() if photo else None
        self._photo = (photo or Raster(np.zeros((1, 1, 3), np.uint8))).resize(self.size)
        self._mask = self._mask.resize(self.size, Image.Resampling.BILINEAR) if self._mask else None
        self._area = pictures.painted_area(self._photo, self._mask)
        if self._is_grey and self._content:
            self._styles = [pictures.match_brightness(image, self._content, self._area) for image in self._styles]
        self._pixels: Tensor | None = None

        if memory is None and self._device.type == "cpu" and prod(self.size) > MAX_UNTILED_PIXELS:
            memory = PRINT_MEMORY
        with torch.inference_mode(False), refusing_oom(LESS_MEMORY):
            self._loss = StyleLoss(strength if photo else None, model=model, convention=convention, memory=memory)
            self._loss.balance(*(target for part in self._targets(levels[0].size) for target in part.values()))

    @torch.inference_mode(False)
    @refusing_oom(LESS_MEMORY)
    def estimate(self) -> Estimate:
        """Return about what `run` will take, from a few steps at a small size on this machine."""
        is_cpu = self._device.type == "cpu"
        factor = sqrt((CPU_TRIAL_PIXELS if is_cpu else GPU_TRIAL_PIXELS) / prod(self.size))
        trial = scaled(self.size, min(1, max(factor, MIN_SIDE / min(self.size))))
        held = psutil.Process().memory_info().rss if is_cpu else torch.accelerator.memory_allocated(self._device)
        times = [time.perf_counter() for _ in self._optimise([Level(trial, TRIAL_STEPS)])]
        step_seconds = min(end - start for start, end in pairwise(times))

        demand = partial(self._loss.demand, device=self._device)
        work = sum((steps + 1) * demand(size)[0] for size, steps in self.levels)  # the targets take about a step
        image_bytes = (1 if self._is_grey else 3) * prod(self.size) * torch.float32.itemsize
        copies = WORKING_COPIES + 2 * history_for(image_bytes)
        memory = held + copies * image_bytes + demand(self.size)[1]
        return Estimate(step_seconds * work / demand(trial)[0], memory, held + 2 * half_of_free(self._device))

    @torch.inference_mode(False)
    @refusing_oom(LESS_MEMORY)
    def run(self, on_step: Callable[[Step], object] = lambda step: None) -> None:
        """Paint from the start. After Ctrl-C, which raises `Interrupted`, the image so far can still be saved."""
        self._pixels = None
        try:
            for iterate in self._optimise(self.levels):
                self._pixels = iterate.pixels()
                on_step(Step(iterate.size, iterate.done, iterate.loss, self._preview))
        except KeyboardInterrupt:
            if self._pixels is None:
                raise
            raise Interrupted(self.picture()) from None

    def picture(self) -> Image.Image:
        """Return the result at the final size, as 8-bit sRGB in mode RGB or RGBA."""
        return self._picture_at(self.size)

    def check_output(self, path: str | os.PathLike[str], *, bits: int | None = None) -> None:
        """Refuse a file that `save` could not write, and warn of one that would lose the transparency."""
        check_format(path := Path(path).expanduser(), max(self.size), bits)
        check_writable(path)
        if self._photo.has_alpha and path.suffix.lower() in JPEG:
            warnings.warn(f"{path} cannot hold transparency, so that becomes white: PNG keeps it", stacklevel=2)

    @refusing_oom(LESS_MEMORY)
    def save(self, path: str | os.PathLike[str], *, bits: int | None = None, overwrite: bool = False) -> None:
        """Write the result. A TIFF has the photo's colour profile, and by default 16 bits. Others are 8-bit sRGB."""
        check_format(path := Path(path).expanduser(), max(self.size), bits)
        if path.exists() and not overwrite:
            raise VGGError(f"{path} exists: choose another name, or pass overwrite=True")
        if path.suffix.lower() in TIFF:
            write_tiff(self._laid_on(self._photo.to_bits(bits or 16)), path)
        else:
            write_image(self.picture(), path)

    def _preview(self) -> Image.Image:
        assert self._pixels is not None
        return self._picture_at((self._pixels.shape[3], self._pixels.shape[2]))

    def _picture_at(self, size: Size) -> Image.Image:
        return self._laid_on(Raster(np.asarray(self._photo.resize(size).to_image()))).to_image()

    def _laid_on(self, photo: Raster) -> Raster:
        if self._pixels is None:
            raise VGGError("nothing is painted yet: call run() first")
        fits = self._pixels.shape[2:] == photo.values.shape[:2]
        return pictures.lay_on(photo, self._pixels if fits else resize(self._pixels, photo.size), self._mask)

    def _optimise(self, levels: Sequence[Level]) -> Iterator[Iterate]:
        size = levels[0].size
        if start := self._init or self._content:
            pixels = self._tensor(start, size)
        else:
            pixels = pictures.noise_like(self._tensor(self._styles[0], size), size, self._seed)
        return optimise(pixels, levels, self._loss_at, lambda x, _: Smoothed(LBFGS(x), x), resize=_enlarge)

    def _loss_at(self, size: Size) -> Loss:
        content, style = self._targets(size)
        if self._area is None:
            return partial(self._loss, target=content, style=style)
        mask = pictures.to_tensor(self._area, size, self._device)
        share = ImageStat.Stat(self._area).mean[0] / 255  # so that the smoothness weighs as much as without a mask
        return lambda x: share * self._loss(x, content, style, mask=mask)

    def _targets(self, size: Size) -> tuple[Features, Features]:
        """Return the features of the content and of the styles, for a canvas of this size."""
        content = self._loss.encode_content(self._tensor(self._content, size)) if self._content else {}
        styles = (self._tensor(image, style_size(image.size, size, self._style_scale)) for image in self._styles)
        return content, self._loss.encode_style(*styles, weights=self._blend)

    def _tensor(self, image: Image.Image, size: Size) -> Tensor:
        return pictures.to_tensor(image, size, self._device, grey=self._is_grey)


def _enlarge(pixels: Tensor, size: Size) -> Tensor:
    """Return the pixels at the next level's size, sharpened, which spares the steps that would undo the blur."""
    resized = resize(pixels, size)
    return resized if resized.shape == pixels.shape else resized.lerp_(box_blur(resized, 3), -SHARPENING).clamp_(0, 1)


def _check_range(minimum: float, **options: object) -> None:
    for name, number in options.items():
        if not (isinstance(number, Real) and minimum <= float(number) <= MAX_OPTION):
            raise VGGError(f"the {name.replace('_', ' ')} must be from {minimum} to {MAX_OPTION:,}, not {number!r}")
