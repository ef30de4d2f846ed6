"""The learning rate. It follows from the step and the epochs so far, so it has no state of its own."""

from collections.abc import Sequence
from math import cos, pi

from vggnet.training.history import Epoch
from vggnet.training.recipes import Recipe


def plateaus(recipe: Recipe, epochs: Sequence[Epoch]) -> int:
    """How often accuracy has gone `patience` epochs without a new best. Without validation, the training one counts."""
    count, waited, highest = 0, 0, -1.0
    for epoch in epochs if recipe.schedule == "plateau" else ():
        accuracy = epoch.accuracy if epoch.val_accuracy is None else epoch.val_accuracy
        waited = 0 if accuracy > highest else waited + 1
        highest = max(highest, accuracy)
        if waited == recipe.patience:
            count, waited = count + 1, 0
    return count


def rate_factor(recipe: Recipe, step: int, steps: int, epochs: Sequence[Epoch]) -> float:
    """The share of the stage's full rate that this one of its steps gets."""
    rising = int(recipe.warmup * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    done = (step - rising) / (steps - rising)
    shapes = {"linear": 1 - done, "cosine": (1 + cos(pi * done)) / 2}
    return shapes.get(recipe.schedule, 1) / 10.0 ** plateaus(recipe, epochs)
