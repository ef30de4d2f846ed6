"""Runs one or more models on a stream of images.

A *view* is one input to a network: a crop or the whole of a rescaled image, perhaps mirrored. Each model's protocol
says which views it gets. `Ensemble.map_views` reads a batch of images, cuts out their views, runs those of one size
together, and sorts the outputs back by image:

    ImageViews          one image
      MemberViews       one model's views of it, in a group for each of the protocol's methods and scales
        View            where the view lies, and a value: first its pixels, then the model's output
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np

from vggnet.errors import PictureError, VGGError, check_options
from vggnet.images import Picture, PixelRange, read_sized, rereadable
from vggnet.images.boxes import Frame, Size
from vggnet.images.protocols import Pixels
from vggnet.tasks.backends import is_cpu
from vggnet.tasks.members import InferenceOptions, LayerChoice, Member, Models, load_member
from vggnet.tasks.results import Results
from vggnet.utils.threads import in_parallel, prefetch, thread_count
from vggnet.weights import Floats

POOLINGS: dict[str, Callable[..., Any]] = {"mean": partial(np.mean, dtype=float), "max": np.max}  # float32 sums drift
MAX_BATCH_IMAGES = 64
MAX_BATCH_VALUES = 64 * 224 * 224 * 3
"""A few seconds' work, which bounds memory and keeps the progress bar moving."""

type ViewFn[T] = Callable[[Member, Sequence[Pixels]], Iterable[T]]
"""Runs a member on a batch of views of one size, and gives an output for each."""


class View[T](NamedTuple):
    """Where a view lies in its image, and its pixels or a model's output for them."""

    frame: Frame
    value: T


class MemberViews[T](NamedTuple):
    """One member's views of one image."""

    member: Member
    groups: list[list[View[T]]]
    """A group for each of the protocol's methods and, within a method, for each scale."""

    def flat(self) -> list[View[T]]:
        """Return the views of all groups."""
        return list(chain.from_iterable(self.groups))

    def map[U](self, function: Callable[[T], U]) -> MemberViews[U]:
        """Return the same views, with a function applied to each value in order."""
        groups = [[View(frame, function(value)) for frame, value in group] for group in self.groups]
        return MemberViews(self.member, groups)

    def stacked(self: MemberViews[Floats]) -> list[Floats]:
        """Return each group's (C,) values as one (views, C) array."""
        return [np.stack([view.value for view in group]) for group in self.groups]

    def means(self: MemberViews[Floats]) -> Floats:
        """Return the mean of each group's (C,) values, as (groups, C)."""
        return np.stack([group.mean(axis=0) for group in self.stacked()])


class ImageViews[T](NamedTuple):
    """Every member's views of one image."""

    size: Size
    """The width and height of the upright original."""
    members: list[MemberViews[T]]


