"""Measures of quality with their 95% confidence intervals, from arrays of true and predicted values.

scikit-learn computes the measures. It is imported where it is used, since that takes a second.
"""

from collections.abc import Iterator
from functools import cached_property
from math import sqrt
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Flags = NDArray[np.bool]
type Numbers = NDArray[np.floating[Any]]
type Interval = tuple[float, float]

CALIBRATION_BINS = 10
RESAMPLES = 1000
MIN_BOOTSTRAP_IMAGES = 10
"""Fewer images have so few resamples that the interval is far too narrow, or even a point."""


class Measure(NamedTuple):
    """A figure and its 95% interval. Either is None where the images do not define it."""

    value: float | None = None
    interval: Interval | None = None


def wilson(count: float, total: float) -> Interval:
    """Return Wilson's 95% confidence interval for the proportion `count / total`.

    >>> [round(end, 3) for end in wilson(116, 400)]
    [0.248, 0.336]
    """
    z = NormalDist().inv_cdf(0.975)
    middle = count + z**2 / 2
    spread = z * sqrt(count * (total - count) / total + z**2 / 4)
    low, high = (middle - spread) / (total + z**2), (middle + spread) / (total + z**2)
    return low if count > 0 else 0.0, high if count < total else 1.0


def precision_recall_f1(truth: Flags, decisions: Flags) -> Iterator[tuple[Measure, Measure, Measure]]:
    """Yield the three measures of each column of two (N, C) arrays."""
    from scipy.sparse import csr_array
    from sklearn.metrics import precision_recall_fscore_support

    # scikit-learn would take one column for two classes, so an empty one is added.
    matrices = (csr_array(np.pad(flags, [(0, 0), (0, 1)])) for flags in (truth, decisions))
    figures = np.transpose(precision_recall_fscore_support(*matrices, average=None, zero_division=0)[:3])[:-1].tolist()
    counts = np.transpose([flags.sum(axis=0) for flags in (truth & decisions, decisions, truth)]).tolist()
    for (precision, recall, f1), (hits, predicted, present) in zip(figures, counts, strict=True):
        yield (
            Measure(precision, wilson(hits, predicted)) if predicted else Measure(),
            Measure(recall, wilson(hits, present)) if present else Measure(),
            Measure(f1, _f1_interval(hits, predicted + present - hits)) if predicted or present else Measure(),
        )


def _f1_interval(hits: int, union: int) -> Interval:
    """F1 is 2J / (1 + J), where J is the proportion of hits among the images that have the label or were given it."""
    low, high = (2 * end / (1 + end) for end in wilson(hits, union))
    return low, high


class Ranking:
    """How one label's probabilities order the images that have it, the positives, among the others.

    Negatives that no positive separates are merged into one weighted sample. That leaves the curves as they are, and
    lets scikit-learn measure 1000 classes of 50,000 images in seconds. There must be at least one positive.
    """

    def __init__(self, truth: Flags, probabilities: Numbers) -> None:
        values, counts = np.unique(probabilities[truth], return_counts=True)
        others = np.sort(probabilities[~truth])
        edges = np.column_stack([others.searchsorted(values, "left"), others.searchsorted(values, "right")])
        # Counts at rising levels: below the first positive value, at it, between it and the next, and so on.
        self._negatives = np.diff(edges.ravel(), prepend=0, append=len(others))
        self._positives = np.zeros_like(self._negatives)
        self._positives[1::2] = counts

    def _call(self, metric: Any) -> Any:
        counts = np.stack([self._negatives, self._positives])
        truth, levels = counts.nonzero()
        return metric(truth, levels, sample_weight=counts[truth, levels])

    @cached_property
    def roc_curve(self) -> tuple[Numbers, Numbers]:
        """The false and the true positive rates. There must be a negative too."""
        from sklearn.metrics import roc_curve

        false_rate, true_rate, _ = self._call(roc_curve)
        return false_rate, true_rate

    @cached_property
    def precision_recall_curve(self) -> tuple[Numbers, Numbers]:
        """The recall, falling, and the precision."""
        from sklearn.metrics import precision_recall_curve

        precision, recall, _ = self._call(precision_recall_curve)
        return recall, precision

    @cached_property
    def average_precision(self) -> float:
        from sklearn.metrics import average_precision_score

        return float(self._call(average_precision_score))

    @cached_property
    def auc(self) -> Measure:
        """The area under the ROC curve.

        Its interval is Wilson's, for a proportion with the same variance. That is DeLong's, or Hanley and McNeil's if
        it is larger: DeLong's is zero when a few images happen to be in perfect order.
        """
        from sklearn.metrics import auc

        if not self._negatives.any():
            return Measure()
        area = min(1.0, float(auc(*self.roc_curve)))
        few, many = sorted(int(counts.sum()) for counts in (self._positives, self._negatives))
        high = max(area, 1 - area)
        size = few * many / (1 + (few - 1) * (1 - high) / (2 - high) + (many - 1) * high / (1 + high))
        variance = _placement_variance(self._positives, self._negatives)
        variance += _placement_variance(self._negatives, self._positives)
        if variance * size > area * (1 - area) > 0:
            size = area * (1 - area) / variance
        return Measure(area, wilson(area * size, size))


