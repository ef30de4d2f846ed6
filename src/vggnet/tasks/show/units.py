"""The images that most excite a channel or a class, found by gradient ascent (activation maximisation).

A channel's mean is raised from a grey start, at three growing sizes. To get structure and not noise, the steps are in a
Fourier basis of decorrelated colours, the image is jittered, and total variation and extremes of brightness are
penalised. The layer's ReLU has a leak, so that a channel that is off can be found.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from vggnet.datasets.labels import Classes
from vggnet.images.boxes import Size
from vggnet.images.geometry import rescaled_size
from vggnet.nn.network import NetworkBase
from vggnet.plots.tiles import Grid, sheet
from vggnet.synthesis import Adam, Iterate, optimise
from vggnet.tasks.show.gradients import excitation, finish, network, noisy_grey, octaves, with_gradients
from vggnet.tasks.show.priors import Spectrum, glare, jitter, roughness
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject

TRUNK_SIDE = 128
STEPS, OCTAVES, LEARNING_RATE = 120, 3, 0.025
ROUGHNESS, GLARE = 0.5, 0.05
"""The weights of the priors, relative to how far the excitation has risen. So they suit layers of any scale."""
BATCH_PIXELS = 16 * 128 * 128


def units(
    subject: Subject,
    layer: Sequence[str] | None = None,
    channels: Sequence[int] | None = None,
    classes: Classes | None = None,
    scale: int | None = None,
    steps: int = STEPS,
    seed: int = 0,
) -> Shown:
    """Show an image for each channel of each layer, or for each class."""
    layers, channels = subject.targets(layer, channels, classes)
    layers = layers or [subject.layer_at(0.8)]
    head = {one.name for one in subject.architecture.head}
    counts = {name: 4 if name in head else 16 if len(layers) == 1 else 8 for name in layers}  # the head is slow
    chosen = {name: subject.channels(name, channels, counts[name]) for name in layers}
    _, height, width = subject.architecture.input_shape
    full_side = subject.architecture.shorter_side
    jobs = []
    for name in layers:
        size = rescaled_size((width, height), scale or (full_side if name in head else min(full_side, TRUNK_SIDE)))
        jobs += [(name, batch, size) for batch in batched(chosen[name], ceil(BATCH_PIXELS / prod(size)), strict=False)]

    with with_gradients(subject) as device:
        net = network(subject, layers, max(size[::-1] for *_, size in jobs), device)
        results = finish(subject, (_ascend(net, *job, steps, seed, device) for job in jobs), steps * len(jobs))
    arrays = {
        name: np.concatenate([pixels for (own, *_), pixels in zip(jobs, results, strict=True) if own == name])
        for name in layers
    }

    def grid(name: str) -> Grid:
        captions = [subject.caption(name, channel) for channel in chosen[name]]
        columns = 8 if len(layers) > 1 or len(captions) > 8 else 4
        return Grid(list(arrays[name]), captions, name, smooth=True, columns=columns)

    return Shown(arrays, partial(sheet, [grid(name) for name in layers]))


def _ascend(
    net: NetworkBase, layer: str, channels: Sequence[int], size: Size, steps: int, seed: int, device: torch.device
) -> Iterator[Iterate]:
    """Optimise an image for each channel. All share their start and their jitter, so none depends on the others."""
    generator = torch.Generator().manual_seed(seed)
    levels = octaves(size, steps, OCTAVES)
    start = noisy_grey((1, net.architecture.in_channels, *levels[0].size[::-1]), generator, device)
    first: Tensor | None = None

    def loss(x: Tensor) -> Tensor:
        nonlocal first
        moved = jitter(x, generator, shift=min(8, x.shape[2] / 8), zoom=0.1, degrees=5)
        gains = excitation(net, moved, layer)[range(len(channels)), list(channels)].mean((1, 2))
        first = gains.detach() if first is None else first
        return ((gains.detach() - first).abs() * (ROUGHNESS * roughness(x) + GLARE * glare(x)) - gains).mean()

    adam = partial(Adam, learning_rate=LEARNING_RATE)
    return optimise(start.repeat(len(channels), 1, 1, 1), levels, lambda size: loss, adam, parametrisation=Spectrum())
