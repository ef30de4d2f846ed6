"""The patches of real images that most excite a channel or a class (Zeiler & Fergus, arXiv 1311.2901)."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vggnet import images
from vggnet.architecture import GlobalPool, Layer
from vggnet.architecture.geometry import receptive_field
from vggnet.datasets.labels import Classes
from vggnet.errors import PictureError, VGGError
from vggnet.images import Picture
from vggnet.images.boxes import Box, centres
from vggnet.images.protocols import Pixels
from vggnet.plots.tiles import Grid, mosaic, sheet
from vggnet.tasks.results import path_or
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject
from vggnet.weights import Floats

PATCHES, CANDIDATES = 9, 36
"""Each channel shows the best of this many or more. Every image offers the same number, and at least one."""
CHANNELS = 8
WHITE = 255


@dataclass(frozen=True, order=True)
class Patch:
    """A part of an image, ordered by how much it excites a channel."""

    activation: float
    path: str = field(compare=False)
    box: Box = field(compare=False)
    """In the pixels of the upright original."""
    pixels: Pixels = field(compare=False)


def patches(
    subject: Subject,
    image: Picture | Iterable[Picture],
    layer: Sequence[str] | None = None,
    channels: Sequence[int] | None = None,
    classes: Classes | None = None,
    scale: int | None = None,
) -> Shown:
    """Show each channel's best patches in the images or folders. Each is from another image, if there are many."""
    layers, channels = subject.targets(layer, channels, classes)
    chosen = {name: subject.channels(name, channels, CHANNELS) for name in layers or [subject.layer_at(0.8)]}
    pictures = list(images.expand_folders(images.several(image)))
    if not pictures:
        raise VGGError("there are no images to search for patches")
    run = subject.runner(list(chosen))
    chains = {name: subject.architecture.up_to(name) for name in chosen}
    sides = {name: _patch_side(chains[name], scale or subject.architecture.shorter_side) for name in chosen}
    best: dict[str, list[list[Patch]]] = {name: [[] for _ in chosen[name]] for name in chosen}
    unreadable = []
    for number, picture in enumerate(subject.progress(pictures, total=len(pictures))):
        try:
            pixels, original = subject.read(picture, scale)
        except PictureError as error:
            unreadable.append((picture, str(error)))
            continue
        path, zoom = path_or(picture, f"image {number}"), np.divide(original, pixels.shape[1::-1])
        for name, output in run(pixels).items():
            for heap, values in zip(best[name], output[chosen[name]], strict=True):
                peaks = _peaks(values, chains[name], sides[name], pixels.shape)
                for activation, box in islice(peaks, min(PATCHES, ceil(CANDIDATES / len(pictures)))):
                    if len(heap) < PATCHES or activation > heap[0].activation:
                        patch = Patch(activation, path, Box(*box * np.tile(zoom, 2)), _cut(pixels, box, sides[name]))
                        (heapq.heappush if len(heap) < PATCHES else heapq.heapreplace)(heap, patch)
    if len(unreadable) == len(pictures):
        picture, cause = unreadable[0]
        raise VGGError(f"no image could be read ({path_or(picture, 'image 0')}: {cause})")

    arrays: dict[str, NDArray[Any]] = {}
    grids = []
    for name in chosen:
        arrays |= _arrays(name, best[name], sides[name])
        tiles = [mosaic(own, WHITE) for own in arrays[name]]
        captions = [subject.caption(name, channel) for channel in chosen[name]]
        grids.append(Grid(tiles, captions, f"{name}: patches of {sides[name]} pixels", columns=4))
    return Shown(arrays, partial(sheet, grids), unreadable)


def _sees_everything(chain: Sequence[Layer]) -> bool:
    return any(isinstance(layer, GlobalPool) for layer in chain)


def _patch_side(chain: Sequence[Layer], scale: int) -> int:
    return scale if _sees_everything(chain) else min(receptive_field(chain).size, scale)


def _peaks(
    values: Floats, chain: Sequence[Layer], side: int, shape: tuple[int, ...]
) -> Iterator[tuple[float, NDArray[np.int64]]]:
    """Yield the highest places of an (h, w) map, half a patch or more apart, each with its box in the input.

    A box is the receptive field, moved inside the image. A unit that is exactly zero has not fired, and has no box.
    """
    places, size = centres(chain, *values.shape), np.array(shape[1::-1])
    left = np.where(values == 0, -np.inf, values)
    while left.max() > -np.inf:
        peak = np.unravel_index(left.argmax(), left.shape)
        corner = np.clip(np.round(places[peak] - side / 2).astype(int), 0, size - side)
        yield float(left[peak]), np.r_[0, 0, size] if _sees_everything(chain) else np.r_[corner, corner + side]
        left[np.abs(places - places[peak]).max(axis=-1) < side / 2] = -np.inf


def _cut(pixels: Pixels, box: NDArray[np.int64], side: int) -> Pixels:
    """Return a copy of the box's pixels, shrunk into a square if it is the whole image."""
    left, top, right, bottom = box
    return np.asarray(ImageOps.pad(Image.fromarray(pixels[top:bottom, left:right]), (side, side), color="white"))


def _arrays(layer: str, heaps: Sequence[Sequence[Patch]], side: int) -> dict[str, NDArray[Any]]:
    """Return each field as (channels, PATCHES, ...), best first. Blank patches fill up a channel that seldom fired."""
    blank = Patch(np.nan, "", Box(*[np.nan] * 4), np.full((side, side, 3), WHITE, np.uint8))
    rows = [sorted(heap, reverse=True) + [blank] * (PATCHES - len(heap)) for heap in heaps]
    fields = {layer: "pixels", f"{layer}_activations": "activation", f"{layer}_paths": "path", f"{layer}_boxes": "box"}
    return {key: np.array([[getattr(patch, name) for patch in row] for row in rows]) for key, name in fields.items()}
