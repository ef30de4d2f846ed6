"""Perceptual distances, LPIPS and DISTS, between images and between folders of them."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch
from torch import nn

from vggnet import images
from vggnet.errors import PictureError, VGGError, check_choice
from vggnet.images import Picture, PixelRange
from vggnet.nn.devices import find_device, refusing_oom
from vggnet.nn.losses.modules import DISTS, LPIPS
from vggnet.tasks.members import choose_pixel_range
from vggnet.weights import Floats, Source

METRICS: dict[str, type[LPIPS | DISTS]] = {"lpips": LPIPS, "dists": DISTS}
OOM_HINT = "use smaller images"


class Comparer:
    """Measures how different two images of the same size look. Each is anything that `images.read` takes.

    >>> cat = np.asarray(images.read("examples/cat.jpg", 64))
    >>> lpips = Comparer("lpips")
    >>> lpips(cat, cat), round(lpips(cat, cat[:, ::-1]), 2)
    (0.0, 0.46)
    """

    def __init__(
        self,
        metric: str = "lpips",
        *,
        model: Source | nn.Module = "vgg16",
        convention: str | None = None,
        device: str = "cpu",
        precision: str = "float32",
        pixel_range: PixelRange | None = None,
    ) -> None:
        self._device = find_device(device)
        loss_type = METRICS[check_choice("metric", metric, METRICS)]
        self._loss = loss_type(value_range=(0, 255), model=model, convention=convention)
        self._loss.net.precision = precision
        images.check_channels(self._loss.net.architecture)
        self.pixel_range = choose_pixel_range(self._loss.net, pixel_range)

    @refusing_oom(OOM_HINT)
    def __call__(self, first: Picture, second: Picture) -> float:
        """Return the distance, which is 0 for equal images."""
        return float(self._loss(*self._read(first, second)))

    @refusing_oom(OOM_HINT)
    def map(self, first: Picture, second: Picture) -> Floats:
        """Return an (H, W) map of where the images differ."""
        if not isinstance(self._loss, LPIPS):
            raise VGGError("only lpips has a map, since dists compares the statistics of whole images")
        distances: Floats = self._loss.map(*self._read(first, second))[0, 0].numpy(force=True)
        return distances

    def _read(self, first: Picture, second: Picture) -> list[torch.Tensor]:
        """Return both images as (1, 3, H, W), from 0 to 255."""
        a, b = (images.read_named(picture, pixel_range=self.pixel_range) for picture in (first, second))
        if a.size != b.size:
            raise PictureError(f"the images are {a.width}x{a.height} and {b.width}x{b.height}: resize one to match")
        return [torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1)[None].float() for image in (a, b)]


def pair_by_name(first: Path, second: Path) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Match the images of two folders by their paths: exactly, and then without extension and letter case.

    Return the pairs, and the images that have no match or more than one.
    """
    left, right = ({path.relative_to(folder): path for path in images.find([folder])} for folder in (first, second))
    pairs = [(left.pop(name), right.pop(name)) for name in left.keys() & right.keys()]
    left_stems, right_stems = _group_by_stem(left), _group_by_stem(right)
    for stem, names in left_stems.items():
        if len(names) == len(right_stems[stem]) == 1:
            pairs.append((left.pop(names[0]), right.pop(right_stems[stem][0])))
    return sorted(pairs), [*left.values(), *right.values()]


def _group_by_stem(names: Iterable[Path]) -> defaultdict[str, list[Path]]:
    groups = defaultdict(list)
    for name in names:
        groups[normalize("NFC", name.with_suffix("").as_posix()).casefold()].append(name)
    return groups
