"""Classification: from images to their most probable classes, or to the labels or numbers that a model predicts."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack, overload

import numpy as np

from vggnet import images
from vggnet.errors import check_whole
from vggnet.images import Picture
from vggnet.images.protocols import whole
from vggnet.tasks.answers import Answers, answers
from vggnet.tasks.ensemble import Ensemble, MemberViews
from vggnet.tasks.members import InferenceOptions, Models, shared_labels, shared_task
from vggnet.tasks.results import Results, collect, map_results
from vggnet.weights import Floats
from vggnet.weights.task import Outputs, Thresholds


class Classifier:
    """Predicts the most probable classes of images.

    Each is a `Prediction`. A multi-label model gives a `Tag` for each label instead, and a regression model an
    `Estimate` of each number. The classifier keeps a snapshot of the weights. `names` lists the classes, and
    `labels` has each one's `name` and `aliases`.

    - `model`: a pretrained name, a model file, a network, a torchvision VGG, or a list of those, whose probabilities
      are averaged. A name or file written as "vgg16@256,384" has its own scales.
    - `thresholds`: decision thresholds, such as `{"defect": 0.2}`, in place of those that the model stores.
    - `protocol`: which views of an image are averaged: "center", "ten-crop", "dense", "multi-crop" or
      "dense+multi-crop". The default is the model's own.
    - `scales`: the lengths to which the shorter side is resized. `mirror`: whether to add flipped views.
    - `device`: "cpu", a GPU such as "cuda", or "auto". `threads`: the number of CPU threads.
    - `precision`: "float32" or "fast", as for `freeze`.
    - `convention`: the preprocessing that another library's weights expect, as for `load`.
    - `pixel_range`: the values of black and white in 16-bit or float images.

    >>> Classifier("vgg16")("examples/cat.jpg", top=1)
    [Prediction(index=285, label='Egyptian cat', probability=0.598...)]
    """

    def __init__(
        self,
        model: Models | Ensemble = "vgg16",
        *,
        thresholds: Thresholds | None = None,
        **options: Unpack[InferenceOptions],
    ) -> None:
        self._ensemble = model if isinstance(model, Ensemble) else Ensemble(model, options)
        self.members = self._ensemble.members
        self.labels = shared_labels(self.members)
        self.names = [label.name for label in self.labels]
        self.task = shared_task(self.members, thresholds)

    # The kind of answer depends on the model's file, which a type checker cannot see.
    @overload
    def __call__(self, pictures: Picture, top: int = 5) -> list[Any]: ...
    @overload
    def __call__(self, pictures: Iterable[Picture], top: int = 5) -> list[list[Any]]: ...
    def __call__(self, pictures: Any, top: int = 5) -> Any:
        """Return an image's `top` classes, or a list for several images.

        An image is anything that `images.read` takes. One that cannot be read raises `PictureError`.
        """
        return collect(self.each(pictures, top), pictures)

    def each(self, pictures: Iterable[Picture], top: int = 5) -> Results[Answers]:
        """Yield each image with its classes or its error. Memory does not grow with the number of images."""
        check_whole("top", top, 1)
        return map_results(partial(answers, self.task, self.names, top=top), self.outputs(pictures))

    def outputs(self, pictures: Iterable[Picture]) -> Results[Outputs]:
        """Yield each image with all its outputs or its error. The outputs are (C,) probabilities or numbers."""
        return map_results(lambda image: mean_outputs(image.members), self._ensemble.pooled(images.several(pictures)))

    def score_map(self, picture: Picture, scale: int | None = None, member: int = 0) -> Floats:
        """Return (classes, h, w) logits for the whole image.

        `scale` is the shorter side, by default the model's first scale. `member` is the model's index in an ensemble.
        """
        check_whole("member", member, 0, len(self.members) - 1)
        chosen = self.members[member]
        scale = chosen.protocol.scales[0] if scale is None else scale
        check_whole("scale", scale, 1)
        image = images.read(picture, scale, pixel_range=chosen.protocol.pixel_range)
        views = [frame.cut(np.asarray(image)) for frame in whole(image.size)]
        return self._ensemble.activations(chosen, views, [chosen.layer])[chosen.layer][0, : len(self.labels)]


def mean_outputs(members: Iterable[MemberViews[Floats]]) -> Outputs:
    """Return an image's (C,) probabilities or numbers, from each view's scores. Members count equally."""
    mean: Outputs = np.mean([_member_outputs(views) for views in members], axis=0)
    return mean


def _member_outputs(views: MemberViews[Floats]) -> Outputs:
    """Average one member's views. Every method and scale counts the same, however many views it has."""
    model = views.member.model
    classes = slice(model.architecture.class_count)  # boxes may follow the scores
    if views.member.protocol.averages_scores:
        return model.task.outputs(views.means()[:, classes].mean(axis=0))
    mean: Outputs = np.mean([model.task.outputs(group[:, classes]).mean(axis=0) for group in views.stacked()], axis=0)
    return mean
