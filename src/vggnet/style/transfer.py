"""Style transfer from images to an image: the schedule of sizes, and the loop over sizes and steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, log2, prod, sqrt
from numbers import Real

import numpy as np
import torch
from PIL import Image, ImageStat
from torch import Tensor, nn

from vggnet import images
from vggnet.errors import VGGError
from vggnet.images import Picture, PixelRange
from vggnet.images.boxes import Size
from vggnet.images.geometry import check_size
from vggnet.nn.devices import find_device, refusing_oom
from vggnet.nn.factory import load
from vggnet.nn.network import NetworkBase
from vggnet.style.optimisation import Canvas, StyleLoss
from vggnet.tasks.members import choose_pixel_range
from vggnet.weights import Source

DEFAULT_SIDE, DEFAULT_STEPS = 512, 70
FIRST_SIDE = 128
"""The longer side at which the optimisation starts."""
MIN_SIDE = 32
MIN_STEPS = 12
MIN_FACTOR, MAX_OPTION = 0.0001, 100_000
MAX_UNTILED_PIXELS, PRINT_MEMORY = 2048 * 2048, 1.2e9
"""Above this size the optimiser's own state is large, and tiles of more than these bytes would save little time."""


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


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `stylize`. `picture` is the image so far, enlarged to the final size."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture


@torch.inference_mode(False)
@refusing_oom("use a smaller size or memory budget")
def stylize(
    content: Picture,
    style: Picture | Sequence[Picture],
    *,
    size: int = DEFAULT_SIDE,
    strength: float = 1.0,
    style_scale: float = 1.0,
    blend: Sequence[float] | None = None,
    keep_colours: bool = False,
    steps: int | None = None,
    model: Source | nn.Module = "vgg16",
    convention: str | None = None,
    memory: float | None = None,
    device: str = "cpu",
    pixel_range: PixelRange | None = None,
    on_step: Callable[[Step], object] = lambda step: None,
) -> Image.Image:
    """Return the `content` image in the style of `style`, with a longer side of `size`.

    `strength` weighs the style against the content, and `style_scale` sizes its strokes. Several styles are mixed in
    the proportions of `blend`. `keep_colours` transfers only the brightness (Gatys et al., arXiv 1606.05897). `steps`
    are those at the last size; smaller sizes take more. `memory` is the budget for activations, in bytes.

    >>> steps = []
    >>> image = stylize("examples/cat.jpg", "examples/cat.jpg", size=48, steps=2, on_step=steps.append)
    >>> image.size, [step.done for step in steps]
    ((48, 32), [0.5, 1.0])
    """
    _check_range(1, size=size, steps=1 if steps is None else steps)
    _check_range(MIN_FACTOR, strength=strength, style_scale=style_scale)
    to_tensor = partial(_to_tensor, device=find_device(device))
    if not isinstance(model, NetworkBase):
        model, convention = load(model, head=False, convention=convention), None
    images.check_channels(model.architecture)
    read = partial(images.read_named, pixel_range=choose_pixel_range(model, pixel_range))
    photo = content_image = read(content)
    style_images = [read(picture) for picture in images.several(style)]
    if keep_colours or model.architecture.in_channels == 1:  # a grey model has no say in colours
        content_image = photo.convert("L")
        style_images = [_match_brightness(image, content_image) for image in style_images]
    levels = schedule(photo.size, size, steps)
    (first_size, _), (final_size, _) = levels[0], levels[-1]
    for image in style_images:
        style_size(image.size, final_size, style_scale)  # refuses now what would be too large at the end

    def styles_at(canvas_size: Size) -> list[Tensor]:
        return [to_tensor(image, style_size(image.size, canvas_size, style_scale)) for image in style_images]

    def current_image() -> Image.Image:
        return _to_image(pixels, photo)

    pixels = to_tensor(content_image, first_size)
    if memory is None and pixels.is_cpu and prod(final_size) > MAX_UNTILED_PIXELS:
        memory = PRINT_MEMORY
    loss = StyleLoss(strength, model=model, convention=convention, memory=memory)
    loss.balance(pixels, styles_at(first_size), blend)
    total_work = sum(prod(level_size) * level_steps for level_size, level_steps in levels)
    work = 0
    try:
        for level_size, level_steps in levels:
            target = loss.encode_content(to_tensor(content_image, level_size))
            loss_fn = partial(loss, target=target, style=loss.encode_style(*styles_at(level_size), weights=blend))
            canvas = Canvas(pixels, level_size, level_steps)
            pixels = canvas.pixels
            for _ in range(level_steps):
                value = canvas.step(loss_fn)
                work += prod(level_size)
                on_step(Step(level_size, work / total_work, value, current_image))
            del target, loss_fn, canvas  # before the next, larger ones are made
        return current_image()
    except KeyboardInterrupt:
        if not work:
            raise
        raise Interrupted(current_image().resize(final_size, Image.Resampling.BICUBIC)) from None


