"""The result of an evaluation: its report, its errors among the top classes and boxes, and what it left out."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from vggnet.errors import VGGError, check_whole
from vggnet.images.boxes import ENOUGH_OVERLAP, Box
from vggnet.images.protocols import Protocol
from vggnet.tasks.answers import Prediction, answer_row, joined
from vggnet.tasks.evaluate.metrics import wilson
from vggnet.tasks.evaluate.report import ClassFigures, OutputFigures, Report, Summary, format_share
from vggnet.tasks.evaluate.report_files import confusion_figure
from vggnet.utils.files import save_figure, write_csv
from vggnet.weights import Task

TOP = 5
MANY_CLASSES = 100
"""From this many, the text has the top-1 and top-5 errors too, as papers on ImageNet do."""


class BoxScore(NamedTuple):
    """How well the predicted boxes of one image overlap its annotated objects."""

    boxes: list[Box]
    overlaps: list[float]
    """For each prediction, its box's best intersection over union with an object of its class."""
    true_class_overlap: float
    """The same for the box of the largest object's class, however probable that is."""

    def is_right(self, top: int | None) -> bool:
        """Return whether the box of one of the `top` classes is right; with None, that of the true class."""
        return (self.true_class_overlap if top is None else max(self.overlaps[:top])) > ENOUGH_OVERLAP


