"""What a finished run returns, as figures, text, HTML and JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from vggnet.datasets.folders import REPORT_PAGE
from vggnet.images.protocols import Protocol
from vggnet.tasks.evaluate.report import Report, Summary, format_share
from vggnet.training.data.dataset import describe_outputs
from vggnet.training.metrics import Epoch
from vggnet.training.settings import Recipe
from vggnet.utils.display import html_table
from vggnet.utils.text import count_and_examples, format_count, printable


class TrainResult(NamedTuple):
    """What a finished run has written and measured."""

    model: Path
    recipe: Recipe
    labels: list[str]
    images: int
    val_images: int
    """The number of images that were scored."""
    held_out: bool
    """Whether the validation images were taken from the training folder."""
    epochs: list[Epoch]
    best: Epoch
    """The last stage's epoch whose weights the model has."""
    accuracy: float | None
    """On images that decided nothing about their own score. Any box, or every label, must be right too."""
    protocol: Protocol
    """The model file's test protocol, under which `accuracy` was measured."""
    unreadable: list[tuple[Path, str]]
    leads: bool
    """Whether this is rank 0. torchrun's other processes write no file and measure no accuracy."""
    accuracy_interval: tuple[float, float] | None
    """Wilson's 95% confidence interval for `accuracy`."""
    report: Report | None
    """All the figures on those images. A model with boxes has none."""
    copies: list[list[Path]]
    """Each set of identical images."""

    def summary(self) -> Summary:
        """Return the lines above the report's table."""
        outputs = describe_outputs(self.recipe.task or "classify", len(self.labels))
        boxes = " with boxes" if self.recipe.localises else ""
        lines = [("model", f"{self.model}: {outputs}{boxes}, trained on {self.images:,} images")]
        if self.unreadable:
            lines.append(("images left out", count_and_examples([path.name for path, _ in self.unreadable])))
        if not self.val_images:
            return [*lines, ("scored on", "nothing, since no images were held out")]
        if self.recipe.keep == "best" and self.best.val_accuracy is not None:
            lines.append(("kept", f"epoch {self.best.epoch} of {self.epochs[-1].epoch}"))
        if self.report or self.accuracy is not None:
            lines.append(validation_line(self.val_images, self.recipe, self.held_out))
        if self.report:
            lines += [*self.report.summary(), ("report", str(self.model.with_name(REPORT_PAGE)))]
        elif self.accuracy is not None:
            right = round(self.accuracy * self.val_images)
            lines.append(("localisation accuracy", format_share(right, self.val_images, f"{right:,} right")))
        return lines

    def as_data(self) -> dict[str, Any]:
        """Return the figures and the settings, for JSON."""
        return (self.report.as_data() if self.report else {}) | {
            "model": str(self.model),
            "labels": self.labels,
            "images": self.images,
            "val_images": self.val_images,
            "held_out": self.held_out,
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "best": self.best._asdict(),
            "epochs": [epoch._asdict() for epoch in self.epochs],
            "recipe": asdict(self.recipe),
            "copies": [list(map(str, paths)) for paths in self.copies],
        }

    def __str__(self) -> str:
        if self.report:
            return self.report.text(self.summary())
        width = max(len(heading) for heading, _ in self.summary()) + 2
        return "\n".join(f"{heading:{width}}{printable(text)}" for heading, text in self.summary())

    def __repr__(self) -> str:
        return f"<TrainResult {printable(self.model)}{f': {self.report.headline()}' if self.report else ''}>"

    def _repr_html_(self) -> str:
        return self.report.html(self.summary()) if self.report else html_table(["", ""], self.summary(), text_columns=2)


def validation_line(images: int, recipe: Recipe, held_out: bool) -> tuple[str, str]:
    """Return the line that says on which images a run's figures were measured."""
    if recipe.folds:
        return "scored on", f"those {images:,} images, by {recipe.folds}-fold cross-validation"
    halves = ", each half with the epoch that the other half chose" if recipe.keep == "best" else ""
    return "scored on", format_count(images, "held-out image" if held_out else "validation image") + halves
