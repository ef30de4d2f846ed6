"""Classification: from images to their most probable classes."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vggnet import images
from vggnet.errors import check_whole
from vggnet.images import Picture
from vggnet.images.protocols import whole
from vggnet.tasks.ensemble import Ensemble, ImageViews, MemberViews
from vggnet.tasks.members import InferenceOptions, Models, shared_labels
from vggnet.tasks.results import Results, collect, map_results
from vggnet.weights import Floats

Probabilities = NDArray[np.float64]


class Prediction(NamedTuple):
    """A class, and its probability for one image."""

    index: int  # type: ignore[assignment]
    label: str
    probability: float


class Classifier:
    """Predicts the most probable classes of images.

    `model` is a pretrained name, a model file, a network, a torchvision VGG, or a list of those, whose probabilities
    are averaged. The classifier keeps a snapshot of the weights. `options` are those of `InferenceOptions`, such as
    `protocol="dense"`.

    >>> Classifier("vgg16")("examples/cat.jpg", top=1)
    [Prediction(index=285, label='Egyptian cat', probability=0.598...)]
    """

    def __init__(self, model: Models | Ensemble = "vgg16", **options: Unpack[InferenceOptions]) -> None:
        self._ensemble = model if isinstance(model, Ensemble) else Ensemble(model, options)
        self.members = self._ensemble.members
        self.labels = shared_labels(self.members)

    @overload
    def __call__(self, pictures: Picture, top: int = 5) -> list[Prediction]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Iterable[Picture], top: int = 5) -> list[list[Prediction]]: ...
    def __call__(self, pictures: Any, top: int = 5) -> Any:
        """Return the `top` classes of an image, in any form that `images.read` takes; of several, a list."""
        return collect(self.each(pictures, top), pictures)

    def each(self, pictures: Iterable[Picture], top: int = 5) -> Results[list[Prediction]]:
        """Yield each image with its `top` classes, or with its error. Memory does not grow with their number."""
        check_whole("top", top, 1)
        return map_results(partial(self._predict, top=top), self._ensemble.pooled(images.several(pictures)))

    def score_map(self, picture: Picture, scale: int | None = None, member: int = 0) -> Floats:
        """Return one model's (classes, h, w) scores before softmax, for the whole image at `scale`, or its first."""
        check_whole("member", member, 0, len(self.members) - 1)
        chosen = self.members[member]
        scale = chosen.protocol.scales[0] if scale is None else scale
        check_whole("scale", scale, 1)
        image = images.read(picture, scale, pixel_range=chosen.protocol.pixel_range)
        views = [frame.cut(np.asarray(image)) for frame in whole(image.size)]
        return self._ensemble.activations(chosen, views, [chosen.layer])[chosen.layer][0, : len(self.labels)]

    def _predict(self, image: ImageViews[Floats], top: int) -> list[Prediction]:
        probabilities = mean_probabilities(image.members)
        return [Prediction(i, self.labels[i].name, float(probabilities[i])) for i in top_classes(probabilities, top)]


def mean_probabilities(members: Iterable[MemberViews[Floats]]) -> Probabilities:
    """Return the (classes,) probabilities of an image, from each view's (outputs,) scores. Members count equally."""
    mean: Probabilities = np.mean([_member_probabilities(views) for views in members], axis=0)
    return mean


def top_classes(probabilities: Probabilities, top: int) -> list[int]:
    """Return the indices of the most probable classes. Of equal ones, the lower index comes first."""
    indices: list[int] = np.argsort(-probabilities, kind="stable")[:top].tolist()
    return indices


def _member_probabilities(views: MemberViews[Floats]) -> Probabilities:
    """Average one member's views. Every method and scale counts the same, however many views it has."""
    class_count = views.member.model.architecture.class_count
    groups = [outputs[:, :class_count] for outputs in views.stacked()]  # boxes may follow the scores
    if views.member.protocol.averages_scores:
        return _softmax(np.mean([scores.mean(axis=0) for scores in groups], axis=0))
    mean: Probabilities = np.mean([_softmax(scores).mean(axis=0) for scores in groups], axis=0)
    return mean


def _softmax(scores: Floats) -> Probabilities:
    odds: Probabilities = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=float)
    odds /= odds.sum(axis=-1, keepdims=True)
    return odds
