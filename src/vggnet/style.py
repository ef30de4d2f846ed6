"""Style transfer by optimising a picture (Gatys et al., arXiv 1508.06576), from a small size up to the wanted one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, cos, isfinite, log2, pi, sqrt
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageStat
from torch import Tensor
from torch.nn import functional

from vggnet import images
from vggnet.errors import VGGError
from vggnet.images import Picture
from vggnet.images.limits import check_size
from vggnet.network import Runner
from vggnet.perceptual import PerceptualLoss
from vggnet.weights import Source

CONTENT_LAYER = "relu4_2"
STYLE_LAYERS = {"relu1_1": 1.0, "relu2_1": 1.0, "relu3_1": 1.0, "relu4_1": 1.0, "relu5_1": 1.0}
CONTENT_WEIGHT = 1.0
SMOOTHNESS = 1.0
POOLING = "max"
RATE = 0.03

FIRST_SIZE = 128
SHORTEST_SIDE = 32
USUAL_SIZE, USUAL_STEPS, MOST_COARSE_FACTOR = 512, 100, 12
LARGEST_UNTILED_PIXELS, PRINT_MEMORY = 2048 * 2048, 1.2e9
"""Above this size the optimiser's own state is large, and larger tiles would save little time."""


@dataclass(frozen=True)
class Step:
    """What `stylize` reports after each step."""

    size: tuple[int, int]
    """The width and height that it is working at."""
    done: float
    """The share of the whole work, from 0 to 1."""
    loss: float
    picture: Callable[[], Image.Image]
    """The picture as it is now."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the `picture` so far at the wanted size."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture


def stylize(
    content: Picture,
    style: Picture | Sequence[Picture],
    *,
    size: int = USUAL_SIZE,
    strength: float = 1.0,
    style_scale: float = 1.0,
    blend: Sequence[float] | None = None,
    keep_colours: bool = False,
    steps: int | None = None,
    model: Source | Runner = "vgg16",
    memory: float | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> Image.Image:
    """`content` painted in the manner of `style`, with a longer side of `size`.

    `strength` weighs the style against the content, and `style_scale` sizes its strokes. Several styles are mixed in
    the proportions of `blend`. `steps` are those at the last size; smaller sizes take more.
    """
    for name, number in {"size": size, "strength": strength, "style_scale": style_scale, "steps": steps}.items():
        if not (number is None or (isfinite(number) and number > 0)):
            raise VGGError(f"{name} must be above 0, not {number}")
    photo, paintings = images.read_named(content), [images.read_named(one) for one in images.several(style)]
    schedule, last = _schedule(photo.size, size, steps), None
    final = schedule[-1][0]
    if memory is None and final[0] * final[1] > LARGEST_UNTILED_PIXELS:
        memory = PRINT_MEMORY
    subject, paintings = _as_brightness(photo, paintings) if keep_colours else (photo, paintings)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for last in _optimise(subject, paintings, schedule, strength, style_scale, blend, model, memory, photo):
                if on_step:
                    on_step(last)
    except KeyboardInterrupt:
        if last is None:
            raise
        raise Interrupted(last.picture().resize(final, Image.Resampling.BICUBIC)) from None
    assert last
    return last.picture()


def _optimise(
    subject: Image.Image,
    paintings: Sequence[Image.Image],
    schedule: Sequence[tuple[tuple[int, int], int]],
    strength: float,
    style_scale: float,
    blend: Sequence[float] | None,
    model: Source | Runner,
    memory: float | None,
    photo: Image.Image,
) -> Iterator[Step]:
    def styles(size: tuple[int, int]) -> list[Tensor]:
        return [_pixels(painting, _style_size(painting.size, size, style_scale)) for painting in paintings]

    first = schedule[0][0]
    canvas = Canvas(_pixels(subject, first))
    loss = balanced_loss(canvas.pixels, styles(first), blend, strength, model=model, memory=memory)
    work, done = sum(width * height * steps for (width, height), steps in schedule), 0
    for size, steps in schedule:
        content = loss.encode_content(_pixels(subject, size))
        style = loss.encode_style(*styles(size), weights=blend)
        canvas.resize(size)
        for step in range(steps):
            value = canvas.descend(partial(loss, target=content, style=style), RATE * (1 + cos(pi * step / steps)) / 2)
            done += size[0] * size[1]
            yield Step(size, done / work, value, lambda: _developed(canvas.pixels, photo))
        del content


def balanced_loss(
    content: Tensor, styles: Sequence[Tensor], blend: Sequence[float] | None, strength: float, **options: Any
) -> PerceptualLoss:
    """Each term counts relative to its target's size, so the same defaults suit weights of any scale."""
    make = partial(PerceptualLoss, value_range=(0, 1), distance="l2", pooling=POOLING, **options)
    plain = make([CONTENT_LAYER], style=list(STYLE_LAYERS))
    targets = [
        *plain.encode_content(content).tensors.values(),
        *plain.encode_style(*styles, weights=blend).tensors.values(),
    ]
    of_content, *of_grams = (float(t.square().mean()) / (t.shape[1] ** 2 if t.ndim == 3 else 1) or 1 for t in targets)
    style = {
        name: strength * weight / size for (name, weight), size in zip(STYLE_LAYERS.items(), of_grams, strict=True)
    }
    return make({CONTENT_LAYER: CONTENT_WEIGHT / of_content}, style=style)


