"""What training minimises for each task, and the accuracy that it watches."""

from math import log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vggnet.architecture import Architecture
from vggnet.images import boxes
from vggnet.training.context import RunContext


class Sums(NamedTuple):
    """A micro-batch's loss and accuracy, each summed over its images, and the sum of those images' weights."""

    loss: Tensor
    correct: Tensor
    weight: Tensor


class Objective:
    """The loss of a run's task, for training or for validation.

    With `balance`, every class has the same weight in validation, which makes the accuracy the mean class recall.
    Training needs no weights, since it draws every class equally often.
    """

    def __init__(self, context: RunContext, architecture: Architecture, *, training: bool) -> None:
        recipe, data = context.recipe, context.data
        self._recipe, self._task, self._architecture = recipe, data.task, architecture
        self._smoothing = recipe.label_smoothing if training else 0
        weights = np.ones(len(data.classes))
        if context.balances and data.val and not training:
            weights = len(data.val) / data.counts(data.val).clip(1)
        self._class_weights = torch.tensor(weights, dtype=torch.float32, device=context.group.device)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Sums:
        """Return the sums for (N, outputs) scores and targets or, with boxes, for a map and its `box_targets`."""
        images = outputs.new_full((), len(outputs))
        if self._recipe.localises:
            sums = localisation_loss(outputs, targets, self._smoothing, self._architecture, self._recipe.box_weight)
            return Sums(*sums, images)
        if self._task == "regress":  # whose targets have a variance of 1
            error = (outputs - targets).square().mean(1).sum()
            return Sums(error, images - error, images)
        if self._task == "multi-label":
            smoothed = targets.lerp(torch.full_like(targets, 0.5), self._smoothing)
            losses = functional.binary_cross_entropy_with_logits(outputs, smoothed, reduction="none")
            return Sums(losses.sum(), ((outputs > 0) == (targets > 0.5)).float().mean(1).sum(), images)
        classes = targets.argmax(1)
        weights = self._class_weights[classes]
        losses = functional.cross_entropy(outputs, targets, reduction="none", label_smoothing=self._smoothing)
        return Sums((weights * losses).sum(), (weights * (outputs.argmax(1) == classes)).sum(), weights.sum())


def measure_name(context: RunContext) -> str:
    """Return what the accuracy of a run's epochs is called."""
    names = {"regress": "variance explained", "multi-label": "accuracy by label"}
    return names.get(context.data.task, "mean class recall" if context.balances else "accuracy")


def chance_loss(context: RunContext) -> float:
    """Return about the loss of a guess, for one image."""
    recipe, outputs = context.recipe, len(context.data.classes)
    if context.data.task == "classify":
        return log(outputs) + (1 + recipe.box_weight if recipe.localises else 0)
    return outputs * log(2) if context.data.task == "multi-label" else 1


def localisation_loss(
    outputs: Tensor, targets: Tensor, smoothing: float, architecture: Architecture, box_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and the number of correct images, for an (N, C, H, W) output map and `box_targets`.

    Besides the cross-entropy of the classes and the Euclidean loss of the boxes, a class's score learns to be highest
    in its objects' middles. An image is correct if its best class is, and that class's box at its best position.
    """
    outputs = outputs.flatten(2).transpose(1, 2)  # (N, positions, C)
    classes, weights, true_boxes = targets[..., :1].long(), targets[..., 1], targets[..., 2:]
    scores = outputs[..., : architecture.class_count]
    box_channels = torch.tensor(architecture.box_channels, device=outputs.device)[classes[..., 0]]
    predicted_boxes = outputs.gather(2, box_channels)

    image_scores = scores.mean(1)
    image_targets = torch.zeros_like(image_scores).scatter_add(1, classes[..., 0], weights)
    class_loss = functional.cross_entropy(image_scores, image_targets, reduction="sum", label_smoothing=smoothing)
    position_loss = -scores.log_softmax(1).gather(2, classes)[..., 0]
    box_loss = (predicted_boxes - true_boxes).square().sum(2)
    loss = class_loss + (weights * (position_loss + box_weight * box_loss)).sum()

    images = torch.arange(len(outputs))
    best_class = image_scores.argmax(1)
    best = images, scores[images, :, best_class].argmax(1)
    decoded = (boxes.decode(encoded[best].numpy(force=True), 0, 1) for encoded in (predicted_boxes, true_boxes))
    overlaps = torch.from_numpy(boxes.iou(*decoded) > boxes.ENOUGH_OVERLAP).to(outputs.device)
    return loss, (overlaps & (classes[best][:, 0] == best_class)).float().sum()
