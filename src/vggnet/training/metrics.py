"""A run's history: each epoch's figures, and their records as CSV, as curves and for TensorBoard."""

import csv
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil, floor, log10
from pathlib import Path
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator, PercentFormatter
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from vggnet.errors import VGGError
from vggnet.plots.slide import BLUE, GREY, INK, ORANGE, save, slide
from vggnet.training.run_folder import EVENTS_PREFIX
from vggnet.utils.files import replacing

PANELS = {"Loss": ("loss", "val_loss"), "Accuracy": ("accuracy", "val_accuracy"), "Learning rate": ("lr",)}
"""The fields of `Epoch` that each panel of the curves shows."""
LINES = ("training, with augmentation", BLUE), ("validation, on centre crops", ORANGE)


class Epoch(NamedTuple):
    """One epoch's figures. Checkpoints store them in this order."""

    stage: int
    """Counted from 1, as is `epoch` within it."""
    epoch: int
    step: int
    """Steps since the run began."""
    seconds: float
    lr: float
    """The mean learning rate."""
    loss: float
    accuracy: float
    """Like `loss`, the mean over the epoch's augmented batches, of the measure that the run's `Objective` names."""
    val_loss: float | None
    val_accuracy: float | None
    """Like `val_loss`, on centre crops. Both are None without validation images."""

    @property
    def watched_accuracy(self) -> float:
        """The validation accuracy, or the training accuracy where there is none."""
        return self.accuracy if self.val_accuracy is None else self.val_accuracy

    def describe(self, measure: str) -> str:
        """Return a line for the user, in which the accuracy is called `measure`."""
        text = f"epoch {self.epoch}: loss {self.loss:.3f}, {measure} {self.accuracy:.1%}"
        if self.val_accuracy is not None:
            text += f"; validation loss {self.val_loss:.3f}, {measure} {self.val_accuracy:.1%}"
        return f"{text}; learning rate {self.lr:.2g}"

    def __str__(self) -> str:
        return self.describe("accuracy")


def select_epoch(epochs: Sequence[Epoch], keep: str) -> Epoch:
    """Return the `last` epoch, or the `best` by validation accuracy and then loss. Ties go to the later one."""
    if keep == "last":
        return epochs[-1]
    return max(epochs, key=lambda epoch: (epoch.val_accuracy or 0, -(epoch.val_loss or 0), epoch.step))


def save_history(epochs: Sequence[Epoch], path: Path) -> None:
    """Write a CSV file with a row for each epoch."""
    with replacing(path) as draft, draft.open("w", newline="") as file:
        csv.writer(file).writerows([Epoch._fields, *epochs])


def save_curves(epochs: Sequence[Epoch], keep: str, title: str, measure: str, path: Path) -> None:
    """Plot loss, accuracy and learning rate by epoch, with dotted lines between stages and a ring on the kept one."""
    kept = select_epoch([epoch for epoch in epochs if epoch.stage == epochs[-1].stage], keep)
    kept_number = epochs.index(kept) + 1
    numbers = range(1, len(epochs) + 1)
    marker_size = 5 if len(epochs) < 50 else 0
    with slide(title, f"The model kept is that of epoch {kept_number}") as figure:
        panels = figure.subplot_mosaic([["Loss", "Accuracy"], ["Learning rate", "Accuracy"]], height_ratios=(2, 1))
        for name, quantities in PANELS.items():
            axes = panels[name]
            for quantity, (label, colour) in zip(quantities, LINES, strict=False):
                if getattr(kept, quantity) is not None:
                    values = [getattr(epoch, quantity) for epoch in epochs]
                    axes.plot(numbers, values, "o-", color=colour, label=label, lw=2, ms=marker_size)
            for number, (epoch, following) in enumerate(pairwise(epochs), 1):
                if following.stage != epoch.stage:
                    axes.axvline(number + 0.5, color=GREY, linestyle=":")
            axes.set_title(
                measure[0].upper() + measure[1:] if name == "Accuracy" else name, loc="left", size=15, weight="bold"
            )
            axes.set(xlabel="" if name == "Loss" else "epoch", xlim=(0.5, len(epochs) + 0.5))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(axis="y")
        accuracy = panels["Accuracy"]
        accuracy.plot(kept_number, kept.watched_accuracy, "o", ms=13, mfc="none", color=INK, label="the model kept")
        accuracy.set_ylim(top=min(accuracy.get_ylim()[1], 1.015))
        accuracy.yaxis.set_major_formatter(PercentFormatter(1))
        powers = [log10(epoch.lr) for epoch in epochs]
        limits = 10.0 ** floor(min(powers) - 0.01), 10.0 ** ceil(max(powers) + 0.01)
        panels["Learning rate"].set(yscale="log", ylim=limits)
        panels["Learning rate"].minorticks_off()
        figure.legend(*accuracy.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=14)
    save(figure, path)


class TensorBoardLog:
    """Writes scalars to a new event file. TensorBoard forgets what an earlier process logged after `steps_done`.

    `SummaryWriter` would write from a thread of its own, which reports a full disk with a traceback.
    """

    def __init__(self, folder: Path, steps_done: int) -> None:
        self._path = folder / f"{EVENTS_PREFIX}{time.time_ns()}"
        restart = Event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))
        self._pending = [Event(file_version="brain.Event:2"), restart]

    def add_scalars(self, step: int, scalars: Mapping[str, float | None]) -> None:
        """Note the values, but for None, until the next `flush`."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items() if value is not None]
        self._pending.append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        """Append the pending events to the file."""
        try:
            with self._path.open("ab") as file:
                for event in self._pending:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise VGGError(f"cannot write {self._path}: {error.strerror}") from error
        self._pending.clear()
