"""The quality of a model's predictions, from plain arrays: as figures, text, HTML and JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import ceil, floor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vggnet.analysis.text import format_table, paragraphs, wrap
from vggnet.errors import VGGError
from vggnet.tasks.evaluate import metrics
from vggnet.tasks.evaluate.metrics import Calibration, Flags, Interval, Measure, Ranking, wilson
from vggnet.utils.display import html_table, html_text
from vggnet.utils.text import first_few, format_number, printable, shortened
from vggnet.weights.task import Outputs, Task

MAX_ROWS, WORST_ROWS = 20, 10
"""A longer table than the first shows only this many of its worst rows."""

type Summary = list[tuple[str, str]]
"""Lines, each with a heading."""


class ClassFigures(NamedTuple):
    """One class or label against all the others. A figure that the images do not define is None."""

    label: str
    images: int
    predicted: int
    """The number of images for which it was the answer."""
    precision: float | None
    precision_interval: Interval | None
    recall: float | None
    recall_interval: Interval | None
    f1: float | None
    f1_interval: Interval | None
    auc: float | None
    auc_interval: Interval | None
    average_precision: float | None


class OutputFigures(NamedTuple):
    """One number that a regression model predicts."""

    label: str
    images: int
    r2: float | None
    r2_interval: Interval | None
    mean_absolute_error: float
    mean_absolute_error_interval: Interval | None


class Mistake(NamedTuple):
    """An image that the model got wrong."""

    row: int
    output: int
    """The class that was wrongly predicted, or the label or number that was furthest off."""
    truth: str
    prediction: str


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    note: str


class Report:
    """Compares a model's outputs for some images with the truth.

    `truth` and `outputs` are (N, C). For classes, they are one-hot rows and probabilities; for a multi-label model,
    flags and probabilities; for regression, numbers. A figure that does not apply to the task is None.

    >>> report = Report(Task(), ["cat", "dog"], [Path("a.jpg"), Path("b.jpg")], np.eye(2), [[0.9, 0.1], [0.6, 0.4]])
    >>> report.accuracy, report.per_class[0].precision, report.per_class[1].auc
    (0.5, 0.5, 1.0)
    """

    def __init__(
        self, task: Task, labels: Sequence[str], paths: Sequence[Path], truth: ArrayLike, outputs: ArrayLike
    ) -> None:
        self.task, self.labels, self.paths = task, list(labels), list(paths)
        self.truth = np.asarray(truth, float if task.name == "regress" else bool)
        self.outputs: Outputs = np.asarray(outputs, float if task.name == "regress" else None)
        if not self.paths or not self.truth.shape == self.outputs.shape == (len(paths), len(labels)):
            raise VGGError("a report needs some images, each with a true and a predicted value of every label")
        if not np.isfinite(self.outputs).all():
            raise VGGError("the model gives values that are not finite: it is damaged, or its training diverged")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Report)
            and (self.task, self.labels, self.paths) == (other.task, other.labels, other.paths)
            and np.array_equal(self.truth, other.truth)
            and np.array_equal(self.outputs, other.outputs)
        )

    # Figures

    @property
    def images(self) -> int:
        return len(self.paths)

    @cached_property
    def decisions(self) -> Flags:
        """(N, C): the classes or labels that are the answer, by the task's thresholds."""
        return self.task.decide(self.outputs, self.labels)

    @cached_property
    def right(self) -> int:
        """The number of images whose class, or whose every label, is right."""
        return int((self.decisions == self.truth).all(axis=1).sum())

    @property
    def accuracy(self) -> float | None:
        """The share of images whose class, or whose every label, is right."""
        return None if self.task.name == "regress" else self.right / self.images

    @property
    def accuracy_interval(self) -> Interval | None:
        return None if self.task.name == "regress" else wilson(self.right, self.images)

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """The curves of each class or label that has images, by its index."""
        present = np.flatnonzero(self.truth.any(axis=0)).tolist()
        return {i: Ranking(self.truth[:, i].copy(), self.outputs[:, i].copy()) for i in present}

    @cached_property
    def per_class(self) -> list[ClassFigures]:
        """The figures of every class or label, in the model's order."""
        if self.task.name == "regress":
            return []
        images, predicted = self.truth.sum(axis=0).tolist(), self.decisions.sum(axis=0).tolist()
        rows = []
        for i, (precision, recall, f1) in enumerate(metrics.precision_recall_f1(self.truth, self.decisions)):
            ranking = self.rankings.get(i)
            auc, average = (ranking.auc, ranking.average_precision) if ranking else (Measure(), None)
            rows.append(ClassFigures(self.labels[i], images[i], predicted[i], *precision, *recall, *f1, *auc, average))
        return rows

    @cached_property
    def per_output(self) -> list[OutputFigures]:
        """The figures of every number that a regression model predicts."""
        if self.task.name != "regress":
            return []
        measures = metrics.r2_and_absolute_error(self.truth, self.outputs)
        return [
            OutputFigures(label, self.images, *r2, error.value or 0.0, error.interval)
            for label, (r2, error) in zip(self.labels, measures, strict=True)
        ]

    @property
    def mean_class_recall(self) -> float | None:
        """The share of each class's images that are right, averaged over the classes that have any."""
        if self.task.name == "regress":
            return None
        hits, totals = (self.truth & self.decisions).sum(axis=0).tolist(), self.truth.sum(axis=0).tolist()
        return _mean(hit / total for hit, total in zip(hits, totals, strict=True) if total)

    @property
    def mean_average_precision(self) -> float | None:
        """The average precision, averaged over the labels that have images."""
        return _mean(row.average_precision for row in self.per_class)

    @cached_property
    def calibration(self) -> Calibration:
        """That of each image's most probable class or, for a multi-label model, of every label of every image."""
        if self.task.name == "multi-label":
            return Calibration.of(self.truth, self.outputs)
        best = np.arange(self.images), self.outputs.argmax(axis=1)
        return Calibration.of(self.truth[best], self.outputs[best])

    @property
    def calibration_error(self) -> float | None:
        return None if self.task.name == "regress" else self.calibration.error

    @property
    def r2(self) -> float | None:
        """The share of the true values' variance that is explained, averaged over the outputs."""
        return _mean(row.r2 for row in self.per_output)

    @property
    def mean_absolute_error(self) -> float | None:
        """In the unit of the labels, averaged over the outputs."""
        return _mean(row.mean_absolute_error for row in self.per_output)

    def confusion(self) -> Counter[tuple[int, int]]:
        """Count the images of each (true class, predicted class)."""
        return Counter(zip(self.truth.argmax(axis=1).tolist(), self.decisions.argmax(axis=1).tolist(), strict=True))

    def worst_mistakes(self, count: int) -> list[Mistake]:
        """Return the mistakes that are furthest from the truth: in probability, or in standard deviations."""
        rows = np.arange(self.images)
        if self.task.name == "classify":
            outputs, true = self.decisions.argmax(axis=1), self.truth.argmax(axis=1)
            gaps = np.where(outputs != true, self.outputs[rows, outputs] - self.outputs[rows, true], -np.inf)
        else:
            errors = abs(self.outputs - self.truth)
            if self.task.name == "regress":
                errors /= np.where(np.ptp(self.truth, axis=0) > 0, self.truth.std(axis=0), 1)
            errors[errors == 0 if self.task.name == "regress" else self.decisions == self.truth] = -np.inf
            outputs, gaps = errors.argmax(axis=1), errors.max(axis=1)
        worst = np.argsort(-gaps, kind="stable")[:count].tolist()
        return [self._mistake(row, int(outputs[row])) for row in worst if gaps[row] > -np.inf]

    def _mistake(self, row: int, output: int) -> Mistake:
        label, value, true = shortened(self.labels[output]), self.outputs[row, output], self.truth[row, output]
        if self.task.name == "regress":
            return Mistake(row, output, f"true {label}: {format_number(true)}", f"predicted: {format_number(value)}")
        names = first_few([self.labels[index] for index in np.flatnonzero(self.truth[row])]) or "no label"
        verdict = "predicted" if self.task.name == "classify" else "missed" if true else "wrongly found"
        return Mistake(row, output, f"true: {names}", f"{verdict}: {label} ({value:.0%})")

    # Presentation

    def as_data(self) -> dict[str, Any]:
        """Return the figures that apply to the task, for JSON."""
        data: dict[str, Any] = {"task": self.task.name, "images": self.images}
        if self.task.name == "regress":
            data |= {"r2": self.r2, "mean_absolute_error": self.mean_absolute_error}
            return data | {"per_output": [row._asdict() for row in self.per_output]}
        return data | {
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "mean_class_recall": self.mean_class_recall,
            "mean_average_precision": self.mean_average_precision,
            "calibration_error": self.calibration_error,
            "thresholds": dict(self.task.thresholds),
            "per_class": [row._asdict() for row in self.per_class],
        }

    def summary(self) -> Summary:
        """Return the headline figures."""
        if self.task.name == "regress":
            return self._regression_summary()
        accuracy = format_share(self.right, self.images, f"{self.right:,} of {self.images:,} right")
        if self.task.name == "classify":
            lines = [("accuracy", accuracy), ("mean class recall", _percent(self.mean_class_recall))]
        else:
            lines = [("mean average precision", _percent(self.mean_average_precision)), ("all labels right", accuracy)]
        chance = f"(a calibrated model would show {self.calibration.error_by_chance:.1%} on so few images)"
        lines.append(("calibration error", f"{_percent(self.calibration_error)}  {chance}"))
        if self.task.thresholds:
            lines.append(("thresholds", first_few([f"{label}={value:g}" for label, value in self.task.thresholds], 5)))
        return lines

    def _regression_summary(self) -> Summary:
        if len(self.labels) > 1:  # whose errors may be in different units
            return [("mean R²", _number(self.r2))]
        (row,) = self.per_output
        error = _number(row.mean_absolute_error, row.mean_absolute_error_interval, "95% interval ")
        baseline = format_number(abs(self.truth - np.median(self.truth)).mean(), 3)
        return [
            ("predicting", row.label),
            ("R²", _number(row.r2, row.r2_interval, "95% interval ")),
            ("mean absolute error", error),
            ("", f"always answering the median would give {baseline}"),
        ]

    def table(self) -> Table | None:
        """Return the figures of each class or output, or of the worst if there are many. One output needs no table."""
        if self.task.name == "regress":
            return self._regression_table() if len(self.labels) > 1 else None
        noun, plural = ("class", "classes") if self.task.name == "classify" else ("label", "labels")
        shown, notes = self.per_class, ["In percent, with 95% intervals."]
        if len(shown) > MAX_ROWS:
            shown = [row for row in shown if row.images]
            if empty := len(self.labels) - len(shown):
                notes.append(f"Left out for having no images: {empty:,} of {len(self.labels):,} {plural}.")
        if len(shown) > MAX_ROWS:
            notes.append(f"These {WORST_ROWS} of {len(shown):,} have the lowest F1.")
            shown = sorted(shown, key=lambda row: (row.f1, -row.images))[:WORST_ROWS]
        rows = [
            [
                row.label,
                f"{row.images:,}",
                _points(row.precision, row.precision_interval),
                _points(row.recall, row.recall_interval),
                _points(row.f1, row.f1_interval),
                _points(row.auc, row.auc_interval),
            ]
            for row in shown
        ]
        if any("-" in row[2:] for row in rows):
            notes.append("A dash marks what these images do not define.")
        return Table([noun, "images", "precision", "recall", "F1", "AUC"], rows, " ".join(notes))

    def _regression_table(self) -> Table:
        shown, note = self.per_output, "With 95% intervals."
        if len(shown) > MAX_ROWS:
            note += f" These {WORST_ROWS} of {len(shown):,} have the lowest R²."
            shown = sorted(shown, key=lambda row: (row.r2 is None, row.r2))[:WORST_ROWS]
        rows = [
            [label, _number(r2, r2_interval), _number(error, error_interval)]
            for label, _, r2, r2_interval, error, error_interval in shown
        ]
        return Table(["output", "R²", "mean absolute error"], rows, note)

    def text(self, summary: Summary | None = None) -> str:
        """Return the headline figures, or else these lines, above the table."""
        summary = summary or self.summary()
        width = max(len(heading) for heading, _ in summary) + 2
        lines = "\n".join(f"{heading:{width}}{printable(text)}" for heading, text in summary)
        if not (table := self.table()):
            return lines
        rows = ([shortened(printable(label)), *cells] for label, *cells in table.rows)
        return paragraphs(lines, f"{format_table(table.header, *rows)}\n{wrap(table.note)}")

    def html(self, summary: Summary | None = None) -> str:
        """Return what `text` does, as HTML."""
        lines = html_table(["", ""], summary or self.summary(), text_columns=2)
        table = self.table()
        return lines + html_table(table.header, table.rows) + html_text(table.note) if table else lines

    def headline(self) -> str:
        """Return the one figure that says most."""
        if self.task.name == "regress":
            return f"R² {_number(self.r2)}, mean absolute error {_number(self.mean_absolute_error)}"
        if self.task.name == "multi-label":
            return f"mean average precision {_percent(self.mean_average_precision).strip()}"
        return f"accuracy {self.accuracy:.2%}"

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Report on {self.images:,} images: {self.headline()}>"

    def _repr_html_(self) -> str:
        return self.html()


def format_share(count: int, total: int, words: str) -> str:
    """Return a proportion with its interval.

    >>> format_share(116, 400, "116 wrong")
    '29.00%  (116 wrong; 95% interval 24.8% to 33.6%)'
    """
    low, high = wilson(count, total)
    return f"{_percent(count / total)}  ({words}; 95% interval {low:.1%} to {high:.1%})"


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:6.2%}"


def _points(value: float | None, interval: Interval | None) -> str:
    """Return a percentage with its interval, which is rounded outwards."""
    if value is None or interval is None:
        return "-"
    return f"{100 * value:.1f} ({floor(100 * interval[0])}-{ceil(100 * interval[1])})"


def _number(value: float | None, interval: Interval | None = None, words: str = "") -> str:
    if value is None:
        return "-"
    ends = " to ".join(format_number(end, 3) for end in interval or ())
    return format_number(value, 3) + (f"  ({words}{ends})" if ends else "")
