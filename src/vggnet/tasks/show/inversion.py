"""An image rebuilt from a layer's output alone (Mahendran & Vedaldi, arXiv 1412.0035): what the layer has kept."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from vggnet.architecture.geometry import receptive_field
from vggnet.images import Picture
from vggnet.nn.network import NetworkBase
from vggnet.plots.tiles import Grid, sheet
from vggnet.synthesis import Adam, Iterate, Level, optimise
from vggnet.tasks.show.gradients import finish, network, noisy_grey, to_tensor, with_gradients
from vggnet.tasks.show.priors import Spectrum, glare, jitter, roughness
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject

STEPS, LEARNING_RATE = 150, 0.02
ROUGHNESS, GLARE, JITTER = 0.02, 0.001, 0.25
"""The priors' weights and the largest shift, for each pixel of the layer's stride. A coarser map leaves more open."""
MIN_JITTER_STRIDE, MAX_STRIDE = 8, 16


def inversion(
    subject: Subject,
    image: Picture,
    layer: Sequence[str] | None = None,
    scale: int | None = None,
    steps: int = STEPS,
    seed: int = 0,
) -> Shown:
    """Show the image, and beside it what gives the same output at each layer. Each starts from grey."""
    layers = layer or [subject.layer_at(0.6)]
    pixels, _ = subject.read(image, scale)
    subject.check_fits(pixels.shape[:2], layers)
    with with_gradients(subject) as device:
        net, photo = network(subject, layers, pixels.shape[:2], device), to_tensor(subject, pixels, device)
        results = finish(subject, (_invert(net, photo, name, steps, seed) for name in layers), steps * len(layers))
    arrays = {"image": pixels} | {name: rebuilt[0] for name, rebuilt in zip(layers, results, strict=True)}
    captions = ["image", *(f"from {name}" for name in layers)]
    columns = len(arrays) if len(arrays) <= 4 else 3
    return Shown(arrays, partial(sheet, [Grid(list(arrays.values()), captions, smooth=True, columns=columns)]))


def _invert(net: NetworkBase, photo: Tensor, layer: str, steps: int, seed: int) -> Iterator[Iterate]:
    """Minimise the squared error of the layer's output, relative to the target, plus the priors."""
    target = net.activations(photo, layer)[layer]
    energy = float(target.square().mean()) or 1
    stride = min(receptive_field(net.architecture.up_to(layer)).stride, MAX_STRIDE)
    generator = torch.Generator().manual_seed(seed)

    def loss(x: Tensor) -> Tensor:
        moved = jitter(x, generator, shift=JITTER * stride) if stride >= MIN_JITTER_STRIDE else x
        error = (net.activations(moved, layer)[layer] - target).square().mean() / energy
        return error + stride * (ROUGHNESS * roughness(x) + GLARE * glare(x)).sum()

    start = noisy_grey(photo.shape, generator, photo.device)
    level = Level((photo.shape[3], photo.shape[2]), steps)
    adam = partial(Adam, learning_rate=LEARNING_RATE)
    return optimise(start, [level], lambda size: loss, adam, parametrisation=Spectrum())
