"""Feature maps: what an image becomes at each layer."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from vggnet.datasets.labels import Classes
from vggnet.images import Picture
from vggnet.plots.tiles import ColourScale, Grid, sheet
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject
from vggnet.weights import Floats

COLUMNS, ROWS_OF_ONE_LAYER = 6, 4


def maps(
    subject: Subject,
    image: Picture,
    layer: Sequence[str] | None = None,
    channels: Sequence[int] | None = None,
    classes: Classes | None = None,
    scale: int | None = None,
) -> Shown:
    """Show each layer's output, by default at the end of each block. The default channels are the strongest."""
    layers, channels = subject.targets(layer, channels, classes)
    layers = layers or subject.block_ends
    chosen = {name: subject.channels(name, channels, 0) for name in layers}
    pixels, _ = subject.read(image, scale)
    outputs = subject.runner(layers)(pixels)
    count = COLUMNS * (ROWS_OF_ONE_LAYER if len(layers) == 1 else 1)
    grids = [_grid(subject, name, outputs[name], chosen[name] or strongest(outputs[name], count)) for name in layers]
    arrays = outputs if channels is None else {name: outputs[name][chosen[name]] for name in layers}
    return Shown({"image": pixels, **arrays}, partial(sheet, grids))


def strongest(output: Floats, count: int) -> list[int]:
    """Return the channels of a (C, h, w) output whose positive values have the greatest sum of squares."""
    energies = np.square(output.clip(min=0)).sum(axis=(1, 2))
    channels: list[int] = np.lexsort((-output.mean(axis=(1, 2)), -energies))[:count].tolist()
    return channels


def _grid(subject: Subject, layer: str, output: Floats, channels: Sequence[int]) -> Grid:
    """Return the channels' maps on one scale of colours, which diverges from zero if there are negative values."""
    tiles = output[list(channels)]
    limit = float(np.quantile(np.abs(tiles), 0.999) or np.abs(tiles).max()) or 1  # an outlier would leave the rest dark
    scale = ColourScale("RdBu_r", -limit, limit) if output.min() < 0 else ColourScale("magma", 0, limit)
    captions = [subject.caption(layer, channel) for channel in channels]
    heading = "{}: {:,} of {:,} channels, each {}x{}".format(layer, len(tiles), *output.shape)
    return Grid(list(tiles), captions, heading, scale, columns=COLUMNS)