class Canvas:
    """A picture under Adam. All is done in place, since at print size one copy is hundreds of megabytes."""

    DECAYS = 0.9, 0.99

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels
        self.resize((pixels.shape[3], pixels.shape[2]))

    def resize(self, size: tuple[int, int]) -> None:
        self.pixels = functional.interpolate(self.pixels, size[::-1], mode="bicubic").clamp_(0, 1)
        self._mean, self._power, self._steps = torch.zeros_like(self.pixels), torch.zeros_like(self.pixels), 0

    def descend(self, loss: Callable[[Tensor], Tensor], rate: float) -> float:
        x = self.pixels.detach().requires_grad_()
        value = loss(x)
        (gradient,) = torch.autograd.grad(value, x)
        gradient = self._with_smoothness(gradient.mul_(x.numel()))
        self._steps += 1
        for_mean, for_power = (1 - decay**self._steps for decay in self.DECAYS)
        self._mean.lerp_(gradient, 1 - self.DECAYS[0])
        self._power.lerp_(gradient.square_(), 1 - self.DECAYS[1])
        spread = torch.sqrt(self._power, out=gradient).add_(1e-8)
        self.pixels.addcdiv_(self._mean, spread, value=-rate * sqrt(for_power) / for_mean).clamp_(0, 1)
        return value.item()

    def _with_smoothness(self, gradient: Tensor) -> Tensor:
        """Add that of the squared differences between neighbours."""
        for x, slopes in ((self.pixels, gradient), (self.pixels.mT, gradient.mT)):
            for own, neighbour in ((slice(1, None), slice(-1)), (slice(-1), slice(1, None))):
                slopes[..., own].add_(x[..., own], alpha=SMOOTHNESS).sub_(x[..., neighbour], alpha=SMOOTHNESS)
        return gradient


def _schedule(shape: tuple[int, int], size: int, steps: int | None) -> list[tuple[tuple[int, int], int]]:
    """Sizes that grow by the root of two, each with its steps."""
    final = _scaled(shape, size / max(shape))
    check_size(final, " once stylised")
    if min(final) < SHORTEST_SIDE:
        raise VGGError(
            f"the picture would be {final[0]}x{final[1]}, but each side needs {SHORTEST_SIDE}: raise the size"
        )
    room = min(size / FIRST_SIZE, min(final) / SHORTEST_SIDE)
    factors = [sqrt(2) ** -level for level in range(max(0, int(2 * log2(room) + 0.01)), -1, -1)]
    effort = steps or ceil(USUAL_STEPS * USUAL_SIZE / max(size, FIRST_SIZE))
    return [(_scaled(final, factor), ceil(effort / factor)) for factor in factors]


def _style_size(own: tuple[int, int], canvas: tuple[int, int], scale: float) -> tuple[int, int]:
    """The canvas's area, unless that would enlarge the painting and blur its strokes."""
    factor = min(1, sqrt(canvas[0] * canvas[1] / (own[0] * own[1]))) * scale
    size = _scaled(own, max(factor, SHORTEST_SIDE / min(own)))
    check_size(size, " at this style scale")
    return size


def _scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return round(size[0] * factor), round(size[1] * factor)


def _as_brightness(photo: Image.Image, paintings: Sequence[Image.Image]) -> tuple[Image.Image, list[Image.Image]]:
    """All in grey, the paintings with the photo's mean and contrast (Gatys et al., arXiv 1606.05897)."""
    grey, *others = (picture.convert("L") for picture in (photo, *paintings))

    def matched(painting: Image.Image) -> Image.Image:
        theirs, ours = ImageStat.Stat(painting), ImageStat.Stat(grey)
        gain = ours.stddev[0] / max(1, theirs.stddev[0])
        return painting.point(
            [min(255, max(0, round((level - theirs.mean[0]) * gain + ours.mean[0]))) for level in range(256)]
        )

    return grey, list(map(matched, others))


def _pixels(picture: Image.Image, size: tuple[int, int]) -> Tensor:
    values = np.atleast_3d(np.array(picture.resize(size, Image.Resampling.LANCZOS)))
    return torch.from_numpy(values).permute(2, 0, 1)[None].contiguous().float().div_(255)


def _developed(pixels: Tensor, photo: Image.Image) -> Image.Image:
    """Grey pixels get the photo's colours."""
    bands = [Image.fromarray(channel.mul(255).round_().byte().numpy()) for channel in pixels[0]]
    if len(bands) == 3:
        return Image.merge("RGB", bands)
    _, *colours = photo.resize(bands[0].size, Image.Resampling.LANCZOS).convert("YCbCr").split()
    return Image.merge("YCbCr", [*bands, *colours]).convert("RGB")
