"""What a model's scores stand for: one class of several, any number of labels, or numbers."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture.architecture import TASKS
from vggnet.errors import VGGError, check_choice

DEFAULT_THRESHOLD = 0.5
"""That of a multi-label model's label, if it has none of its own."""

type Outputs = NDArray[np.floating[Any]]
"""(..., C) probabilities, or predicted numbers."""
type Thresholds = Mapping[str, float | None] | Iterable[str] | float
"""As `{"defect": 0.2}`, or as the command takes them, `["defect=0.2"]`. None, or `defect=none`, removes one.
A number alone is for every label of a multi-label model."""


@dataclass(frozen=True)
class Task:
    """How a model's scores become answers. A model file records it.

    Under `classify` their softmax is the classes' probabilities. Under `multi-label` each score's sigmoid is its
    label's probability. Under `regress` each score is the predicted number, in the unit of the training labels.
    """

    name: str = "classify"
    thresholds: tuple[tuple[str, float], ...] = ()
    """Decision thresholds: labels, each with the probability from which it is the answer."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", check_choice("task", self.name, TASKS))
        if self.thresholds and self.name == "regress":
            raise VGGError("a regression model predicts numbers, so it takes no threshold")
        checked = tuple((label, _probability(label, value)) for label, value in self.thresholds)
        object.__setattr__(self, "thresholds", checked)

    def outputs(self, scores: NDArray[Any]) -> NDArray[np.float64]:
        """Return the probabilities or numbers that (..., C) scores stand for."""
        values = np.asarray(scores, np.float64)
        if self.name == "multi-label":
            values = np.exp(-np.logaddexp(0, -values))  # the sigmoid, without overflow
        elif self.name == "classify":
            values = np.exp(values - values.max(axis=-1, keepdims=True))
            values /= values.sum(axis=-1, keepdims=True)
        return values

    def decide(self, probabilities: Outputs, labels: Sequence[str]) -> NDArray[np.bool]:
        """Return which labels are the answer, for (..., C) probabilities.

        Under `multi-label` they are those that reach their thresholds. Under `classify` there is one: the most probable
        class that reaches its threshold or, if none does, the most probable of those that have no threshold.

        >>> Task(thresholds=(("defect", 0.2),)).decide(np.array([0.7, 0.3]), ["good", "defect"])
        array([False,  True])
        """
        if self.name == "multi-label":
            return probabilities >= self.limits(labels)
        if self.thresholds:
            limits = self.limits(labels)
            reached = probabilities >= limits
            eligible = np.where(reached.any(axis=-1, keepdims=True), reached, np.isinf(limits))
            probabilities = np.where(eligible, probabilities, -1)
        return np.equal.outer(probabilities.argmax(axis=-1), np.arange(len(labels)))

    def with_thresholds(self, thresholds: Thresholds | None, labels: Sequence[str]) -> Self:
        """Return the task with these thresholds laid over its own, checked against the names of the model's labels.

        >>> Task().with_thresholds(["Defect=20%"], ["good", "defect"]).thresholds
        (('defect', 0.2),)
        """
        merged: dict[str, Any] = dict(self.thresholds)
        for label, value in parse_thresholds(thresholds):
            if self.name == "regress":
                raise VGGError("a regression model predicts numbers, so it takes no threshold")
            if label is not None:
                merged[label if label in merged else _find(label, labels)] = value
            elif self.name == "multi-label":
                merged = dict.fromkeys(labels, value)
            else:
                raise VGGError(f"say which class the threshold is for, as in {labels[-1]}={value}")
        by_name = {_find(label, labels): value for label, value in merged.items() if value is not None}
        if self.name == "classify" and by_name and len(by_name) == len(labels):
            raise VGGError(
                "every class has a threshold, so an image could have no answer: leave one class without, "
                f"or remove a stored threshold with {labels[0]}=none"
            )
        return replace(self, thresholds=tuple((label, by_name[label]) for label in labels if label in by_name))

    def renamed(self, old: Iterable[str], new: Iterable[str]) -> Self:
        """Return the task for a model whose labels get new names. Each threshold stays with its output."""
        names = dict(zip(old, new, strict=False))
        return replace(self, thresholds=tuple((names.get(label, label), value) for label, value in self.thresholds))

    def limits(self, labels: Sequence[str]) -> NDArray[np.float64]:
        """Return each label's threshold. That of a class without one is infinite."""
        limits, default = dict(self.thresholds), DEFAULT_THRESHOLD if self.name == "multi-label" else np.inf
        return np.array([limits.get(label, default) for label in labels])


CLASSIFY = Task()
"""The task of a model that records none."""


def parse_thresholds(thresholds: Thresholds | None) -> list[tuple[str | None, float | None]]:
    """Return each label with its probability, after the checks that need no model. A number alone has the label None.

    >>> parse_thresholds(["0.3", "a=b=0.25", "c=none"])
    [(None, 0.3), ('a=b', 0.25), ('c', None)]
    """
    pairs: list[tuple[str | None, object]]
    if thresholds is None:
        pairs = []
    elif isinstance(thresholds, Mapping):
        pairs = [(str(label), value) for label, value in thresholds.items()]
    else:
        texts = thresholds if isinstance(thresholds, Iterable) and not isinstance(thresholds, str) else [thresholds]
        pairs = [(label or None, value) for label, _, value in (str(text).rpartition("=") for text in texts)]
    return [(label, None if str(value).lower() == "none" else _probability(label, value)) for label, value in pairs]


def _probability(label: str | None, value: object) -> float:
    text = str(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = np.nan
    if not 0 < number < 1:
        raise VGGError(f"a threshold is a probability between 0 and 1, as in {label or 'LABEL'}=0.3, not {value!r}")
    return number


def _find(text: str, labels: Sequence[str]) -> str:
    """Return the label that a text names, exactly or else in another letter case."""
    found = [label for label in labels if label == text]
    found = found or [label for label in labels if label.casefold() == text.strip().casefold()]
    if len(found) > 1:
        raise VGGError(f"{len(found)} of the model's labels are called {text!r}, so it cannot have a threshold")
    if not found:
        nearest = " or ".join(map(repr, difflib.get_close_matches(text, labels, cutoff=0)))
        raise VGGError(f"there is a threshold for {text!r}, and the model has no such label: did you mean {nearest}?")
    return found[0]
