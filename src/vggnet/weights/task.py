"""What a model's scores stand for: one class of several, any number of labels, or numbers."""

from dataclasses import dataclass

from vggnet.errors import check_choice

TASKS = "classify", "multi-label", "regress"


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
        check_choice("task", self.name, TASKS)


CLASSIFY = Task()
"""The task of a model that records none."""
