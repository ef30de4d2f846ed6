"""The plots of an evaluation report: ROC, precision-recall, reliability, predicted against true, and mistakes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from vggnet.analysis.text import format_si
from vggnet.plots.slide import BLUE, GREEN, GREY, INK, ORANGE, PINK, PLUM, STYLE, Plot
from vggnet.utils.text import drawable

type Values = NDArray[Any]

COLOURS = BLUE, ORANGE, GREEN, PINK, PLUM, INK, "#d55e00", "#b5a900", "#56d4e9", "#8c6d46"
NAMED_CURVES, GREY_CURVES = 5, 100
"""With more classes than colours, this many of the worst are named, and at most this many others are drawn."""
MAX_SCATTER_PLOTS = 9
UNIT_RANGE = -0.02, 1.02


class Curve(NamedTuple):
    """One class's ROC or precision-recall curve."""

    label: str
    area: float
    xy: tuple[Values, Values]
    point: tuple[float, float] | None
    """Where the model's answers lie."""


class Panel(NamedTuple):
    """One mistake on the sheet."""

    path: Path
    truth: str
    prediction: str
    image: Image.Image | None = None
    heat: Values | None = None
    """(h, w), from 0 to 1."""


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE | {"font.size": 11}):
        yield Plot(figsize=(width, height), facecolor="white")


def roc(curves: Sequence[Curve]) -> Figure:
    """Draw each class's ROC curve against the rest."""
    with _figure(5, 5) as figure:
        axes = figure.add_subplot(title="ROC curves", xlabel="false positive rate", ylabel="true positive rate")
        _draw_diagonal(axes)
        _draw_curves(axes, curves, "AUC", "default")
    return figure


def precision_recall(curves: Sequence[Curve]) -> Figure:
    """Draw each class's precision against its recall, which falls along a curve."""
    with _figure(5, 5) as figure:
        axes = figure.add_subplot(title="Precision-recall curves", xlabel="recall", ylabel="precision")
        _draw_curves(axes, curves, "average precision", "steps-post")
    return figure


def _draw_curves(axes: Axes, curves: Sequence[Curve], measure: str, drawstyle: str) -> None:
    title = f"{measure}; a dot marks\nthe model's answers"
    if len(curves) > len(COLOURS):
        ranked = sorted(curves, key=lambda curve: curve.area)
        curves, others = ranked[:NAMED_CURVES], ranked[NAMED_CURVES:]
        drawn = others[:: ceil(len(others) / GREY_CURVES)]
        for curve in drawn:
            (line,) = axes.plot(*curve.xy, color=GREY, alpha=0.3, lw=0.8, drawstyle=drawstyle)
        line.set_label(f"{len(others):,} others" if len(drawn) == len(others) else f"{len(drawn)} of the others")
        title = f"The {NAMED_CURVES} of {len(ranked):,} with the lowest\n{title}"
    for curve, colour in zip(curves, COLOURS, strict=False):
        label = f" {drawable(curve.label)}: {curve.area:.3f}"  # a legend hides what starts with an underscore
        axes.plot(*curve.xy, color=colour, lw=1.8, drawstyle=drawstyle, label=label)
        if curve.point:
            axes.plot(*curve.point, "o", color=colour, markeredgecolor="white", markersize=8, zorder=3)
    axes.set(xlim=UNIT_RANGE, ylim=UNIT_RANGE, aspect=1)
    axes.grid()
    axes.legend(title=title, loc="upper left", bbox_to_anchor=(1.02, 1), alignment="left")


def _draw_diagonal(axes: Axes, label: str | None = None) -> None:
    axes.axline((0, 0), slope=1, color=GREY, lw=1, ls="--", label=label)


