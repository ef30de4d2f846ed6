"""Appendix B's way to new classes: a linear SVM on the descriptors of a frozen network.

The SVM has no intercept, so a descriptor's length does not change the order of its classes. That lets it take the
place of fc8, and the result is an ordinary model.
"""

import os
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from vggnet import datasets, images
from vggnet.architecture import Dropout, FullyConnected
from vggnet.datasets.parts import Parts
from vggnet.errors import PictureError, VGGError
from vggnet.tasks.embed import Embedder, unit_length
from vggnet.tasks.evaluate.metrics import wilson
from vggnet.tasks.members import AnyModel, InferenceOptions, Member
from vggnet.training.run_folder import RunFolder
from vggnet.training.settings import Recipe
from vggnet.utils.files import check_writable
from vggnet.utils.progress import Progress, no_progress
from vggnet.utils.threads import interruptibly
from vggnet.weights import Floats, Label, Model
from vggnet.weights.formats import native

PENALTIES = (1.0, 10.0, 100.0)
"""The values of C to try. Descriptors have unit length, so these suit any data."""
FOLDS = 5
ENOUGH_HELD_OUT = 1000
"""Further folds are held out only until about this many images have been."""

type ClassIndices = NDArray[np.intp]
type Mask = NDArray[np.bool_]


class SvmResult(NamedTuple):
    """What `train_svm` has fitted and measured."""

    labels: list[str]
    images: int
    penalty: float
    """The C that was chosen."""
    held_out_accuracy: float
    """On the training images, each scored by an SVM whose weights and C were found without it."""
    unreadable: list[tuple[Path, str]]
    notes: list[str]
    """What else was left out, as the command prints it."""
    held_out_interval: tuple[float, float]
    """Wilson's 95% confidence interval for `held_out_accuracy`."""
    held_out_images: int


def train_svm(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    model: AnyModel = "vgg16",
    *,
    task: str | None = None,
    progress: Progress = no_progress,
    **inference_options: Unpack[InferenceOptions],
) -> SvmResult:
    """Fit a linear SVM to a network's embeddings.

    It reads the class folders in `folder`, or in its `train`, and writes the model file `out`.
    """
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    data = datasets.training_parts(folder, as_classes=Recipe(task=task).labels_are_classes)
    check_writable(out)
    with closing(RunFolder(out.parent)) as run:
        if out == run.model:  # which a training run in that folder writes too
            run.lock()
            run.check_not_unfinished()
        return fit_and_save(data, out, model, progress, inference_options)


def fit_and_save(
    data: Parts, out: Path, model: AnyModel, progress: Progress, inference_options: InferenceOptions
) -> SvmResult:
    """Do the work of `train_svm`, for a caller that has made sure that `out` may be written."""
    _check_class_counts([example.label for example in data.train])
    embedder = Embedder([model], normalise=False, **inference_options)
    label_of = dict(data.train)
    paths, descriptors, unreadable = embedder(label_of, skip_unreadable=True, progress=progress)
    _check_ranges([path for path, _ in unreadable], embedder.members[0].protocol.pixel_range)
    _check_class_counts([label_of[path] for path in paths])

    labels, classes = np.unique([label_of[path] for path in paths], return_inverse=True)
    folds = _held_out_folds(classes)
    trials = [_try_penalty(descriptors, classes, folds, penalty) for penalty in PENALTIES]
    best = min(trials, key=attrgetter("loss"))
    weights = best.score_scale * _fit(descriptors, classes, best.penalty)
    correct = _cross_validate(descriptors, classes, folds, trials)
    native.write(_with_svm_layer(embedder.members[0], weights, labels.tolist()), out)
    return SvmResult(
        labels=labels.tolist(),
        images=len(paths),
        penalty=best.penalty,
        held_out_accuracy=float(correct.mean()),
        unreadable=unreadable,
        notes=data.notes,
        held_out_interval=wilson(int(correct.sum()), len(correct)),
        held_out_images=len(correct),
    )


class PenaltyTrial(NamedTuple):
    """How one value of C does on the held-out folds."""

    loss: float
    penalty: float
    score_scale: float
    """The factor on the scores with which their softmax best matches how often they are correct."""
    correct: list[Mask]
    """For each held-out fold, which of its images are correct."""


