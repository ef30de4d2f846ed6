"""Perceptual distances, LPIPS and DISTS, between images and between folders of them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import torch
from PIL import Image
from torch import nn

from vggnet import images
from vggnet.errors import PictureError, VGGError, check_choice, check_whole
from vggnet.images import Picture, PixelRange
from vggnet.nn.devices import find_device, refusing_oom
from vggnet.nn.losses.modules import DISTS, LPIPS
from vggnet.tasks.members import choose_pixel_range
from vggnet.utils.text import first_few
from vggnet.weights import Floats, Source

METRICS: dict[str, type[LPIPS | DISTS]] = {"lpips": LPIPS, "dists": DISTS}
OOM_HINT = "use smaller images"
SUFFIX_START = re.compile(r"(?<=.)[-_. ]|(?<=\d)[^\W\d_]")
"""Where a suffix can start in a name, as in `0001_SwinIR` and `0001x4`."""


class Comparer:
    """Measures LPIPS or DISTS between two image files or arrays.

    Each image is anything that `images.read` takes, and both must have the same size. `metric` is "lpips" or "dists".
    `crop_border` pixels are first cut from each edge. A metric such as "dists@256" then shrinks both images to that
    shorter side, if theirs is longer, as the script of DISTS's authors does.

    `model` must be a copy of torchvision's VGG-16. The other arguments are as for `Classifier`.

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
        crop_border: int = 0,
    ) -> None:
        check_whole("crop_border", crop_border, 0)
        self._crop_border = crop_border
        metric, has_side, side = str(metric).partition("@")
        if has_side and not (side.isdecimal() and int(side)):
            raise VGGError(f"a shorter side in pixels comes after the @, as in dists@256, not {side!r}")
        self._max_side = int(side) if has_side else None
        self._device = find_device(device)
        loss_type = METRICS[check_choice("metric", metric, METRICS)]
        self._loss = loss_type(value_range=(0, 255), model=model, convention=convention)
        self._loss.net.precision = precision
        images.check_channels(self._loss.net.architecture)
        self.pixel_range = choose_pixel_range(self._loss.net, pixel_range)

    @refusing_oom(OOM_HINT)
    def __call__(self, first: Picture, second: Picture) -> float:
        """Return the distance. It is 0 for equal images."""
        return float(self._loss(*self._as_tensors(first, second)))

    @refusing_oom(OOM_HINT)
    def map(self, first: Picture, second: Picture) -> Floats:
        """Return an (H, W) map of the differences. Only LPIPS has one."""
        if not isinstance(self._loss, LPIPS):
            raise VGGError("only lpips has a map, since dists compares the statistics of whole images")
        distances: Floats = self._loss.map(*self._as_tensors(first, second))[0, 0].numpy(force=True)
        return distances

    def prepare(self, first: Picture, second: Picture) -> list[Image.Image]:
        """Return both images, cropped and resized. They are PIL images, exactly as compared."""
        pair = a, b = [images.read_named(picture, pixel_range=self.pixel_range) for picture in (first, second)]
        if a.size != b.size:
            raise PictureError(f"the images are {a.width}x{a.height} and {b.width}x{b.height}: resize one to match")
        if border := self._crop_border:
            if 2 * border >= min(a.size):
                raise PictureError(f"a border of {border} leaves nothing of {a.width}x{a.height} pixels")
            pair = [image.crop((border, border, a.width - border, a.height - border)) for image in pair]
        if self._max_side and min(pair[0].size) > self._max_side:
            pair = [images.rescale(image, self._max_side) for image in pair]
        return pair

    def _as_tensors(self, first: Picture, second: Picture) -> list[torch.Tensor]:
        """Return both images as (1, 3, H, W), from 0 to 255."""
        arrays = map(np.array, self.prepare(first, second))
        return [torch.from_numpy(pixels).to(self._device).permute(2, 0, 1)[None].float() for pixels in arrays]


class Pairing(NamedTuple):
    """The images of two folders, matched by name."""

    pairs: list[tuple[Path, Path]]
    unpaired: list[Path]
    """Those that have no match, or more than one."""
    found_suffix: str | None = None
    """The suffix by which one folder's names differ from the other's, if it was found and not given."""


def pair_by_name(first: Path, second: Path, suffixes: Sequence[str] = ()) -> Pairing:
    """Match the images of two folders by their paths: exactly, and then without extension and letter case.

    In a folder that has names with one of the `suffixes`, only those count, and they are matched without it. If no
    suffix is given and no name matches, it takes the one suffix that makes names match, and asks if several do.
    """
    left, right = ({path.relative_to(folder): path for path in images.find([folder])} for folder in (first, second))
    exact = [] if suffixes else [(left.pop(name), right.pop(name)) for name in left.keys() & right.keys()]
    left_stems, right_stems = _group_by_stem(left, suffixes), _group_by_stem(right, suffixes)
    if not (suffixes or exact or left_stems.keys() & right_stems.keys()):
        found = sorted({*_suffixes(left_stems, right_stems), *_suffixes(right_stems, left_stems)})
        if len(found) > 1:
            raise VGGError(f"the names differ by several suffixes ({first_few(found)}): choose one with --suffix")
        if found:
            pairs = pair_by_name(first, second, found).pairs
            paired = {path for pair in pairs for path in pair}
            return Pairing(pairs, [path for path in (*left.values(), *right.values()) if path not in paired], found[0])
    stems = [stem for stem, paths in left_stems.items() if len(paths) == len(right_stems.get(stem, ())) == 1]
    pairs = [(left_stems.pop(stem)[0], right_stems.pop(stem)[0]) for stem in stems]
    unpaired = [path for paths in (*left_stems.values(), *right_stems.values()) for path in paths]
    return Pairing(sorted(exact + pairs), unpaired)


def _group_by_stem(files: Mapping[Path, Path], suffixes: Sequence[str]) -> dict[str, list[Path]]:
    """Group files by their relative path without its extension. If any has a suffix, the others are left out."""
    endings = sorted(map(_folded, suffixes), key=len, reverse=True)
    plain, suffixed = defaultdict(list), defaultdict(list)
    for name, path in files.items():
        stem = _folded(name.with_suffix("").as_posix())
        if ending := next(filter(stem.endswith, endings), None):
            suffixed[stem.removesuffix(ending)].append(path)
        else:
            plain[stem].append(path)
    return dict(suffixed or plain)


def _suffixes(longer: Iterable[str], shorter: Collection[str]) -> Iterable[str]:
    """Yield, for each of the longer stems, the shortest suffix that it adds to one of the others."""
    for stem in longer:
        starts = [match.start() for match in SUFFIX_START.finditer(stem, stem.rfind("/") + 1)]
        if known := [start for start in starts if stem[:start] in shorter]:
            yield stem[known[-1] :]


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()
