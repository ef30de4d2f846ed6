"""The model that `show` looks inside, and the choice of its layers, channels and input."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vggnet import images
from vggnet.architecture import Architecture, Dropout, GlobalPool, Pool, Shape
from vggnet.datasets.labels import Classes, class_indices
from vggnet.errors import VGGError, check_whole
from vggnet.images import Picture, PixelRange
from vggnet.images.boxes import Size
from vggnet.images.geometry import covering_scale
from vggnet.images.protocols import Pixels, whole
from vggnet.tasks.backends import task_backend_for
from vggnet.utils.progress import Progress
from vggnet.weights import Floats, Label, Model
from vggnet.weights.model import as_labels


@dataclass(frozen=True)
class Subject:
    """A model without branches, and the settings that every view of it shares."""

    model: Model
    device: str
    threads: int
    pixel_range: PixelRange | None
    progress: Progress

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @cached_property
    def block_ends(self) -> list[str]:
        """Each block's last layer before it pools, such as relu3_3."""
        kept = (
            [layer.name for layer in block if not isinstance(layer, Pool | GlobalPool | Dropout)]
            for block in self.architecture.blocks
        )
        return [names[-1] for names in kept if names] or [self.architecture.names[0]]

    def layer_at(self, depth: float) -> str:
        """Return the end of the block at this share of the trunk's depth: relu3_3 at 0.6 in VGG-16."""
        return self.block_ends[max(1, round(depth * len(self.block_ends))) - 1]

    def deepest(self, layers: Iterable[str]) -> str:
        return max(layers, key=self.architecture.index)

    def channels(self, layer: str, channels: Sequence[int] | None, default_count: int) -> list[int]:
        """Return the channels that were asked for, which the layer must have, or else its first few."""
        count = self.architecture.shapes()[layer].channels
        if channels is None:
            return list(range(min(count, default_count)))
        for channel in channels:
            check_whole(f"a channel of {layer}", channel, 0, count - 1)
        return list(map(int, channels))

    def targets(
        self, layers: Sequence[str] | None, channels: Sequence[int] | None, classes: Classes | None
    ) -> tuple[Sequence[str] | None, Sequence[int] | None]:
        """Return the layers and channels, or those that stand for any `classes`."""
        if classes is None:
            return layers, channels
        scores = self.architecture.score_layer
        if channels is not None or list(layers or [scores]) != [scores]:
            raise VGGError(f"classes are the channels of {scores}: give either classes, or a layer and its channels")
        return [scores], class_indices(classes, self.labels)

    @cached_property
    def labels(self) -> tuple[Label, ...]:
        return self.model.labels or as_labels(range(self.architecture.class_count))

    def is_scores(self, layer: str) -> bool:
        return bool(self.architecture.head) and layer == self.architecture.score_layer

    def caption(self, layer: str, channel: int) -> str:
        """Return a channel's number, or the name of its class."""
        return self.labels[channel].name if self.is_scores(layer) and channel < len(self.labels) else str(channel)

    def read(self, picture: Picture, scale: int | None) -> tuple[Pixels, Size]:
        """Return the whole image with a shorter side of `scale`, or as large as in training, and its original size."""
        picture = images.rereadable(picture)
        _, height, width = self.architecture.input_shape
        image, size = images.read_sized(picture, scale or min(height, width), pixel_range=self.pixel_range)
        if scale is None and height != width:  # how far to rescale then depends on the image's own shape
            scale = covering_scale(size, (width, height), min(height, width))
            image = images.read(picture, scale, pixel_range=self.pixel_range)
        whole(image.size)  # refuses one that is too large or too thin
        return np.asarray(image), size

    def check_fits(self, sides: Sequence[int], layers: Iterable[str]) -> None:
        """Refuse a height and width that are too small for the layers."""
        shape = Shape(self.architecture.in_channels, *sides)
        try:
            self.architecture.check_input(shape, self.architecture.up_to(self.deepest(layers)))
        except VGGError as error:
            raise VGGError(f"{error}; use a larger scale") from error

    def runner(self, layers: Sequence[str]) -> Callable[[Pixels], dict[str, Floats]]:
        """Return a function from an image to the layers' (C, h, w) outputs. On a CPU it needs no PyTorch."""
        backend = task_backend_for(self.snapshot(layers), self.device, "float32")

        def run(pixels: Pixels) -> dict[str, Floats]:
            self.check_fits(pixels.shape[:2], layers)
            outputs = backend.activations([pixels], layers, self.threads)
            return {layer: self.finite(outputs[layer][0]) for layer in layers}

        return run

    def finite[Array: NDArray[Any]](self, values: Array) -> Array:
        """Return the values, unless they show that the model is broken."""
        if not np.isfinite(values).all():
            name = self.architecture.name
            raise VGGError(f"{name} gives values that are not finite: it is damaged, or its training diverged")
        return values

    def snapshot(self, layers: Iterable[str]) -> Model:
        """Return the model, without its head if the layers need none. It is not copied, since it serves one call."""
        images.check_channels(self.architecture)
        needs_head = self.architecture.up_to(self.deepest(layers))[-1] in self.architecture.head
        return (self.model if needs_head else self.model.trunk).snapshot(copy=False)