def _held_out_folds(classes: ClassIndices) -> list[Mask]:
    """Return masks of the images to hold out: a fifth of each class, as in the paper; on little data, every fifth."""
    shuffled = np.random.default_rng(0).permutation(len(classes))
    fold_of = np.empty_like(classes)
    fold_of[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.arange(len(classes)) % FOLDS
    can_spare = np.bincount(classes)[classes] > 1  # every class must be left an image to train on
    folds = [fold for index in range(FOLDS) if (fold := can_spare & (fold_of == index)).any()]
    return folds[: 1 + FOLDS * ENOUGH_HELD_OUT // len(classes)]


def _cross_validate(descriptors: Floats, classes: ClassIndices, folds: list[Mask], trials: list[PenaltyTrial]) -> Mask:
    """Return which held-out images are correct, with each fold's C chosen on a hold-out of the other images."""
    correct = []
    for index, fold in enumerate(folds):
        others, other_classes = descriptors[~fold], classes[~fold]
        inner = _held_out_folds(other_classes)[:1]
        losses = [_try_penalty(others, other_classes, inner, trial.penalty).loss if inner else 0 for trial in trials]
        correct.append(trials[np.argmin(losses)].correct[index])
    return np.concatenate(correct)


def _try_penalty(descriptors: Floats, classes: ClassIndices, folds: list[Mask], penalty: float) -> PenaltyTrial:
    """Score each fold with an SVM that is fitted to the other images."""
    by_fold = [descriptors[fold] @ _fit(descriptors[~fold], classes[~fold], penalty).T for fold in folds]
    correct = [scores.argmax(1) == classes[fold] for scores, fold in zip(by_fold, folds, strict=True)]
    scores, truth = np.vstack(by_fold), np.concatenate([classes[fold] for fold in folds])

    # Platt's softened targets, or a few images that are all correct would ask for certainty.
    targets = np.full(scores.shape, 1 / (len(truth) + 2) / (scores.shape[1] - 1))
    targets[np.arange(len(truth)), truth] = 1 - 1 / (len(truth) + 2)
    unit = 1 / (scores.std() or 1)
    best = minimize_scalar(lambda gain: -np.sum(targets * log_softmax(gain * unit * scores, 1)), bounds=(0.01, 100))
    return PenaltyTrial(best.fun, penalty, best.x * unit, correct)


def _fit(descriptors: Floats, classes: ClassIndices, penalty: float) -> Floats:
    """Return (classes, channels) weights for (N, channels) descriptors, one class against the rest."""
    svm = LinearSVC(C=penalty, fit_intercept=False, dual=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the held-out loss judges such a fit
        interruptibly(lambda: svm.fit(unit_length(descriptors), classes))  # LIBLINEAR can ignore Ctrl-C for minutes
    weights: Floats = np.vstack([-svm.coef_, svm.coef_]) if len(svm.classes_) == 2 else svm.coef_
    return weights


def _check_ranges(unreadable: list[Path], pixel_range: images.PixelRange | None) -> None:
    """Refuse to leave out a sound image that only lacks a pixel range."""
    for path in unreadable:
        try:
            images.read_named(path, pixel_range=pixel_range)
        except images.UnknownRangeError:
            raise
        except PictureError:
            continue


def _check_class_counts(labels: list[str]) -> None:
    """Refuse fewer than two classes, or a class of one image."""
    counts = Counter(labels)
    if len(counts) < 2:
        raise VGGError(f"the SVM needs readable images in at least two class folders, and has {len(counts)}")
    label, fewest = counts.most_common()[-1]
    if fewest < 2:
        raise VGGError(f"the class {label!r} has one readable image, and needs at least two")


def _with_svm_layer(member: Member, weights: Floats, labels: list[str]) -> Model:
    """Return the member's model with the SVM as its fc8, after the layer that gave the descriptors."""
    model = member.model
    kept = model.architecture.up_to(member.layer)
    layers = [*kept, *(layer for layer in model.architecture.layers[len(kept) :] if isinstance(layer, Dropout))]
    layers.append(FullyConnected("fc8", channels=len(labels)))
    architecture = replace(model.architecture, layers=tuple(layers), regression="none")
    new = {"fc8.weight": weights.astype(np.float32)[:, :, None, None], "fc8.bias": np.zeros(len(labels), np.float32)}
    tensors = {key: new[key] if key in new else model.tensors[key] for key in architecture.tensor_shapes}
    protocol = replace(member.protocol, averages_scores=True)
    return Model(architecture, tensors, model.convention, tuple(map(Label, labels)), protocol)