def _placement_variance(these: NDArray[np.intp], others: NDArray[np.intp]) -> float:
    """Return one side's term of DeLong's variance, from both sides' counts at each level."""
    if these.sum() < 2:
        return 0
    placements = (others.cumsum() - others / 2) / others.sum()
    return float(np.cov(placements, fweights=these) / these.sum())


class Calibration(NamedTuple):
    """Stated probabilities against how often they came true, in those of ten equal bins that have any."""

    counts: NDArray[np.intp]
    hits: NDArray[np.intp]
    stated: Numbers
    """Each bin's mean probability."""

    @classmethod
    def of(cls, came_true: Flags, probabilities: Numbers) -> Calibration:
        def binned(values: Numbers, weights: Numbers | None = None) -> NDArray[Any]:
            return np.histogram(values, CALIBRATION_BINS, (0, 1), weights=weights)[0]

        counts = binned(probabilities)
        used = counts > 0
        stated = binned(probabilities, probabilities)[used] / counts[used]
        return cls(counts[used], binned(probabilities[came_true])[used], stated.clip(0, 1))

    @property
    def error(self) -> float:
        """The expected calibration error: the gap between the two in each bin, weighted by its count."""
        return float(np.average(abs(self.hits / self.counts - self.stated), weights=self.counts))

    @property
    def error_by_chance(self) -> float:
        """The error that a perfectly calibrated model would show on average, with as few images in each bin."""
        from scipy.stats import binom

        above = np.floor(self.counts * self.stated) + 1  # de Moivre's mean absolute deviation of a binomial
        gaps = 2 * above * (1 - self.stated) * binom.pmf(above, self.counts, self.stated)
        return float(gaps.sum() / self.counts.sum())


def r2_and_absolute_error(truth: Numbers, predicted: Numbers) -> Iterator[tuple[Measure, Measure]]:
    """Yield R² and the mean absolute error of each column of two (N, C) arrays, with bootstrap percentile intervals.

    R² is not defined where the true values are all alike.
    """
    from sklearn.metrics import mean_absolute_error, r2_score

    def measure(value: float, resampled: Numbers) -> Measure:
        return Measure(float(value), _percentiles(resampled) if len(truth) >= MIN_BOOTSTRAP_IMAGES else None)

    centred, errors = truth - np.median(truth, axis=0), predicted - truth
    means = _resampled_means(np.hstack([centred, centred**2, errors**2, abs(errors)]))
    for column, (true, guessed) in enumerate(zip(truth.T, predicted.T, strict=True)):
        mean, square, squared_error, absolute_error = means[:, column :: truth.shape[1]].T
        variance = square - mean**2
        varied = variance > 1e-9 * square  # a resample may draw one value throughout
        r2 = 1 - squared_error[varied] / variance[varied]
        yield (
            measure(r2_score(true, guessed), r2) if np.ptp(true) else Measure(),
            measure(mean_absolute_error(true, guessed), absolute_error),
        )


def _resampled_means(values: Numbers) -> Numbers:
    """Return the column means of each bootstrap resample of the rows. The seed is fixed, so that a report repeats."""
    rng, count = np.random.default_rng(0), len(values)

    def weights() -> NDArray[np.intp]:
        return np.bincount(rng.integers(count, size=count), minlength=count)

    return np.vstack([np.array([weights() for _ in range(50)]) / count @ values for _ in range(RESAMPLES // 50)])


def _percentiles(samples: Numbers) -> Interval:
    low, high = np.percentile(samples, [2.5, 97.5]).tolist()
    return low, high
