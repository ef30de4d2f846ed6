"""The result of an evaluation, and the figures that follow from it."""

import csv
import os
from collections import Counter
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from statistics import NormalDist, fmean
from typing import NamedTuple

from vggnet.errors import VGGError, check_whole
from vggnet.images.boxes import ENOUGH_OVERLAP, Box
from vggnet.images.protocols import Protocol
from vggnet.tasks.classify import Prediction
from vggnet.utils.files import replacing, save_figure

TOP = 5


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
    """The five most probable classes."""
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
    class_names: list[str]
    outcomes: list[Outcome]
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
        return len(self.outcomes)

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

    @property
    def mean_class_recall(self) -> float:
        """The share of each class's images that are right, averaged over the classes that have any."""
        totals = Counter(outcome.truth for outcome in self.outcomes)
        confusion = self.confusion()
        return fmean(confusion[truth, truth] / total for truth, total in totals.items())

    def mistakes(self, top: int) -> int:
        """Count the images whose true class is not among the `top` predictions."""
        check_whole("top", top, 1, TOP)
        return sum(not outcome.is_right(top) for outcome in self.outcomes)

    def interval(self, top: int) -> tuple[float, float]:
        """Return Wilson's 95% confidence interval for the top-1 or top-5 error."""
        return wilson(self.mistakes(top), self.images)

    def confusion(self) -> Counter[tuple[int, int]]:
        """Count the images of each (true class, most probable class)."""
        return Counter((outcome.truth, outcome.predictions[0].index) for outcome in self.outcomes)

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file with a row for each image, the unreadable ones last."""
        widest = next((outcome for outcome in self.outcomes if outcome.box_score), self.outcomes[0])
        with (
            replacing(Path(path).expanduser()) as draft,
            draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.DictWriter(file, list(self._row(widest)))
            writer.writeheader()
            writer.writerows(map(self._row, self.outcomes))
            writer.writerows({"path": _cell(image), "error": cause} for image, cause in self.unreadable)

    def _row(self, outcome: Outcome) -> dict[str, object]:
        row: dict[str, object] = {"path": _cell(outcome.path), "error": ""}
        row |= {"true_index": outcome.truth, "true_label": _cell(self.class_names[outcome.truth])}
        row |= {f"top{top}_right": int(outcome.is_right(top)) for top in (1, TOP)}
        for rank, (index, label, probability) in enumerate(outcome.predictions, 1):
            row |= {f"index{rank}": index, f"label{rank}": _cell(label), f"probability{rank}": f"{probability:.6g}"}
        if score := outcome.box_score:
            for rank, (box, overlap) in enumerate(zip(score.boxes, score.overlaps, strict=True), 1):
                row |= {f"{edge}{rank}": value for edge, value in box._asdict().items()} | {f"iou{rank}": overlap}
            row["true_class_iou"] = score.true_class_overlap
        return row

    def plot_confusion(self, path: str | os.PathLike[str]) -> None:
        """Draw the confusion matrix, as PNG, SVG or PDF."""
        from vggnet.plots.confusion import plot

        title = f"Top-1 error {self.top1_error:.1%} on {self.images:,} images"
        save_figure(plot(self.confusion(), self.class_names, title), path, dpi=150, bbox_inches="tight")

    def __repr__(self) -> str:
        return f"<Evaluation of {self.images} images: top-1 error {self.top1_error:.1%}, top-5 {self.top5_error:.1%}>"


def wilson(count: int, total: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for the proportion `count / total`.

    >>> [round(end, 3) for end in wilson(116, 400)]
    [0.248, 0.336]
    """
    z = NormalDist().inv_cdf(0.975)
    middle = count + z**2 / 2
    spread = z * sqrt(count * (total - count) / total + z**2 / 4)
    return max(0, (middle - spread) / (total + z**2)), min(1, (middle + spread) / (total + z**2))


def _cell(value: object) -> str:
    """Return a CSV cell that a spreadsheet will not run as a formula."""
    text = str(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