class Ensemble:
    """Runs each of several models on the views that its protocol takes of each image.

    `layer` is the layer to read, by default the class scores. A model whose file names no protocol gets
    `default_protocol`. The weights are packed for the device at the first call.

    >>> ensemble = Ensemble("vgg16", {"scales": [32, 48], "protocol": "dense"}, layer="relu2_1")
    >>> ((_, image),) = ensemble.pooled(["examples/cat.jpg"])
    >>> image.size, [group.shape for group in image.members[0].stacked()]
    ((451, 300), [(2, 128), (2, 128)])
    """

    def __init__(
        self,
        models: Models,
        options: InferenceOptions,
        layer: LayerChoice = lambda architecture: architecture.score_layer,
        default_protocol: str = "center",
    ) -> None:
        check_options(options, InferenceOptions.__annotations__)
        self.threads = thread_count(options.get("threads"))
        sources = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
        if not sources:
            raise VGGError("give at least one model")
        self.members = [load_member(source, options, layer, default_protocol) for source in sources]
        self._on_cpu = is_cpu(options.get("device"))
        frames = (frame for member in self.members for frame in chain.from_iterable(_frames(member, (1, 1))))
        square_image_values = sum(3 * frame.width * frame.height for frame in frames)
        self._batch_size = max(1, min(MAX_BATCH_IMAGES, MAX_BATCH_VALUES // square_image_values))

    def pooled(self, pictures: Iterable[Picture], pool: str = "mean") -> Results[ImageViews[Floats]]:
        """Yield each image with a (C,) vector for every view: the member's layer, pooled over positions."""

        def run(member: Member, views: Sequence[Pixels]) -> Iterable[Floats]:
            vectors: Floats = POOLINGS[pool](self.activations(member, views, [member.layer])[member.layer], axis=(2, 3))
            return vectors.astype(np.float32)

        return self.map_views(run, pictures)

    def map_views[T](self, function: ViewFn[T], pictures: Iterable[Picture]) -> Results[ImageViews[T]]:
        """Yield each image with the function's output for every view. Only a batch of images is in memory at once."""
        reads = (partial(self._read_batch, batch) for batch in batched(pictures, self._batch_size, strict=False))
        # The cores decode the next batch while a GPU runs this one.
        for batch in (read() for read in reads) if self._on_cpu else prefetch(reads):
            readable = [image.members for _, image in batch if not isinstance(image, PictureError)]
            outputs = [_run_member(function, inputs) for inputs in zip(*readable, strict=True)]
            for picture, image in batch:
                if isinstance(image, PictureError):
                    yield picture, image
                else:
                    yield picture, ImageViews(image.size, [next(output) for output in outputs])

    def activations(self, member: Member, views: Sequence[Pixels], layers: Sequence[str]) -> dict[str, Floats]:
        """Return the layers' (N, C, h, w) outputs for N views of one size. The last layer's must be finite."""
        maps = member.backend.activations(views, layers, self.threads)
        if not np.isfinite(maps[layers[-1]]).all():
            raise VGGError(f"{member.name} gives values that are not finite: it is damaged, or its training diverged")
        return maps

    def _read_batch(self, pictures: Sequence[Picture]) -> list[tuple[Picture, ImageViews[Pixels] | PictureError]]:
        images = in_parallel([partial(self._read, picture) for picture in pictures], self.threads)
        return list(zip(pictures, images, strict=True))

    def _read(self, picture: Picture) -> ImageViews[Pixels] | PictureError:
        """Decode an image once for each scale, and cut out every member's views."""

        @cache
        def rescaled(scale: int, pixel_range: PixelRange | None) -> tuple[Pixels, Size]:
            image, size = read_sized(source, scale, pixel_range=pixel_range)
            return np.asarray(image), size

        def cut(frame: Frame, member: Member) -> View[Pixels]:
            pixels, _ = rescaled(min(frame.size), member.protocol.pixel_range)
            return View(frame, frame.cut(pixels).copy())  # a copy lets the rest of a long image be freed

        try:
            source = rereadable(picture)
            protocol = self.members[0].protocol
            _, size = rescaled(protocol.scales[0], protocol.pixel_range)
            views = [
                MemberViews(member, [[cut(frame, member) for frame in group] for group in _frames(member, size)])
                for member in self.members
            ]
            return ImageViews(size, views)
        except PictureError as error:
            return type(error)(*error.args)  # without its traceback, which holds the pixels


def _frames(member: Member, size: Size) -> list[list[Frame]]:
    architecture = member.model.architecture
    return member.protocol.frames(size, architecture.size, architecture.image_width)


def _run_member[T](function: ViewFn[T], images: Sequence[MemberViews[Pixels]]) -> Iterator[MemberViews[T]]:
    """Yield one member's outputs for each image. Views of one size run together, whichever image they come from."""

    def run(views: list[Pixels]) -> Iterator[T]:
        for batch in batched(views, max(1, MAX_BATCH_VALUES // views[0].size), strict=False):
            yield from function(images[0].member, batch)

    by_shape = defaultdict(list)
    for image in images:
        for _, pixels in image.flat():
            by_shape[pixels.shape].append(pixels)
    outputs = {shape: run(views) for shape, views in by_shape.items()}
    for image in images:  # in the same order, so each view gets its own output
        yield image.map(lambda pixels: next(outputs[pixels.shape]))