class Outcome(NamedTuple):
    """One image's true class, and what was predicted for it."""

    path: Path
    truth: int
    """A class index. Of several true classes, the most probable if it is in the top five, else the largest object's."""
    predictions: list[Prediction]
    """The answer, and then the most probable others: five in all."""
    box_score: BoxScore | None = None
    """None unless the image has valid annotated boxes."""

    def is_right(self, top: int) -> bool:
        """Return whether the true class is among the `top` predictions."""
        return any(prediction.index == self.truth for prediction in self.predictions[:top])


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`. Errors are fractions of the images that could be read."""

    folder: Path
    protocols: list[tuple[str, Protocol]]
    """Each model's name, and its test protocol."""
    report: Report
    outcomes: list[Outcome]
    """One for each image, if the model predicts classes."""
    unreadable: list[tuple[Path, str]]
    flawed: list[tuple[Path, str]]
    """Images whose boxes are invalid, and which so count only for their class; and files with unreadable boxes."""
    unlabelled: list[Path]
    absent: list[str]
    """Names in the label files for which there is no image."""
    resumed: int = field(compare=False)
    """How many outcomes an interrupted run had computed already."""
    notes: list[str] = field(default_factory=list, compare=False)
    """Lines for the user, on how the labels were read and on what else was left out."""

    @property
    def images(self) -> int:
        return self.report.images

    @property
    def class_names(self) -> list[str]:
        return self.report.labels

    @property
    def accuracy(self) -> float | None:
        return self.report.accuracy

    @property
    def mean_class_recall(self) -> float | None:
        return self.report.mean_class_recall

    @property
    def mean_average_precision(self) -> float | None:
        return self.report.mean_average_precision

    @property
    def calibration_error(self) -> float | None:
        return self.report.calibration_error

    @property
    def per_class(self) -> list[ClassFigures]:
        return self.report.per_class

    @property
    def r2(self) -> float | None:
        return self.report.r2

    @property
    def mean_absolute_error(self) -> float | None:
        return self.report.mean_absolute_error

    @property
    def per_output(self) -> list[OutputFigures]:
        return self.report.per_output

    @property
    def top1_error(self) -> float:
        return self.mistakes(1) / self.images

    @property
    def top5_error(self) -> float:
        return self.mistakes(5) / self.images

    @property
    def box_scores(self) -> list[BoxScore]:
        """One for each image with valid annotated boxes."""
        return [outcome.box_score for outcome in self.outcomes if outcome.box_score]

    def misplaced(self, top: int | None) -> int:
        """Count the images that `localisation_error` takes to be wrong."""
        if top is not None:
            check_whole("top", top, 1, TOP)
        return sum(not score.is_right(top) for score in self.box_scores)

    def localisation_error(self, top: int | None = TOP) -> float:
        """Return the error by ILSVRC's rule among the `top` classes. With None the class is known, as in Table 8."""
        if not self.box_scores:
            raise VGGError(f"no image in {self.folder} has a valid box to compare with: give `labels` with boxes")
        return self.misplaced(top) / len(self.box_scores)

    def mistakes(self, top: int) -> int:
        """Count the images whose true class is not among the `top` predictions."""
        check_whole("top", top, 1, TOP)
        require_classes(self.report.task, f"top-{top} error")
        return sum(not outcome.is_right(top) for outcome in self.outcomes)

    def interval(self, top: int) -> tuple[float, float]:
        """Return Wilson's 95% confidence interval for the top-1 or top-5 error."""
        return wilson(self.mistakes(top), self.images)

    def confusion(self) -> Counter[tuple[int, int]]:
        """Count the images of each (true class, predicted class)."""
        require_classes(self.report.task, "confusion matrix")
        return self.report.confusion()

    def plot_confusion(self, path: str | os.PathLike[str]) -> None:
        """Draw the confusion matrix, as PNG, SVG or PDF."""
        require_classes(self.report.task, "confusion matrix")
        save_figure(confusion_figure(self.report), path, dpi=150, bbox_inches="tight")

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file with a row for each image, the unreadable ones last."""
        widest = next((index for index, outcome in enumerate(self.outcomes) if outcome.box_score), 0)
        failures = ({"path": image, "error": cause} for image, cause in self.unreadable)
        write_csv(Path(path).expanduser(), chain(map(self._row, range(self.images)), failures), list(self._row(widest)))

    def _row(self, index: int) -> dict[str, object]:
        task, labels, truth = self.report.task, self.report.labels, self.report.truth[index]
        row: dict[str, object] = {"path": self.report.paths[index], "error": ""}
        answer = answer_row(task, labels, self.report.outputs[index], TOP)
        if task.name == "regress":
            return row | {f"true_{label}": value for label, value in zip(labels, truth.tolist(), strict=True)} | answer
        if task.name == "multi-label":
            right = int((self.report.decisions[index] == truth).all())
            return row | {"true_labels": joined(labels, truth), "right": right} | answer
        outcome = self.outcomes[index]
        row |= {"true_index": outcome.truth, "true_label": labels[outcome.truth]}
        row |= {f"top{top}_right": int(outcome.is_right(top)) for top in (1, TOP)} | answer
        if score := outcome.box_score:
            for rank, (box, overlap) in enumerate(zip(score.boxes, score.overlaps, strict=True), 1):
                row |= {f"{edge}{rank}": value for edge, value in box._asdict().items()} | {f"iou{rank}": overlap}
            row["true_class_iou"] = score.true_class_overlap
        return row

    def as_data(self) -> dict[str, Any]:
        """Return what `vgg evaluate --json` prints."""
        data = self.report.as_data()
        if self.outcomes:
            data |= {f"top{top}_error": self.mistakes(top) / self.images for top in (1, TOP)}
            data |= {f"top{top}_interval": self.interval(top) for top in (1, TOP)}
        tops = {"top1": 1, "top5": 5, "true_class": None} if self.box_scores else {}
        return data | {
            "boxed_images": len(self.box_scores),
            **{f"{name}_localisation_error": self.localisation_error(top) for name, top in tops.items()},
            "models": [
                {"model": name, "protocol": protocol.name, "scales": protocol.scales, "mirror": protocol.mirror}
                for name, protocol in self.protocols
            ],
            "unreadable": [{"path": str(path), "error": cause} for path, cause in self.unreadable],
            "flawed": [{"path": str(path), "error": flaw} for path, flaw in self.flawed],
            "unlabelled": len(self.unlabelled),
            "absent": len(self.absent),
        }

    def summary(self) -> Summary:
        """Return what was evaluated, and the headline figures."""
        counts = {"taken from an interrupted run": self.resumed, "more unreadable": len(self.unreadable)}
        return [
            *(("model", f"{name}: {protocol}") for name, protocol in self.protocols),
            ("images", f"{self.images:,} in {self.folder}"),
            *(("", f"{count:,} {what}") for what, count in counts.items() if count),
            *self.report.summary(),
            *self._error_lines(),
        ]

    def _error_lines(self) -> Iterator[tuple[str, str]]:
        def error(wrong: int, total: int) -> str:
            return format_share(wrong, total, f"{wrong:,} wrong")

        if self.outcomes and len(self.class_names) >= MANY_CLASSES:
            yield from ((f"top-{top} error", error(self.mistakes(top), self.images)) for top in (1, TOP))
        if boxed := len(self.box_scores):
            yield "localisation", f"{boxed:,} images with boxes"
            for top in (1, TOP) if len(self.class_names) > TOP else (1,):
                yield f"  top-{top} error", error(self.misplaced(top), boxed)
            yield "  given the class", error(self.misplaced(None), boxed)

    def text(self) -> str:
        """Return what `vgg evaluate` prints."""
        return self.report.text(self.summary())

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Evaluation of {self.images:,} images: {self.report.headline()}>"

    def _repr_html_(self) -> str:
        return self.report.html(self.summary())


def require_classes(task: Task, what: str) -> None:
    """Raise `VGGError` unless the task is to predict one class of several."""
    if task.name != "classify":
        raise VGGError(f"there is no {what} for a model whose task is {task.name}: see its report instead")
