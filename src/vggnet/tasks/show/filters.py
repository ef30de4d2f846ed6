"""A layer's weights."""

from collections.abc import Sequence
from functools import partial
from math import isqrt, prod

import numpy as np

from vggnet.architecture import Conv
from vggnet.datasets.labels import Classes
from vggnet.errors import VGGError
from vggnet.plots.tiles import ColourScale, Grid, mosaic, sheet
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject
from vggnet.weights import Floats

IMAGE_FILTERS, OTHER_FILTERS = 96, 8
"""How many are drawn by default: of those that look at the image, and of deeper ones."""
MAX_TILE_WEIGHTS = 576


def filters(
    subject: Subject,
    layer: Sequence[str] | None = None,
    channels: Sequence[int] | None = None,
    classes: Classes | None = None,
) -> Shown:
    """Show the filters of each layer or, if it has none, of the convolution before it. By default it is the first."""
    layers, channels = subject.targets(layer, channels, classes)
    convs = [one for one in subject.architecture.layers if isinstance(one, Conv)]
    if not convs:
        raise VGGError(f"{subject.architecture.name} has no filters")
    arrays, grids = {}, []
    for conv in [_conv_of(subject, name, convs) for name in layers] if layers else convs[:1]:
        weight = subject.finite(subject.model.tensors[f"{conv.name}.weight"])
        sees_image = conv is convs[0] and subject.architecture.in_channels in (1, 3)
        chosen = subject.channels(conv.name, channels, IMAGE_FILTERS if sees_image else OTHER_FILTERS)
        arrays[conv.name] = weight.copy() if channels is None else weight[chosen]
        captions = [subject.caption(conv.name, channel) for channel in chosen]
        heading = "{}: {:,} filters of {}x{}x{}".format(conv.name, *weight.shape)
        grids.append(_grid(weight[chosen], captions, heading, sees_image))
    return Shown(arrays, partial(sheet, grids))


def _conv_of(subject: Subject, layer: str, convs: Sequence[Conv]) -> Conv:
    so_far = subject.architecture.up_to(layer)
    return next((conv for conv in reversed(convs) if conv in so_far), convs[0])


def _grid(weight: Floats, captions: Sequence[str], heading: str, sees_image: bool) -> Grid:
    """Return a tile for each of the (filters, inputs, h, w): a patch of colour, or a mosaic of its kernels.

    Each patch of colour is scaled by its own largest weight.
    """
    columns = 4 if not sees_image else 8 if len(weight) <= 32 else 16
    if sees_image and weight.shape[1] == 3:
        peaks = np.abs(weight).max(axis=(1, 2, 3), keepdims=True)
        colours = 0.5 + weight / np.where(peaks, 2 * peaks, 1)
        return Grid(list(colours.transpose(0, 2, 3, 1)), captions, heading, columns=columns)
    inputs = max(1, isqrt(MAX_TILE_WEIGHTS // prod(weight.shape[2:]))) ** 2
    if inputs < weight.shape[1]:
        weight, heading = weight[:, :inputs], f"{heading}, of which the first {inputs} inputs are drawn"
    limit = float(np.quantile(np.abs(weight), 0.995)) or 1
    return Grid(
        [mosaic(kernels, np.nan) for kernels in weight],
        captions,
        heading,
        ColourScale("RdBu_r", -limit, limit),
        columns=columns,
    )
