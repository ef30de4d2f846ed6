"""The linear probe: fits a new output layer to fixed features, before the other layers train and again afterwards.

A random output layer would spoil the trained layers with its first gradients (Kumar et al., arXiv 2202.10054). And one
that has trained on crops, under dropout, fits the whole and clean images of a test less well than it could.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vggnet.datasets import Example
from vggnet.nn.freeze import freeze
from vggnet.nn.network import Network
from vggnet.tasks.ensemble import Ensemble
from vggnet.training.calibration import Calibration
from vggnet.training.context import RunContext
from vggnet.training.data.batches import BatchLoader
from vggnet.training.data.dataset import TrainingData
from vggnet.training.data.splits import group_by_class
from vggnet.training.distributed import ProcessGroup
from vggnet.utils.progress import Progress
from vggnet.utils.threads import prefetch

IMAGES, REFIT_IMAGES = 1000, 5000
MIN_IMAGES_PER_CLASS = 5
FOLDS = 10
ENOUGH_SCORED = 500
"""Further folds are fitted only until this many images have a score."""
PENALTY = 0.1
"""That of the logistic regression, for features whose variances add up to 1."""
REFIT_PENALTY = 1.0
"""Tuned features tell their own training images apart too easily, so their classes get a stronger one."""
RIDGE_PENALTIES = np.logspace(-2, 3, 11)
ABSENT_SCORE = -10.0
"""The score of a class or a label of which the probe sees no image."""

type Matrix = NDArray[np.float64]
type Fit = Callable[[Matrix, Matrix], tuple[Matrix, Matrix]]
"""Takes (N, D) features and (N, C) targets, and gives a (C, D) weight and a (C,) bias."""


class Span:
    """(N, D) features in a basis of their span, where a penalised fit lies. That is much quicker for few images."""

    def __init__(self, features: Matrix) -> None:
        self._features = self._coordinates = features
        self._mixtures: Matrix | None = None
        """Each vector of the basis as a mixture of the images' features, if those span fewer than D dimensions."""
        if len(features) < features.shape[1]:
            values, vectors = np.linalg.eigh(features @ features.T)
            self._coordinates = vectors * np.sqrt(values.clip(0))
            self._mixtures = (vectors / np.sqrt(values.clip(values[-1] * 1e-10 or 1))).T

    def fit(self, fit: Fit, targets: Matrix) -> tuple[Matrix, Matrix]:
        """Return the weight and the bias that `fit` would give for the features themselves."""
        with warnings.catch_warnings(action="ignore"):  # that a fit has not quite converged
            weight, bias = fit(self._coordinates, targets)
        return weight if self._mixtures is None else weight @ self._mixtures @ self._features, bias


def fit_linear_probe(net: Network, context: RunContext, progress: Progress) -> tuple[float, Calibration | None]:
    """Set the output layer to a linear model of the features before it.

    Returns the features' mean norm and, if the recipe calibrates, the correction that cross-validation finds for the
    probe. Tuning changes that little, and it rests on all these images, where a validation set is often tiny.
    """
    recipe, data = context.recipe, context.data
    examples = _sample(data, IMAGES)
    features, targets = _crop_features(net, examples, context, progress), data.training_targets(examples).astype(float)
    fit = _fit_for(context)
    _set_output_layer(net, *Span(features).fit(fit, targets))

    calibration = None
    if recipe.calibrate and data.task != "regress":
        folds = data.fold_numbers(examples, FOLDS, recipe.seed)
        scores, is_scored = _cross_validate(fit, features, targets, folds, data.task)
        calibration = context.calibrator(examples).fit(scores[is_scored], targets[is_scored])
    return float(np.linalg.norm(features, axis=1).mean() or 1), calibration


def refit_output_layer(net: Network, context: RunContext, progress: Progress) -> None:
    """Fit a 1x1 output layer again, to the features that the training images have under the network's test protocol."""
    output, protocol, group = net.architecture.output_conv, net.protocol, context.group
    assert output and protocol
    if output.kernel_shape != (1, 1):
        return
    examples = _sample(context.data, REFIT_IMAGES)
    ensemble = Ensemble(net, context.inference_options, net.architecture.descriptor_layer)
    images = context.run_task(ensemble.pooled, group.shard(examples), progress)
    features = _gathered([image.members[0].means().mean(axis=0) for image in images], group)
    span, targets = Span(features), context.data.training_targets(examples).astype(float)
    weight, bias = span.fit(_fit_for(context), targets)
    if context.recipe.predicts_classes:
        smoother, _ = span.fit(_fit_for(context, REFIT_PENALTY), targets)
        # The scores keep the probe's spread, for which the calibration was found.
        weight = smoother * _spread(features @ weight.T) / _spread(features @ smoother.T)
    _set_output_layer(net, weight, bias)


def _fit_for(context: RunContext, class_penalty: float = PENALTY) -> Fit:
    fits: dict[str, Fit] = {
        "classify": partial(_fit_classes, balance=context.recipe.balance, penalty=class_penalty),
        "multi-label": _fit_labels,
        "regress": _fit_numbers,
    }
    return fits[context.data.task]


