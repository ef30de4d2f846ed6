"""Costs and the receptive field, layer by layer."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from vggnet.analysis import Comparison, Cost
from vggnet.analysis.sheet import Sheet
from vggnet.analysis.text import brief, share
from vggnet.plots.slide import BLUE, GREY, INK, ORANGE, WIDTH, heading, legend, painted, slide, subject

QUANTITIES: dict[str, tuple[Callable[[Cost], int], str]] = {
    "Parameters": (lambda cost: cost.parameters, ""),
    "Compute in MACs": (lambda cost: cost.macs, ""),
    "Activations kept in training": (lambda cost: cost.training_bytes, "B"),
}
INCHES_A_LAYER = 0.42
SLANTED: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def costs(report: Sheet | Comparison) -> Figure:
    """Where parameters, compute and memory lie."""
    sheet, bars = subject(report), painted(report)
    title = f"{heading(report)}: where the costs lie"
    with slide(title, f"Each layer's cost and its share, at {sheet.setting}", _width(len(bars))) as figure:
        for axes, (label, (of, unit)) in zip(figure.subplots(3, sharex=True), QUANTITIES.items(), strict=True):
            values, total = [of(cost) for cost, _ in bars], of(sheet.total)
            drawn = axes.bar(range(len(bars)), list(map(float, values)), color=[colour for _, (_, colour) in bars])
            shares = [f"{share(value, total):.0%}" if share(value, total) >= 0.005 else "" for value in values]
            axes.bar_label(drawn, shares, size=11, padding=1)
            axes.set_title(f"{label}: {brief(total, unit)}", loc="left", size=15, weight="bold")
            if sheet.architecture.head:
                parts = (f"{part.name} {share(of(part), total):.1%}" for part in (sheet.trunk, sheet.head))
                axes.set_title(", ".join(parts), loc="right", size=14, color=GREY)
            axes.yaxis.set(major_formatter=EngFormatter(unit), major_locator=MaxNLocator(3, integer=True))
            axes.margins(x=0.01, y=0.2)
            axes.grid(axis="y")
        axes.set_xticks(range(len(bars)), [cost.name for cost, _ in bars], **SLANTED)
        legend(figure, (kind for _, kind in bars))
    return figure


def receptive_field(report: Sheet | Comparison) -> Figure:
    """How much of the input each convolution sees."""
    sheet = subject(report)
    sheets = (sheet, report.before) if isinstance(report, Comparison) else (sheet,)
    curves = [[cost.receptive_field for cost in one.trunk_convs] for one in sheets]
    depths = range(1, max(map(len, curves)) + 1)
    subtitle = "The side of the square of input pixels on which one output of each convolution depends"
    with slide(f"{heading(report)}: receptive field by depth", subtitle, _width(len(depths))) as figure:
        axes = figure.subplots()
        for one, fields, colour, marker in zip(sheets, curves, (BLUE, ORANGE), ("o-", "s--"), strict=False):
            size = 9 if one is sheet else 6
            axes.plot(depths[: len(fields)], fields, marker, color=colour, lw=2.5, ms=size, label=one.title)
        for depth, fields_here in zip(depths, zip_longest(*curves), strict=True):
            _label_points(axes, depth, fields_here)
        side = max(sheet.input[1:])
        axes.axhline(side, color=GREY, linestyle=":")
        axes.text(0.01, side, f"the input: {side} pixels\n", transform=axes.get_yaxis_transform(), va="center", size=14)
        axes.set_ylabel("receptive field in pixels")
        axes.margins(y=0.08)
        axes.grid(axis="y")
        if len(sheets) == 1:
            axes.set_xticks(depths, [cost.name for cost in sheet.trunk_convs], **SLANTED)
        else:
            axes.set(xlabel="depth in weight layers", xticks=depths)
            axes.legend(loc="lower right", fontsize=15)
    return figure


def _label_points(axes: Axes, depth: int, fields: Sequence[int | None]) -> None:
    """The higher value above its point and the lower one below, both clear of a rising line."""
    for field in set(filter(None, fields)):
        offset, side = ((0, 9), "right") if field == max(filter(None, fields)) else ((3, -18), "left")
        colour = INK if fields.count(field) == len(fields) else (BLUE, ORANGE)[fields.index(field)]
        axes.annotate(
            str(field), (depth, field), offset, textcoords="offset points", ha=side, color=colour, weight="bold"
        )


def _width(layers: int) -> float:
    return max(WIDTH, layers * INCHES_A_LAYER + 2)