def reliability(
    stated: Values,
    observed: Values,
    intervals: Sequence[tuple[float, float]],
    counts: Values,
    error: float,
    subject: str,
) -> Figure:
    """Draw how often the probabilities in each bin came true, with its interval, above the bins' counts."""
    with _figure(5, 6.2) as figure:
        axes, below = figure.subplots(2, sharex=True, height_ratios=(5, 1), gridspec_kw={"hspace": 0.08})
        _draw_diagonal(axes, "perfect calibration")
        spread = abs(np.transpose(intervals) - observed)
        axes.errorbar(stated, observed, spread, fmt="o", color=BLUE, capsize=3, label="observed, with 95% interval")
        axes.set(title=f"Reliability: calibration error {error:.1%}", ylabel="share that came true")
        axes.set(xlim=UNIT_RANGE, ylim=UNIT_RANGE)
        axes.grid()
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1))
        bars = below.bar(stated, counts, 0.02, color=BLUE)
        below.bar_label(bars, [format_si(count).replace(" ", "") for count in counts], size=8)
        below.set(xlabel=f"predicted probability of {subject}", ylabel="count", yticks=[], ymargin=0.3)
    return figure


def predicted_against_true(
    labels: Sequence[str], truth: Values, predicted: Values, r2: Sequence[float | None]
) -> Figure:
    """Draw a scatter plot for each column of two (N, C) arrays, or for those with the lowest R² if there are many."""
    worst = sorted(range(len(labels)), key=lambda index: (r2[index] is None, r2[index]))
    shown = sorted(worst[:MAX_SCATTER_PLOTS])
    columns = min(3, len(shown))
    rows = ceil(len(shown) / columns)
    opacity = float(np.clip(10 / np.sqrt(len(truth)), 0.05, 0.7))
    with _figure(4.6 * columns, 4.6 * rows) as figure:
        figure.set_layout_engine("constrained")
        for place, index in enumerate(shown, 1):
            title = drawable(labels[index]) + ("" if r2[index] is None else f": R² {r2[index]:.3f}")
            axes = figure.add_subplot(rows, columns, place, title=title, xlabel="true", ylabel="predicted")
            axes.plot(truth[:, index], predicted[:, index], "o", color=BLUE, alpha=opacity, markersize=5, mew=0)
            ends = (*axes.get_xlim(), *axes.get_ylim())
            axes.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)), aspect=1)
            _draw_diagonal(axes)
            axes.grid()
        if len(shown) < len(labels):
            figure.suptitle(f"The {len(shown)} of {len(labels):,} outputs with the lowest R²")
    return figure


def mistakes(panels: Sequence[Panel]) -> Figure:
    """Draw each image beside its heat map, under its true and its predicted label."""
    columns = min(3, len(panels))
    rows = ceil(len(panels) / columns)
    side, caption, gap = 2.1, 0.7, 0.3  # inches
    width, height = columns * (2 * side + gap), rows * (side + caption)
    with _figure(width, height) as figure:
        title = "The worst mistakes"
        if any(panel.heat is not None for panel in panels):
            title += ". Bright areas raised the output that was wrong (Grad-CAM)."
        figure.text(0, 1 + 0.1 / height, title, size=13 if columns > 1 else 8, weight="bold")
        for index, panel in enumerate(panels):
            left, top = index % columns * (2 * side + gap), height - index // columns * (side + caption)
            name = drawable(str(panel.path), 1000)
            lines = [
                (name if len(name) <= 56 else f"…{name[-55:]}", 8, GREY),
                (drawable(panel.truth, 48), 10.5, INK),
                (drawable(panel.prediction, 52), 10.5, PLUM),
            ]
            for number, (text, size, colour) in enumerate(lines):
                figure.text(left / width, (top - 0.25 - 0.19 * number) / height, text, size=size, color=colour)
            if panel.image:
                box = left / width, (top - caption - side) / height, 2 * side / width, side / height
                axes = figure.add_axes(box, anchor="NW")
                axes.imshow(_beside_heat(panel.image, panel.heat))
                axes.set_axis_off()
    return figure


def _beside_heat(image: Image.Image, heat: Values | None) -> Values:
    if heat is None:
        return np.asarray(image)
    colours = Image.fromarray(matplotlib.colormaps["inferno"](heat, bytes=True)[..., :3]).resize(image.size)
    overlay = Image.blend(image.convert("L").convert("RGB"), colours, 0.65)
    return np.hstack([np.asarray(image), np.asarray(overlay)])