@torch.no_grad()
def _set_output_layer(net: Network, weight: Matrix, bias: Matrix) -> None:
    assert net.architecture.output_conv
    layer = getattr(net, net.architecture.output_conv.name)
    layer.weight.copy_(torch.from_numpy(weight).view(layer.weight.shape))
    if layer.bias is not None:
        layer.bias.copy_(torch.from_numpy(bias))


def _sample(data: TrainingData, count: int) -> list[Example]:
    """Return up to about `count` of the training examples, evenly from each class."""
    parts = group_by_class(data.train) if data.task == "classify" else [data.train]
    most = max(MIN_IMAGES_PER_CLASS, count // len(parts))
    return [example for members in parts for example in members[:: ceil(len(members) / most)]]


def _gathered(rows: list[Any], group: ProcessGroup) -> Matrix:
    """Return every process's rows, in the order of the examples that were dealt out."""
    shards = group.all_gather(rows)
    return np.array([shards[i % group.size][i // group.size] for i in range(sum(map(len, shards)))], float)


@torch.no_grad()
def _crop_features(net: Network, examples: list[Example], context: RunContext, progress: Progress) -> Matrix:
    """Return the (N, D) input of the output layer, for the examples' centre crops."""
    group, output = context.group, net.architecture.output_conv
    assert output
    layer = net.architecture.input_of(output.name)
    assert layer
    extractor = freeze(net.eval()) if context.use_engine else net.eval()

    def rows() -> Iterator[torch.Tensor]:
        for batch in prefetch(BatchLoader(context, 1, net.architecture).centre_crops(examples)):
            maps = extractor.activations(batch.images(group.device), layer)[layer].cpu()
            yield from maps.mean((2, 3)) if output.kernel_shape == (1, 1) else maps.flatten(1)

    return _gathered([row.numpy() for row in progress(rows(), total=len(group.shard(examples)), unit=" images")], group)


def _cross_validate(
    fit: Fit, features: Matrix, targets: Matrix, folds: NDArray[np.intp], task: str
) -> tuple[Matrix, NDArray[np.bool]]:
    """Return each image's scores from a fit to the other folds, and whether that fit has seen the image's class."""
    scores, is_scored = np.zeros_like(targets), np.zeros(len(targets), bool)
    for number in np.unique(folds) if folds.any() else ():
        if is_scored.sum() >= ENOUGH_SCORED:
            break
        inside = folds == number
        weight, bias = Span(features[~inside]).fit(fit, targets[~inside])
        scores[inside] = features[inside] @ weight.T + bias
        is_scored[inside] = task != "classify" or targets[inside] @ targets[~inside].any(axis=0)
    return scores, is_scored


def _spread(features: Matrix) -> float:
    """Return the root of the features' summed variances."""
    return float(np.sqrt(features.var(axis=0).sum())) or 1


def _fit_classes(features: Matrix, targets: Matrix, balance: bool, penalty: float) -> tuple[Matrix, Matrix]:
    """Fit a logistic regression to the features' directions. With no intercept, their lengths change no ranking."""
    from sklearn.linear_model import LogisticRegression  # which takes a second that other recipes can spare

    norms = np.linalg.norm(features, axis=1, keepdims=True)
    features = features * (norms.mean() / np.where(norms > 0, norms, 1))
    spread, is_present = _spread(features), targets.any(axis=0)
    weight = np.zeros((targets.shape[1], features.shape[1]))
    if is_present.sum() > 1:
        class_weight = "balanced" if balance else None
        regression = LogisticRegression(alpha=penalty, fit_intercept=False, class_weight=class_weight, max_iter=300)
        rows = regression.fit(features / spread, targets.argmax(axis=1)).coef_ / spread
        weight[is_present] = rows if len(rows) > 1 else np.vstack([-rows, rows]) / 2  # two classes get their difference
    return weight, np.where(is_present, 0, ABSENT_SCORE)


def _fit_labels(features: Matrix, targets: Matrix) -> tuple[Matrix, Matrix]:
    """Fit a logistic regression for each label."""
    from sklearn.linear_model import LogisticRegression

    mean, spread = features.mean(axis=0), _spread(features)
    standard = (features - mean) / spread
    weight, bias = np.zeros((targets.shape[1], len(mean))), np.where(targets.any(axis=0), -ABSENT_SCORE, ABSENT_SCORE)
    for label in np.flatnonzero(np.ptp(targets, axis=0)):
        regression = LogisticRegression(alpha=PENALTY).fit(standard, targets[:, label])
        weight[label], bias[label] = regression.coef_[0] / spread, regression.intercept_[0]
    return weight, bias - weight @ mean


def _fit_numbers(features: Matrix, targets: Matrix) -> tuple[Matrix, Matrix]:
    """Fit a ridge regression, whose penalty is chosen by leaving out one image at a time."""
    from sklearn.linear_model import RidgeCV

    spread = _spread(features)
    regression = RidgeCV(RIDGE_PENALTIES).fit(features / spread, targets)
    return regression.coef_.reshape(targets.shape[1], -1) / spread, np.reshape(regression.intercept_, -1)
