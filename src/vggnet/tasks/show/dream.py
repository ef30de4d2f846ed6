"""DeepDream (Mordvintsev, Olah & Tyka, 2015): an image in which whatever a layer sees is amplified."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vggnet import images
from vggnet.datasets.labels import Classes
from vggnet.images import Picture
from vggnet.images.boxes import Size
from vggnet.plots.tiles import picture
from vggnet.synthesis import Adam, optimise, resize
from vggnet.tasks.show.gradients import excitation, finish, network, octaves, to_tensor, with_gradients
from vggnet.tasks.show.priors import Spectrum, jitter, roughness
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject

MAX_DEFAULT_SCALE = 512
STEPS, OCTAVES, LEARNING_RATE = 60, 4, 0.015
ROUGHNESS = 0.5


def dream(
    subject: Subject,
    image: Picture,
    layer: Sequence[str] | None = None,
    channels: Sequence[int] | None = None,
    classes: Classes | None = None,
    scale: int | None = None,
    steps: int = STEPS,
    seed: int = 0,
) -> Shown:
    """Amplify what the layers see, or else only these channels or classes. More steps go further from the image."""
    layers, channels = subject.targets(layer, channels, classes)
    chosen = {name: subject.channels(name, channels, 0) for name in layers or [subject.layer_at(0.8)]}
    image = images.rereadable(image)
    if scale is None:
        scale = min(MAX_DEFAULT_SCALE, *images.read_sized(image, 1, pixel_range=subject.pixel_range)[1])
    pixels, _ = subject.read(image, scale)
    generator = torch.Generator().manual_seed(seed)

    with with_gradients(subject) as device:
        net, photo = network(subject, chosen, pixels.shape[:2], device), to_tensor(subject, pixels, device)

        def strength(x: Tensor, name: str) -> Tensor:
            outputs = excitation(net, x, name)
            outputs = outputs[:, chosen[name]] if chosen[name] else outputs
            outputs = outputs / (outputs.detach().square().mean().sqrt() + 1e-12)  # so that any scale counts the same
            return outputs.mean() if chosen[name] else outputs.square().mean() / 2

        def loss(x: Tensor) -> Tensor:
            moved = jitter(x, generator, shift=min(8, x.shape[2] / 8), zoom=0.05, degrees=2)
            return ROUGHNESS * roughness(x).sum() - sum(strength(moved, name) for name in chosen) / len(chosen)

        def with_detail(x: Tensor, size: Size) -> Tensor:
            """Return `x` at the next size, with the detail of the photo that the last size had no room for."""
            blurred = resize(resize(photo, (x.shape[3], x.shape[2])), size)
            return (resize(x, size) + resize(photo, size) - blurred).clamp_(0, 1)

        levels = octaves((photo.shape[3], photo.shape[2]), steps, OCTAVES)
        adam = partial(Adam, learning_rate=LEARNING_RATE)
        run = optimise(photo, levels, lambda size: loss, adam, parametrisation=Spectrum(), resize=with_detail)
        ((dreamt,),) = finish(subject, [run], steps)
    return Shown({"image": pixels, "dream": dreamt}, partial(picture, dreamt))
