"""Makes batches. Each follows from the seed and the step alone, so there is no random state to save or share."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import batched
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vggnet.architecture import Architecture, BranchedConv
from vggnet.datasets import Example
from vggnet.errors import PictureError
from vggnet.images import boxes
from vggnet.images.boxes import Coordinates
from vggnet.images.channels import LUMA, with_channels
from vggnet.images.protocols import Pixels, centre
from vggnet.training.context import RunContext
from vggnet.training.data.augment import Augmentation, RandomCrop, augmented_crop, crop_pixels, cutmix
from vggnet.training.data.reader import LostImageError
from vggnet.weights import Floats

MAX_ACTIVATION_BYTES = 2**32
MAX_MICRO_BATCH = 256
CENTRE_STD = 0.2
"""How far from an object's centre positions are assigned to it: a standard deviation, as a fraction of its sides."""
MIN_OBJECT_SIDE = 1 / 7
"""As a fraction of a crop. A smaller object counts as this large, so that it does not fall between positions."""
FLIP_STREAM, ORDER_STREAM, AUGMENT_STREAM, DROPOUT_STREAM = range(4)
"""Keys that keep a stage's random streams apart."""

type CropRequest = tuple[Example, RandomCrop | int]
"""An example with its random crop, or with the scale of its centre crop."""


class MicroBatch(NamedTuple):
    """The crops of one forward pass, on the CPU."""

    pixels: Tensor
    """(N, H, W, C) bytes, which reach a GPU four times sooner than floats."""
    colour_shifts: Tensor
    """(N, C)."""
    targets: Tensor
    """(N, outputs): each class's share of an image, flags or numbers. For boxes, (N, positions, 6): `box_targets`."""

    def images(self, device: torch.device) -> Tensor:
        """Return the network's (N, C, H, W) input, stored channels last, which every convolution then keeps."""
        x = self.pixels.to(device).float().div_(255).add_(self.colour_shifts.to(device)[:, None, None])
        return x.permute(0, 3, 1, 2)


