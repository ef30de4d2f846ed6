"""Appendix B's way to new classes: a linear SVM on the descriptors of a frozen network.

The SVM has no intercept, so a descriptor's length does not change the order of its classes. That lets it take the
place of fc8, and the result is an ordinary model.
"""

import os
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from vggnet import datasets
from vggnet.architecture import Dropout, FullyConnected
from vggnet.descriptors import Embedder, unit_length
from vggnet.ensemble import Member, Viewing
from vggnet.errors import VGGError
from vggnet.files import check_writable
from vggnet.threads import interruptibly
from vggnet.tracking import Tracker, untracked
from vggnet.weights import Floats, Label, Model, Source, own_format

PENALTIES = (1.0, 10.0, 100.0)
"""The values of C to try. Descriptors have unit length, so these suit any data."""
FOLDS = 5
ENOUGH_HELD_OUT = 1000

Classes = NDArray[np.intp]


class Fit(NamedTuple):
    labels: list[str]
    images: int
    penalty: float
    """The C that was chosen."""
    held_out_accuracy: float
    """On the training pictures, each scored by an SVM that had not seen it."""
    unreadable: list[tuple[Path, str]]
    unlabelled: list[Path]


def train_svm(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    model: Source = "vgg16",
    *,
    progress: Tracker = untracked,
    **viewing: Unpack[Viewing],
) -> Fit:
    """Learn the class folders in `folder`, or in its `train`, and write the model file `out`."""
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    dataset = datasets.from_folders(datasets.splits(folder).get("train", folder))
    _check_enough([example.label for example in dataset.examples], folder)
    check_writable(out)
    embedder = Embedder([model], normalise=False, **viewing)
    label_of = dict(dataset.examples)
    paths, descriptors, unreadable = embedder(label_of, skip_unreadable=True, progress=progress)
    _check_enough([label_of[path] for path in paths], folder)

    labels, classes = np.unique([label_of[path] for path in paths], return_inverse=True)
    trials = [_hold_out(descriptors, classes, penalty) for penalty in PENALTIES]
    best = min(trials)
    weights = best.sharpness * _fit(descriptors, classes, best.penalty)
    own_format.write(_with_last_layer(embedder.members[0], weights, labels.tolist()), out)
    return Fit(labels.tolist(), len(paths), best.penalty, best.accuracy, unreadable, dataset.unlabelled)


class Trial(NamedTuple):
    loss: float
    penalty: float
    sharpness: float
    """The factor on the scores with which their softmax best matches how often they are right."""
    accuracy: float


def _hold_out(descriptors: Floats, classes: Classes, penalty: float) -> Trial:
    """Hold out a fifth of each class, as the paper does; on little data, each fifth in turn."""
    shuffled = np.random.default_rng(0).permutation(len(classes))
    folds = np.empty_like(classes)
    folds[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.arange(len(classes)) % FOLDS
    held = [folds == fold for fold in range(min(FOLDS, len(classes), 1 + FOLDS * ENOUGH_HELD_OUT // len(classes)))]
    scores = np.vstack([descriptors[out] @ _fit(descriptors[~out], classes[~out], penalty).T for out in held])
    truth = np.concatenate([classes[out] for out in held])

    # Platt's softened targets, or a few pictures that are all right would ask for certainty.
    targets = np.full(scores.shape, 1 / (len(truth) + 2) / (scores.shape[1] - 1))
    targets[np.arange(len(truth)), truth] = 1 - 1 / (len(truth) + 2)
    unit = 1 / (scores.std() or 1)
    best = minimize_scalar(lambda gain: -np.sum(targets * log_softmax(gain * unit * scores, 1)), bounds=(0.01, 100))
    return Trial(best.fun, penalty, best.x * unit, float(np.mean(scores.argmax(1) == truth)))


def _fit(descriptors: Floats, classes: Classes, penalty: float) -> Floats:
    """(classes, channels) weights, one class against the rest."""
    svm = LinearSVC(C=penalty, fit_intercept=False, dual=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the held-out loss judges such a fit
        interruptibly(lambda: svm.fit(unit_length(descriptors), classes))  # LIBLINEAR can ignore Ctrl-C for minutes
    weights: Floats = np.vstack([-svm.coef_, svm.coef_]) if len(svm.classes_) == 2 else svm.coef_
    return weights


def _check_enough(labels: list[str], folder: Path) -> None:
    counts = Counter(labels)
    if len(counts) < 2:
        raise VGGError(f"{folder} needs readable pictures in at least two class folders, and has {len(counts)}")
    label, fewest = counts.most_common()[-1]
    if fewest < 2:
        raise VGGError(f"the class {label!r} has one readable picture, and needs at least two")


def _with_last_layer(member: Member, weights: Floats, labels: list[str]) -> Model:
    model = member.engine.to_model()
    kept = model.architecture.layers[: model.architecture.index(member.layer) + 1]
    layers = [*kept, *(layer for layer in model.architecture.layers[len(kept) :] if isinstance(layer, Dropout))]
    architecture = replace(model.architecture, layers=(*layers, FullyConnected("fc8", channels=len(labels))))
    new = {"fc8.weight": weights.astype(np.float32)[:, :, None, None], "fc8.bias": np.zeros(len(labels), np.float32)}
    tensors = {key: new[key] if key in new else model.tensors[key] for key in architecture.tensor_shapes}
    protocol = replace(member.protocol, averages_scores=True)
    return Model(architecture, tensors, model.convention, tuple(map(Label, labels)), protocol)
