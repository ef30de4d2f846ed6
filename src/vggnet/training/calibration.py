"""Calibration: corrects a model's scores, so that its probabilities match how often it is right on new images.

It has two parameters, since a few dozen images cannot fix more. One is temperature scaling (Guo et al., arXiv
1706.04599). The other makes up for a network's lean towards common classes (Menon et al., arXiv 2007.07314).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax

from vggnet.architecture import Architecture
from vggnet.architecture.layers import BatchNorm, Conv, Dropout, GlobalPool
from vggnet.weights import Model

type Scores = NDArray[np.float64]
"""(N, C), before the softmax or the sigmoid."""

PRIOR_STD, VAGUE_STD = 0.3, 1.5
"""How far the log of the gain, and the shift, are expected to be from an earlier estimate, or from no correction."""
MAX_LOG_GAIN = 5
MAX_LABEL_NOISE = 0.02


class Calibration(NamedTuple):
    """Turns scores into `gain * (scores - shift * log_odds)`, where `log_odds` are the labels' in training."""

    gain: float = 1
    """One over the temperature."""
    shift: float = 0

    def apply(self, scores: ArrayLike, log_odds: NDArray[np.float64]) -> Scores:
        """Return the corrected (..., C) scores."""
        corrected: Scores = self.gain * (np.asarray(scores, float) - self.shift * log_odds)
        return corrected


class Calibrator(NamedTuple):
    """Fits a `Calibration` for one task and one set of training images."""

    multi_label: bool
    balance: bool
    """Whether the probabilities are to hold where all classes are equally common."""
    log_odds: NDArray[np.float64]

    @classmethod
    def for_counts(cls, present: NDArray[np.float64], images: int, multi_label: bool, balance: bool) -> Calibrator:
        """Return the calibrator for a model that was trained on `images`, of which `present` have each label."""
        log_odds = np.log(present + 0.5)
        log_odds -= np.log(images - present + 0.5) if multi_label else log_odds.mean()
        return cls(multi_label, balance and not multi_label, log_odds)

    def fit(self, scores: Scores, truth: NDArray[np.floating], prior: Calibration | None = None) -> Calibration:
        """Return the most probable calibration, given the scores and flags of images that were not trained on.

        `prior` is an estimate from other images. It decides where these are few.

        >>> truth = np.eye(2)[[0, 0, 0, 1, 1, 1, 1, 0] * 500]  # sure of itself, and right three times in four
        >>> scores = np.array([[5.0, 0]] * 4 + [[0, 5.0]] * 4)[list(range(8)) * 500]
        >>> calibrator = Calibrator.for_counts(truth.sum(axis=0), len(truth), multi_label=False, balance=True)
        >>> round(calibrator.fit(scores, truth).gain * 5, 2), round(float(np.log(3)), 2)
        (1.1, 1.1)
        """
        if not len(scores):
            return prior or Calibration()
        weights = np.ones(len(truth))
        if self.balance:
            weights = truth @ (1 / truth.sum(axis=0, dtype=float).clip(1))
            weights *= weights.sum() / (weights**2).sum()  # Kish's sample size: a heavy image is still one image
        start = np.array([np.log(prior.gain), prior.shift] if prior else [0.0, 0.0])

        # About one image may have a wrong class. Among a few, it would otherwise decide the temperature.
        noise = min(MAX_LABEL_NOISE, 1 / len(truth)) / truth.shape[1]

        def loss(point: NDArray[np.float64]) -> float:
            z = Calibration(np.exp(point[0]), point[1]).apply(scores, self.log_odds)
            if self.multi_label:
                fit = log_expit(np.where(truth, z, -z)).sum(axis=1)
            else:
                fit = np.logaddexp((truth * log_softmax(z, axis=1)).sum(axis=1), np.log(noise))
            penalty = np.sum((point - start) ** 2) / (2 * (PRIOR_STD if prior else VAGUE_STD) ** 2)
            return float(penalty - weights @ fit)

        log_gain, shift = minimize(loss, start, bounds=[(-MAX_LOG_GAIN, MAX_LOG_GAIN), (None, None)]).x
        return Calibration(float(np.exp(log_gain)), float(shift))


def last_linear_layer(architecture: Architecture) -> str | None:
    """Return the name of the layer whose weight and bias can rescale and shift the scores, if there is one."""
    last = next(layer for layer in reversed(architecture.layers) if not isinstance(layer, Dropout | GlobalPool))
    return last.name if isinstance(last, BatchNorm) or (isinstance(last, Conv) and last.bias) else None


def with_rescaled_scores(model: Model, gain: ArrayLike, offset: ArrayLike) -> Model:
    """Return the model whose scores are `gain * scores + offset`. Each is a number, or one for every score."""
    name = last_linear_layer(model.architecture)
    weight, bias = model.tensors[f"{name}.weight"], model.tensors[f"{name}.bias"]
    changed = {f"{name}.weight": (weight.T * np.asarray(gain)).T, f"{name}.bias": bias * np.asarray(gain) + offset}
    changed = {key: np.ascontiguousarray(tensor, np.float32) for key, tensor in changed.items()}
    return replace(model, tensors={**model.tensors, **changed})