class BatchLoader:
    """Loads this process's share of one stage's batches. Stages are counted from 1."""

    def __init__(self, context: RunContext, stage_number: int, architecture: Architecture) -> None:
        recipe = context.recipe
        self.seed = recipe.seed, stage_number
        self._context = context
        self._channels = architecture.in_channels
        self._stage = recipe.stages[stage_number - 1]
        self._micro_batch_size = recipe.micro_batch or _default_micro_batch_size(architecture)
        self._augmentation = Augmentation(recipe, architecture.size, self._stage.scales, context.stats.covariance)
        self._balanced_order = None
        if context.balances and np.ptp(context.data.counts(context.data.train)):
            classes = np.array([context.data.class_indices[label] for _, label in context.data.train])
            self._balanced_order = lru_cache(maxsize=1)(partial(balanced_order, self.seed, classes))
        score_map = architecture.shapes()[architecture.score_layer]
        self._centres = boxes.centres(architecture.layers, score_map.height, score_map.width).reshape(-1, 2)

    def training_batch(self, step: int) -> list[MicroBatch]:
        """Return this process's micro-batches of the step's augmented batch."""
        recipe, examples = self._context.recipe, self._context.data.train
        epoch, batch_index = divmod(step, len(examples) // recipe.batch)
        order, mirrored = _shuffle(self.seed, len(examples), epoch)
        if self._balanced_order:
            order = self._balanced_order(epoch)
        chosen = order[batch_index * recipe.batch : (batch_index + 1) * recipe.batch]
        generator = np.random.default_rng([*self.seed, AUGMENT_STREAM, step])
        crops = self._augmentation.draw_crops(generator, mirrored[chosen] & recipe.flip)
        shifts = self._augmentation.draw_colour_shifts(generator, recipe.batch)
        strip_widths = generator.integers(self._augmentation.size // 2, size=recipe.batch, endpoint=True)

        micro_batches = []
        for indices in self._micro_batch_indices():
            micro_batch = self._load([(examples[chosen[i]], crops[i]) for i in indices], shifts[indices])
            if recipe.cutmix:
                cutmix(micro_batch.pixels.numpy(), micro_batch.targets.numpy(), strip_widths[indices[::2]].tolist())
            micro_batches.append(micro_batch)
        return micro_batches

    def centre_crops(self, examples: Sequence[Example]) -> list[Callable[[], MicroBatch]]:
        """Return calls that each load a micro-batch of centre crops, for this process's share of the examples."""
        requests = [(example, self._stage.test_scale) for example in self._context.group.shard(examples)]
        parts = batched(requests, self._micro_batch_size, strict=False)
        return [partial(self._load, part, np.zeros((len(part), 3), np.float32)) for part in parts]

    def _micro_batch_indices(self) -> list[range]:
        """Return the indices into a batch of each of this process's micro-batches. Every process gets as many.

        CutMix's pairs are never parted, so the split changes nothing.
        """
        recipe, group = self._context.recipe, self._context.group
        starts = np.arange(0, recipe.batch, recipe.mix_size)
        max_starts = max(1, self._micro_batch_size // recipe.mix_size)
        count = min(ceil(len(starts) / group.size / max_starts), len(starts) // group.size)
        parts = group.shard(np.array_split(starts, count * group.size))
        return [range(part[0], min(recipe.batch, part[-1] + recipe.mix_size)) for part in parts]

    def _load(self, requests: Sequence[CropRequest], colour_shifts: Floats) -> MicroBatch:
        pixels, targets = map(np.stack, zip(*self._context.reader.map(self._load_crop, requests), strict=True))
        if self._channels == 1:
            colour_shifts = colour_shifts @ np.array(LUMA, np.float32)[:, None]
        return MicroBatch(*map(torch.from_numpy, (pixels, colour_shifts, targets)))

    def _load_crop(self, request: CropRequest) -> tuple[Pixels, Floats]:
        """Return one crop's pixels and targets."""
        example, crop = request
        data, reader, size = self._context.data, self._context.reader, self._augmentation.size
        try:
            if isinstance(crop, int):
                pixels, original_size = reader.read(example.path, crop)
            else:
                pixels, original_size = reader.read_transformed(example.path, crop.scale)
        except PictureError as error:
            raise LostImageError.of(example.path, error) from error
        rescaled = pixels.shape[1], pixels.shape[0]
        if isinstance(crop, int):
            (frame,) = centre(rescaled, size)
            pixels = crop_pixels(pixels, frame)
        else:
            frame = self._augmentation.frame(crop, rescaled)
            pixels = augmented_crop(pixels, frame, crop)
        if annotation := data.annotations.get(example.path):
            classes = [data.class_indices[name] for name in annotation.labels]
            targets = box_targets(frame.into(annotation.boxes, original_size), classes, self._centres, size)
        else:
            targets = data.training_targets([example])[0]
        return with_channels(pixels, self._channels), targets


def _default_micro_batch_size(architecture: Architecture) -> int:
    """Return the power of two whose activations fit a fixed budget. It affects batch norm, so no machine sets it."""
    image_bytes = 0
    for layer, shape in zip(architecture.layers, architecture.shapes().values(), strict=True):
        maps = 2 if isinstance(layer, BranchedConv) else 1
        image_bytes += 4 * maps * prod(shape)
    images = max(1, MAX_ACTIVATION_BYTES // image_bytes)
    return min(MAX_MICRO_BATCH, 2 ** (images.bit_length() - 1))


@lru_cache(maxsize=1)
def _shuffle(seed: tuple[int, ...], count: int, epoch: int) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the epoch's order, and which images it mirrors.

    An image's first flip is random and then it alternates, which shows a short run more distinct views.
    """
    first_flips = np.random.default_rng([*seed, FLIP_STREAM]).integers(2, size=count)
    return np.random.default_rng([*seed, ORDER_STREAM, epoch]).permutation(count), (first_flips + epoch) % 2 == 1


def balanced_order(seed: tuple[int, ...], classes: NDArray[np.intp], epoch: int) -> NDArray[np.intp]:
    """Return an epoch's order in which every class comes equally often. An image repeats only after all its class's.

    >>> np.bincount(balanced_order((0,), np.array([0, 0, 0, 0, 0, 1]), epoch=0)).tolist()[-1]
    3
    """
    generator = np.random.default_rng([*seed, ORDER_STREAM, epoch])
    by_class = np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1])
    quota = ceil(len(classes) / len(by_class))
    drawn = np.concatenate([np.resize(generator.permutation(members), quota) for members in by_class])
    return generator.permutation(drawn)[: len(classes)]


def box_targets(objects: Coordinates, classes: Sequence[int], centres: Coordinates, side: int) -> Floats:
    """Assign one of a crop's (objects, 4) boxes to each position of the score map, whose `centres` are (positions, 2).

    Returns (positions, 6): the object's class, the position's weight in the loss, and the encoded box.

    A position takes the object in whose middle it lies most, and one that the crop cuts off counts for less. A crop
    that misses them all teaches nothing. The paper's head has one position.
    """
    visible = boxes.area(objects.clip(0, side)) / boxes.area(objects)
    offsets = (centres[:, None] - boxes.middles(objects)) / boxes.sides(objects).clip(min=MIN_OBJECT_SIDE * side)
    affinity = np.log(visible + 1e-6) - (offsets**2).sum(axis=2) / (2 * CENTRE_STD**2)
    assigned = affinity.argmax(axis=1)
    weights = np.exp(affinity.max(axis=1) - affinity.max())
    weights *= 1 / weights.sum() if visible.any() else 0
    columns = np.take(classes, assigned), weights, boxes.encode(objects[assigned], centres, side)
    return np.column_stack(columns).astype(np.float32)
