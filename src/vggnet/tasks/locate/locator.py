"""Localisation: from images to their most probable classes, each with a box."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from threading import Lock
from typing import Any, NamedTuple, Unpack, overload

import numpy as np
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from vggnet import images
from vggnet.datasets.labels import Classes, class_indices
from vggnet.errors import VGGError, check_choice, check_whole
from vggnet.images import Picture
from vggnet.images.boxes import Box, Size
from vggnet.images.geometry import covering_scale
from vggnet.images.protocols import Pixels, whole
from vggnet.tasks.answers import top_classes
from vggnet.tasks.classify import mean_outputs
from vggnet.tasks.ensemble import Ensemble, ImageViews, MemberViews, View
from vggnet.tasks.locate.heat import (
    HEAT_METHODS,
    Evidence,
    LayerMaps,
    box_from_heat,
    heat_maps,
    stitch,
    stretch_to_unit,
)
from vggnet.tasks.locate.regression import regressed_box
from vggnet.tasks.members import InferenceOptions, Member, Models, shared_labels, shared_task
from vggnet.tasks.results import Results, collect, map_results
from vggnet.weights import Floats
from vggnet.weights.task import Outputs

GRID_SIDE, MAX_GRID_SIDE = 64, 1024
"""The shorter side of the grid on which evidence is gathered, and the limit on its longer side."""


class Located(NamedTuple):
    """A class, with its probability and its box in one image."""

    index: int  # type: ignore[assignment]
    label: str
    probability: float
    box: Box
    """In the pixels of the upright original."""


class ScoredImage(NamedTuple):
    """An image that has been through the networks."""

    size: Size
    probabilities: Outputs
    locate: Callable[[Sequence[int]], list[Located]]
    """Gives the boxes of any classes, by index, without running the networks again."""


class Locator:
    """Predicts the classes of images, with a bounding box for each.

    It takes the same models and options as `Classifier`, but by default runs on whole images. Each result has an
    `index`, a `label`, a `probability` and a `box` in the pixels of the upright original.

    Boxes come from the models that predict them or, if none does, from each class's heat map. Classes come from the
    models without boxes, or from all if there are none. Regression models and models with non-square inputs are
    refused.

    >>> (best,) = Locator("vgg16")("examples/cat.jpg", top=1)
    >>> best.label, round(best.probability, 2), best.box
    ('Egyptian cat', 0.76, Box(xmin=0.0, ymin=0.0, xmax=404.0, ymax=300.0))
    """

    def __init__(self, model: Models | Ensemble = "vgg16", **options: Unpack[InferenceOptions]) -> None:
        self._ensemble = model if isinstance(model, Ensemble) else Ensemble(model, options, default_protocol="dense")
        self.members = self._ensemble.members
        for member in self.members:
            member.model.architecture.check_square("locating")
        self.labels = shared_labels(self.members)
        if self.members[0].model.task.name == "regress":
            raise VGGError(f"{self.members[0].name} predicts numbers, so it has no class to locate: use vgg classify")
        predicts_boxes = any(member.predicts_boxes for member in self.members)
        self._evidence = {} if predicts_boxes else {member: Evidence(member.model) for member in self.members}

    @overload
    def __call__(self, pictures: Picture, top: int = 5, classes: Classes = ()) -> list[Located]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Iterable[Picture], top: int = 5, classes: Classes = ()) -> list[list[Located]]: ...
    def __call__(self, pictures: Any, top: int = 5, classes: Classes = ()) -> Any:
        """Return an image's `top` classes, or the given `classes`, with boxes. Several images give a list."""
        return collect(self.each(pictures, top, classes), pictures)

    def each(self, pictures: Iterable[Picture], top: int = 5, classes: Classes = ()) -> Results[list[Located]]:
        """Yield each image with its boxes or its error. Memory does not grow with the number of images."""
        check_whole("top", top, 1)
        indices = self.indices(classes)
        ranked = partial(top_classes, shared_task(self.members), [label.name for label in self.labels], top=top)
        return map_results(
            lambda image: image.locate(indices or ranked(image.probabilities)), self.score_each(pictures)
        )

    def score_each(self, pictures: Iterable[Picture]) -> Results[ScoredImage]:
        """Yield each image with its probabilities, for a caller that then chooses which classes to locate."""
        return map_results(self._score, self._ensemble.map_views(self._run, images.several(pictures)))

    def heat(self, picture: Picture, classes: Classes, method: str = "grad-cam", layer: str | None = None) -> Floats:
        """Return (classes, H, W) heat maps from 0 to 1.

        They are the first model's, for the whole image at its first scale. `method` is "grad-cam", "layer-cam" or
        "evidence". `layer` is by default the trunk's last before it pools.
        """
        method = check_choice("heat map", method, HEAT_METHODS)
        if not (indices := self.indices(classes)):
            raise VGGError("name at least one class for a heat map")
        return image_heat(self._ensemble, picture, indices, method, layer)

    def indices(self, classes: Classes) -> list[int]:
        """Return the indices of classes that are given by name or by index."""
        return class_indices(classes, self.labels)

    def _run(self, member: Member, views: Sequence[Pixels]) -> Iterator[LayerMaps]:
        """Return each view's score map, and the outputs of any other layers that its boxes need."""
        evidence_layers = self._evidence[member].layers if self._evidence else []
        maps = self._ensemble.activations(member, views, [*evidence_layers, member.layer])
        return ({name: maps[name][index] for name in maps} for index in range(len(views)))

    def _score(self, image: ImageViews[LayerMaps]) -> ScoredImage:
        classifiers = [views for views in image.members if not views.member.predicts_boxes] or image.members
        probabilities = mean_outputs(map(_mean_scores, classifiers))
        return ScoredImage(image.size, probabilities, partial(self._locate, image, probabilities))

    def _locate(self, image: ImageViews[LayerMaps], probabilities: Outputs, classes: Sequence[int]) -> list[Located]:
        if self._evidence:
            width, height = (min(MAX_GRID_SIDE, side * GRID_SIDE // min(image.size)) for side in image.size)
            grid = width, height
            with _one_blas_thread:
                maps = [self._evidence[views.member].maps(views.flat(), classes, grid) for views in image.members]
            boxes = [box_from_heat(heat, image.size) for heat in np.mean(maps, axis=0)]
        else:
            regressors = [views for views in image.members if views.member.predicts_boxes]
            networks = [(views.member.model.architecture, views.flat()) for views in regressors]
            boxes = [regressed_box(networks, index, image.size) for index in classes]
        return [
            Located(index, self.labels[index].name, float(probabilities[index]), Box(*box.round(1).tolist()))
            for index, box in zip(classes, boxes, strict=True)
        ]


def image_heat(
    ensemble: Ensemble, picture: Picture, outputs: Sequence[int], method: str = "grad-cam", layer: str | None = None
) -> Floats:
    """Do as `Locator.heat`, for these outputs of a model of any task."""
    member = ensemble.members[0]
    architecture, scale = member.model.architecture, member.protocol.scales[0]
    layer = layer or architecture.feature_layer
    read = partial(images.read_sized, images.rereadable(picture), pixel_range=member.protocol.pixel_range)
    image, size = read(scale)
    if architecture.image_width:  # an oblong input may need a larger image
        image, _ = read(covering_scale(size, (architecture.image_width, architecture.size), scale))
    (frame,) = whole(image.size)
    with _one_blas_thread:
        view = View(frame, heat_maps(member, np.asarray(image), outputs, layer, method, ensemble.threads))
        return stretch_to_unit(stitch(architecture, layer, [view], image.size)).astype(np.float32)


def _mean_scores(views: MemberViews[LayerMaps]) -> MemberViews[Floats]:
    return views.map(lambda maps: maps[views.member.layer].mean(axis=(1, 2)))


class _BlasLimit:
    """Holds BLAS to one thread within a `with` block. No other code in the tasks changes process-wide state.

    The matrix products of heat maps are small. On BLAS's own threads they would ignore `threads`, and spin beside the
    engine's. The limit applies to the whole process, so the first thread to enter sets it and the last to leave
    restores the old setting. Meanwhile the program's other threads get one BLAS thread too.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._users = 0

    @cached_property
    def _controller(self) -> Any:
        return ThreadpoolController()  # which searches the loaded libraries, so it is made once

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limits = self._controller.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limits.restore_original_limits()


_one_blas_thread = _BlasLimit()
