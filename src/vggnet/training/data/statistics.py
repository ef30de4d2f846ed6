"""One pass over the images before training, to find those that cannot be used and to measure the rest."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vggnet.errors import PictureError
from vggnet.images import UnknownRangeError
from vggnet.images.protocols import MAX_DENSE_ASPECT, Pixels
from vggnet.training.data.dataset import TrainingData
from vggnet.training.data.reader import ImageReader
from vggnet.training.distributed import ProcessGroup
from vggnet.utils.progress import Progress
from vggnet.weights import Convention

READ_BATCH = 64
SAMPLED_SIDE = 32
"""Colours are measured on a grid of about this many pixels a side."""
MIN_STD = 0.01


@dataclass(frozen=True)
class DatasetStats:
    """What the pass has found. Checkpoints store these fields by name."""

    unreadable: dict[str, str]
    """The cause, by the image's name within the data folder."""
    usual_side: int
    """The median of the training images' shorter sides."""
    mean: list[float]
    covariance: list[list[float]]
    """(3, 3). Like `mean`, it is that of the training images' RGB in [0, 1]."""
    copies: list[list[str]] = field(default_factory=list)
    """The names of the images in each set of identical ones."""

    @property
    def convention(self) -> Convention:
        """The normalisation that gives each channel a mean of 0 and a variance of 1."""
        std = np.sqrt(np.diag(self.covariance).clip(MIN_STD**2))
        return Convention(tuple(self.mean), tuple(std.tolist()))


class ImageSample(NamedTuple):
    """One image's shorter side, (N, 3) of its colours, and a hash of all its pixels."""

    shorter_side: int
    colours: Pixels
    digest: bytes


def measure_dataset(data: TrainingData, reader: ImageReader, group: ProcessGroup, progress: Progress) -> DatasetStats:
    """Decode every image, with a share for each process. Sums are whole numbers, so their order changes nothing."""
    used = [example.path for example in data.train + data.val]
    paths = group.shard([*used, *data.test])
    train_count, used_count = len(group.shard(data.train)), len(group.shard(used))
    parts = batched(paths, READ_BATCH, strict=False)
    samples = chain.from_iterable(reader.map(partial(_sample_image, data, reader), part) for part in parts)
    unreadable, digests = {}, {}
    sides = Counter[int]()
    moments = np.zeros((4, 4))
    range_error = None
    try:
        for index, sample in enumerate(progress(samples, total=len(paths), unit=" images")):
            name = data.relative_name(paths[index])
            if not isinstance(sample, ImageSample):
                if index >= used_count:  # a test image's fault is for `evaluate` to report
                    continue
                if isinstance(sample, UnknownRangeError):  # the image is sound, so leaving it out would lose data
                    raise UnknownRangeError(f"{paths[index]}: {sample}")
                unreadable[name] = str(sample)
                continue
            digests[name] = sample.digest
            if index < train_count:
                sides[sample.shorter_side] += 1
                moments += _moments(sample.colours)
    except UnknownRangeError as error:
        range_error = error
    if range_error := next(filter(None, group.all_gather(range_error)), None):  # every process stops, whichever met it
        raise range_error

    unreadable = dict(sorted(item for share in group.all_gather(unreadable) for item in share.items()))
    sides = sum(group.all_gather(sides), Counter[int]())
    moments = np.sum(group.all_gather(moments), axis=0)
    moments /= max(1, moments[3, 3])
    mean = moments[3, :3] / 255
    covariance = moments[:3, :3] / 255**2 - np.outer(mean, mean)
    usual_side = median_low(list(sides.elements()) or [0])
    return DatasetStats(unreadable, usual_side, mean.tolist(), covariance.tolist(), _copies(group.all_gather(digests)))


def _copies(shares: list[dict[str, bytes]]) -> list[list[str]]:
    """Return each set of names that have the same hash."""
    names = defaultdict(list)
    for name, digest in sorted(item for share in shares for item in share.items()):
        names[digest].append(name)
    return [same for same in names.values() if len(same) > 1]


def _sample_image(data: TrainingData, reader: ImageReader, path: Path) -> ImageSample | PictureError | str:
    """Return a sample of the image, or the reason why it cannot be trained on."""
    try:
        pixels, (width, height) = reader.read(path)
    except PictureError as error:
        return error
    if path in data.annotations and (flaw := data.annotations[path].flaw((width, height))):
        return flaw
    if max(height, width) > MAX_DENSE_ASPECT * min(height, width):
        return f"too thin to train on: one side is more than {MAX_DENSE_ASPECT} times the other"
    grid = pixels[:: max(1, height // SAMPLED_SIDE), :: max(1, width // SAMPLED_SIDE)]
    digest = hashlib.sha256(np.ascontiguousarray(pixels)).digest()
    return ImageSample(min(height, width), grid.reshape(-1, 3).copy(), digest)


def _moments(colours: Pixels) -> NDArray[np.float64]:
    """Return the (4, 4) sums of products of R, G, B and 1."""
    columns = np.ones((len(colours), 4))
    columns[:, :3] = colours
    return columns.T @ columns
