"""Turns a model's outputs for one image into answers: classes, labels that are present, or numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vggnet.weights.task import Outputs, Task


class Prediction(NamedTuple):
    """A class, and its probability for one image."""

    index: int  # type: ignore[assignment]
    label: str
    probability: float


class Tag(NamedTuple):
    """A label of a multi-label model, and its probability for one image."""

    index: int  # type: ignore[assignment]
    label: str
    probability: float
    present: bool
    """Whether the probability reaches the label's threshold."""


class Estimate(NamedTuple):
    """A number that a regression model predicts for one image."""

    index: int  # type: ignore[assignment]
    label: str
    value: float


type Answers = list[Prediction] | list[Tag] | list[Estimate]


def answers(task: Task, labels: Sequence[str], outputs: Outputs, top: int) -> Answers:
    """Return the `top` classes or labels, or all the numbers, for (C,) outputs. No label that is present is cut off."""
    if task.name == "regress":
        return [Estimate(index, labels[index], value) for index, value in enumerate(outputs.tolist())]
    if task.name == "classify":
        return predictions(task, labels, outputs, top)
    present = task.decide(outputs, labels)
    indices = top_classes(task, labels, outputs, max(top, int(present.sum())))
    return [Tag(index, labels[index], float(outputs[index]), bool(present[index])) for index in indices]


def predictions(task: Task, labels: Sequence[str], probabilities: Outputs, top: int) -> list[Prediction]:
    """Return the `top` classes with their probabilities."""
    return [Prediction(i, labels[i], float(probabilities[i])) for i in top_classes(task, labels, probabilities, top)]


def top_classes(task: Task, labels: Sequence[str], probabilities: Outputs, top: int) -> list[int]:
    """Return the indices of the task's answers, and then of the most probable others. Ties go to the lower index."""
    indices: list[int] = np.lexsort((-probabilities, ~task.decide(probabilities, labels)))[:top].tolist()
    return indices


def answer_row(task: Task, labels: Sequence[str], outputs: Outputs, top: int) -> dict[str, object]:
    """Return the cells of a table for (C,) outputs. The columns depend only on the other arguments."""
    row: dict[str, object] = {}
    if task.name == "classify":
        for rank, prediction in enumerate(predictions(task, labels, outputs, top), 1):
            row |= {f"{field}{rank}": value for field, value in prediction._asdict().items()}
        return row
    if task.name == "multi-label":
        row["predicted_labels"] = joined(labels, task.decide(outputs, labels))
    prefix = "predicted" if task.name == "regress" else "probability"
    return row | {f"{prefix}_{label}": value for label, value in zip(labels, outputs.tolist(), strict=True)}


def joined(labels: Sequence[str], flags: NDArray[np.bool]) -> str:
    """Return the flagged labels as one cell of a table."""
    return "|".join(labels[index] for index in np.flatnonzero(flags).tolist())
