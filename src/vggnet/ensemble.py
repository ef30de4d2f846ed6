"""Shows pictures to one or more models, each by its own protocol, and collects what a layer makes of every view."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypedDict

import numpy as np

from vggnet import images
from vggnet.architecture.stack import smallest_input
from vggnet.engine import Engine
from vggnet.errors import PictureError, VGGError, check_options
from vggnet.images import Picture
from vggnet.protocols import Pixels, Protocol
from vggnet.threads import in_parallel, thread_count
from vggnet.weights import Floats, Model, Source, open_model

Models = Source | Sequence[Source]
"""Names or files. One written as `vgg16@256,384` has its own scales."""
Pooling = Callable[..., Any]
Views = list[list[Pixels]]
"""What one model sees of one picture: for each of the protocol's methods and each scale in turn, a list of views."""
Outputs = list[Floats]
"""What it makes of them: in the same order, a (views, channels) array for each list."""

POOLINGS: dict[str, Pooling] = {"mean": partial(np.mean, dtype=float), "max": np.max}  # float32 sums would drift
MOST_PICTURES_AT_ONCE = 64
VALUES_AT_ONCE = 64 * 224 * 224 * 3
"""A few seconds' work, which bounds memory and keeps progress moving."""


class Viewing(TypedDict, total=False):
    """How pictures are shown. What is left out, or None, follows the protocol, and that follows the model's file."""

    protocol: str | None
    scales: int | Sequence[int] | None
    mirror: bool | None
    threads: int | None


class Member(NamedTuple):
    name: str
    engine: Engine
    protocol: Protocol
    layer: str


class Ensemble:
    def __init__(self, models: Models, viewing: Viewing, layer: str | None = None) -> None:
        """With no `layer`, each model gives its class scores."""
        check_options(viewing, Viewing.__annotations__)
        self.threads = thread_count(viewing.get("threads"))
        sources = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
        if not sources:
            raise VGGError("give at least one model")
        self.members = [_member(source, viewing, layer) for source in sources]
        square = self._cut(lambda scale: np.zeros((scale, scale, 3), np.uint8))
        values = sum(view.size for views in square for group in views for view in group)
        self._batch = max(1, min(MOST_PICTURES_AT_ONCE, VALUES_AT_ONCE // values))

    def each(
        self, pictures: Iterable[Picture], pool: Pooling = POOLINGS["mean"]
    ) -> Iterator[tuple[Picture, list[Outputs] | PictureError]]:
        """Each picture with every member's outputs, pooled over positions, or with what is wrong with it."""
        remaining = iter(pictures)
        while batch := list(islice(remaining, self._batch)):
            cuts = in_parallel([partial(self._read, picture) for picture in batch], self.threads)
            good = [cut for cut in cuts if not isinstance(cut, PictureError)]
            outputs = [self._run(member, [cut[i] for cut in good], pool) for i, member in enumerate(self.members)]
            for picture, cut in zip(batch, cuts, strict=True):
                yield picture, cut if isinstance(cut, PictureError) else list(map(next, outputs))

    def maps(self, member: Member, views: Sequence[Pixels]) -> Floats:
        """The member's layer as (views, channels, h, w), for views of one size."""
        x = np.stack(views, dtype=np.float32).transpose(0, 3, 1, 2)
        x /= 255
        maps = member.engine.activations(x, [member.layer], threads=self.threads)[member.layer]
        if not np.isfinite(maps).all():
            raise VGGError(f"{member.name} gives values that are not finite: it is damaged, or its training diverged")
        return maps

    def _read(self, picture: Picture) -> list[Views] | PictureError:
        try:
            return self._cut(cache(lambda scale: np.asarray(images.read(picture, scale))))
        except PictureError as error:
            return PictureError(*error.args)  # without its traceback, which holds the pixels

    def _cut(self, rescaled: Callable[[int], Pixels]) -> list[Views]:
        return [member.protocol.views(rescaled, member.engine.architecture.size) for member in self.members]

    def _run(self, member: Member, pictures: list[Views], pool: Pooling) -> Iterator[Outputs]:
        """Views of one size go through the engine together, whichever picture they are of."""
        by_size = defaultdict(list)
        for view in (view for views in pictures for group in views for view in group):
            by_size[view.shape].append(view)
        rows = {size: self._pooled(member, views, pool) for size, views in by_size.items()}
        for views in pictures:
            yield [np.stack([next(rows[view.shape]) for view in group]) for group in views]

    def _pooled(self, member: Member, views: list[Pixels], pool: Pooling) -> Iterator[Floats]:
        step = max(1, VALUES_AT_ONCE // views[0].size)
        for start in range(0, len(views), step):
            yield from pool(self.maps(member, views[start : start + step]), axis=(2, 3)).astype(np.float32)


def _member(source: Source, viewing: Viewing, layer: str | None) -> Member:
    if isinstance(source, str) and (own := re.fullmatch(r"(.+)@(\d+(?:,\d+)*)", source)):
        source, viewing = own[1], viewing | {"scales": [int(scale) for scale in own[2].split(",")]}
    model = open_model(source)
    architecture, protocol = model.architecture, _protocol(model, viewing)
    layer = architecture.score_layer if layer is None else layer
    layers = architecture.layers[: architecture.index(layer) + 1]
    least = smallest_input(layers) if protocol.name == "dense" else architecture.size
    if min(protocol.scales) < least:
        raise VGGError(f"a scale of {min(protocol.scales)} is too small: {source} needs at least {least} here")
    return Member(
        os.fspath(source), Engine(model.trunk if layers[-1] in architecture.trunk_layers else model), protocol, layer
    )


def _protocol(model: Model, viewing: Viewing) -> Protocol:
    protocol = model.protocol or Protocol.named("center", model.architecture.size)
    if name := viewing.get("protocol"):
        protocol = replace(Protocol.named(name, model.architecture.size), averages_scores=protocol.averages_scores)
    if (scales := viewing.get("scales")) is not None:
        protocol = replace(protocol, scales=tuple(np.ravel(scales).tolist()))
    if (mirror := viewing.get("mirror")) is not None:
        protocol = replace(protocol, mirror=mirror)
    return protocol


def name_of(picture: Picture, position: int) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else f"picture {position}"


def named_error(error: PictureError, picture: Picture, position: int) -> PictureError:
    return PictureError(f"{name_of(picture, position)}: {error}")