def schedule(content: Size, side: int, steps: int | None) -> list[tuple[Size, int]]:
    """Return each size to work at, with its steps. Sizes grow by the root of two up to a longer side of `side`.

    The steps shrink by the same factor, down to `steps`.

    >>> schedule((4000, 3000), 256, 10)
    [((128, 96), 20), ((181, 136), 15), ((256, 192), 10)]
    """
    final = _scaled(content, side / max(content))
    if min(final) < MIN_SIDE:
        raise VGGError(f"the image would be {final[0]}x{final[1]}, but each side needs {MIN_SIDE}: raise the size")
    check_size(final, " once stylised")
    doublings = max(0, log2(min(side / FIRST_SIDE, min(final) / MIN_SIDE)))
    factors = [2 ** (-level / 2) for level in range(int(2 * doublings), -1, -1)]
    final_steps = steps or DEFAULT_STEPS * DEFAULT_SIDE / max(side, FIRST_SIDE)
    min_steps = 1 if steps else MIN_STEPS
    return [(_scaled(final, factor), max(min_steps, ceil(final_steps / factor))) for factor in factors]


def style_size(original: Size, canvas: Size, scale: float) -> Size:
    """Return the size to which a style image is resized. At a scale of 1 it has the canvas's area.

    A smaller image is enlarged only half way: all the way would blur the result, and not at all would speckle it.
    """
    factor = sqrt(prod(canvas) / prod(original))
    size = _scaled(original, max(min(factor, sqrt(factor)) * scale, MIN_SIDE / min(original)))
    check_size(size, " at this style scale")
    return size


def _scaled(size: Size, factor: float) -> Size:
    return round(size[0] * factor), round(size[1] * factor)


def _check_range(minimum: float, **options: object) -> None:
    for name, number in options.items():
        if not (isinstance(number, Real) and minimum <= float(number) <= MAX_OPTION):
            raise VGGError(f"the {name.replace('_', ' ')} must be from {minimum} to {MAX_OPTION:,}, not {number!r}")


def _to_tensor(image: Image.Image, size: Size, device: torch.device) -> Tensor:
    """Return the resized image as (1, C, H, W) in [0, 1]."""
    values = np.atleast_3d(np.array(image.resize(size, Image.Resampling.LANCZOS)))
    return torch.from_numpy(values).to(device).permute(2, 0, 1)[None].contiguous().float().div_(255)


def _to_image(pixels: Tensor, photo: Image.Image) -> Image.Image:
    """Return (1, C, H, W) pixels as an RGB image. Grey pixels get the photo's colours."""
    bands = [Image.fromarray(channel.mul(255).round_().byte().numpy(force=True)) for channel in pixels[0]]
    if len(bands) == 3:
        return Image.merge("RGB", bands)
    _, *colours = photo.resize(bands[0].size, Image.Resampling.LANCZOS).convert("YCbCr").split()
    return Image.merge("YCbCr", [*bands, *colours]).convert("RGB")


def _match_brightness(image: Image.Image, reference: Image.Image) -> Image.Image:
    """Return the image in grey, with the mean and contrast of a grey reference."""
    grey = image.convert("L")
    source, target = ImageStat.Stat(grey), ImageStat.Stat(reference)
    levels = (np.arange(256) - source.mean[0]) * target.stddev[0] / max(1, source.stddev[0]) + target.mean[0]
    return grey.point(levels.clip(0, 255).round().astype(int).tolist())
