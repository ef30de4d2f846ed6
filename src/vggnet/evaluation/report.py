"""The result of an evaluation, and the figures that follow from it."""

import csv
import os
from collections import Counter
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from statistics import NormalDist, fmean
from typing import NamedTuple

from vggnet.classify import Prediction
from vggnet.files import replacing
from vggnet.protocols import Protocol


class Outcome(NamedTuple):
    path: Path
    truth: int
    predictions: list[Prediction]
    """The five most probable classes."""

    def is_right(self, top: int) -> bool:
        return any(prediction.index == self.truth for prediction in self.predictions[:top])


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Errors are fractions of the pictures that could be read."""

    folder: Path
    protocols: list[tuple[str, Protocol]]
    """Each model's name, and how it saw the pictures."""
    class_names: list[str]
    outcomes: list[Outcome]
    unreadable: list[tuple[Path, str]]
    unlabelled: list[Path]
    absent: list[str]
    """Names in the table of labels for which there is no picture."""
    resumed: int = field(compare=False)
    """How many outcomes an interrupted run had found already."""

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
    def mean_class_recall(self) -> float:
        """The share of each class's pictures that are right, averaged over the classes that have any."""
        totals = Counter(outcome.truth for outcome in self.outcomes)
        confusion = self.confusion()
        return fmean(confusion[truth, truth] / total for truth, total in totals.items())

    def mistakes(self, top: int) -> int:
        return sum(not outcome.is_right(top) for outcome in self.outcomes)

    def interval(self, top: int) -> tuple[float, float]:
        """Wilson's 95% confidence interval for the top-1 or top-5 error."""
        z, wrong, count = NormalDist().inv_cdf(0.975), self.mistakes(top), self.images
        middle, spread = wrong + z**2 / 2, z * sqrt(wrong * (count - wrong) / count + z**2 / 4)
        return max(0, (middle - spread) / (count + z**2)), min(1, (middle + spread) / (count + z**2))

    def confusion(self) -> Counter[tuple[int, int]]:
        """How many pictures there are of each (true class, most probable class)."""
        return Counter((outcome.truth, outcome.predictions[0].index) for outcome in self.outcomes)

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """A CSV file with a row for each picture, the unreadable ones last."""
        ranks = range(1, len(self.outcomes[0].predictions) + 1)
        columns = [f"{column}{rank}" for rank in ranks for column in ("index", "label", "probability")]
        with replacing(Path(path)) as draft, draft.open("w", -1, "utf-8-sig", "backslashreplace", "") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "error", "true_index", "true_label", "top1_right", "top5_right", *columns])
            for outcome in self.outcomes:
                row = [_text(outcome.path), "", outcome.truth, _text(self.class_names[outcome.truth])]
                row += [int(outcome.is_right(1)), int(outcome.is_right(5))]
                row += [
                    cell
                    for index, label, chance in outcome.predictions
                    for cell in (index, _text(label), f"{chance:.6g}")
                ]
                writer.writerow(row)
            writer.writerows([_text(picture), cause] + [""] * (4 + len(columns)) for picture, cause in self.unreadable)

    def plot_confusion(self, path: str | os.PathLike[str]) -> None:
        """A PNG, SVG or PDF picture of which classes are taken for which."""
        from vggnet.evaluation.confusion import plot

        title = f"Top-1 error {self.top1_error:.1%} on {self.images:,} pictures"
        plot(self.confusion(), self.class_names, title, Path(path))

    def __repr__(self) -> str:
        return f"<Evaluation of {self.images} pictures: top-1 error {self.top1_error:.1%}, top-5 {self.top5_error:.1%}>"


def _text(value: object) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    text = str(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
