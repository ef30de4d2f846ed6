"""Plots of an architecture: its feature maps, its costs and its receptive field. Lengths are in inches."""

from collections.abc import Iterable, Sequence
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Polygon
from matplotlib.ticker import EngFormatter, MaxNLocator

from vggnet.analysis import Comparison
from vggnet.analysis.costs import Cost, CostSheet
from vggnet.analysis.text import format_si, share
from vggnet.architecture import BatchNorm, Conv, Dropout, FullyConnected, ReLU, Window
from vggnet.architecture.layers import KIND_NAMES
from vggnet.errors import VGGError
from vggnet.plots.slide import BLUE, GREEN, GREY, HEIGHT, INK, ORANGE, PINK, PLUM, WIDTH, YELLOW, slide


class LegendKey(NamedTuple):
    """A kind of layer in the legend."""

    label: str
    colour: str


INPUT_KEY, ADDED_KEY, OTHER_KEY = LegendKey("input", "#c4cad1"), LegendKey("added", PLUM), LegendKey("other", GREY)
KEYS_BY_KIND = {
    "conv": LegendKey("convolution", BLUE),
    "branched_conv": LegendKey("convolution with branches", BLUE),
    "max_pool": LegendKey("max pool", ORANGE),
    "average_pool": LegendKey("average pool", YELLOW),
    "global_average_pool": LegendKey("global average pool", YELLOW),
    "global_max_pool": LegendKey("global max pool", ORANGE),
    "l2_pool": LegendKey("L2 pool", YELLOW),
    "lrn": LegendKey("local response normalisation", PINK),
    "fc": LegendKey("fully connected", GREEN),
}
HIDDEN_LAYERS = ReLU, Dropout, BatchNorm
"""They are not drawn, and count with the layer before."""
MAX_DRAWN_LAYERS = 100

MAX_BOX_SIDE, MIN_BOX_SIDE = 2.7, 0.16
SLANT = np.array([0.26, 0.3])
"""How far a box's far edge lies to the right and above, for each inch of its depth."""
MARGIN, GAP, CENTRE_LINE = 0.45, 0.22, 4.2
TIMES = "\N{MULTIPLICATION SIGN}"

COST_PANELS = (  # the title, the field of `Cost`, and its unit
    ("Parameters", "parameters", ""),
    ("Compute in MACs", "macs", ""),
    ("Activations kept in training", "training_bytes", "B"),
)
INCHES_PER_LAYER = 0.42
SLANTED_LABELS: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def architecture(report: CostSheet | Comparison) -> Figure:
    """Draw each layer's output as a box. Sizes are compressed, so that 224 and 7 fit one page."""
    sheet = _sheet_to_draw(report)
    boxes = [(sheet.before(sheet.layers[0].name), INPUT_KEY), *_drawn_layers(report)]
    largest = max(max(cost.output[1:]) for cost, _ in boxes)

    def length(side: int) -> float:
        return max(MIN_BOX_SIDE, MAX_BOX_SIDE * float((side / largest) ** 0.55))

    # Consecutive maps of one height and width are drawn as one stack.
    stacks = [(size, list(stack)) for size, stack in groupby(boxes, lambda box: box[0].output[1:])]
    spacing = sum(length(map_width) * SLANT[0] + GAP for (_, map_width), _ in stacks) - GAP + 2 * MARGIN
    thickness = sum(_thickness(cost) for cost, _ in boxes)
    stretch = min(max((WIDTH - spacing) / thickness, 0.8), 2.4)
    width = max(WIDTH, spacing + stretch * thickness)

    counts = f"{format_si(sheet.parameters)} parameters, {format_si(sheet.macs // sheet.batch)} MACs"
    subtitle = f"{sheet.depth} weight layers, {counts}. Above each output: its size. Below: layer, window, channels."
    with slide(_heading(report), subtitle, width) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, HEIGHT))
        axes.set_axis_off()
        x = (width - spacing - stretch * thickness) / 2 + MARGIN
        for (map_height, map_width), stack in stacks:
            height, depth = length(map_height), length(map_width) * SLANT
            left, bottom = x, CENTRE_LINE - (height + depth[1]) / 2
            for cost, key in stack:
                step = stretch * _thickness(cost)
                _draw_box(axes, np.array([x, bottom]), step - 0.04, height, depth, key.colour)
                label = f"{'input' if key is INPUT_KEY else _layer_label(sheet, cost.name)}, {cost.output.channels}"
                size = min(12, 270 / len(label))
                axes.text(x + step / 2 - 0.01, bottom - 0.1, label, rotation=90, ha="center", va="top", size=size)
                x += step
            above = (left + x) / 2 + depth[0] - 0.03, bottom + height + depth[1] + 0.1
            axes.text(*above, f"{map_height}{TIMES}{map_width}", ha="center", size=14, weight="bold")
            x += depth[0] + GAP
        _add_legend(figure, (key for _, key in boxes))
    return figure


def costs(report: CostSheet | Comparison) -> Figure:
    """Draw each layer's parameters, compute and training memory as bar charts."""
    sheet = _sheet_to_draw(report)
    layers, keys = zip(*_drawn_layers(report), strict=True)
    title = f"{_heading(report)}: where the costs lie"
    with slide(title, f"Each layer's cost and its share, at {sheet.setting}", _chart_width(len(layers))) as figure:
        for axes, (label, field, unit) in zip(figure.subplots(3, sharex=True), COST_PANELS, strict=True):
            values, total = [getattr(cost, field) for cost in layers], getattr(sheet.total, field)
            bars = axes.bar(range(len(layers)), list(map(float, values)), color=[key.colour for key in keys])
            shares = [f"{share(value, total):.0%}" if share(value, total) >= 0.005 else "" for value in values]
            axes.bar_label(bars, shares, size=11, padding=1)
            axes.set_title(f"{label}: {format_si(total, unit)}", loc="left", size=15, weight="bold")
            if sheet.architecture.head:
                parts = (f"{part.name} {share(getattr(part, field), total):.1%}" for part in (sheet.trunk, sheet.head))
                axes.set_title(", ".join(parts), loc="right", size=14, color=GREY)
            axes.yaxis.set(major_formatter=EngFormatter(unit), major_locator=MaxNLocator(3, integer=True))
            axes.margins(x=0.01, y=0.2)
            axes.grid(axis="y")
        axes.set_xticks(range(len(layers)), [cost.name for cost in layers], **SLANTED_LABELS)
        _add_legend(figure, keys)
    return figure


def receptive_field(report: CostSheet | Comparison) -> Figure:
    """Draw each convolution's receptive field against its depth. A comparison has a curve for each architecture."""
    sheet = _sheet_to_draw(report)
    sheets = (sheet, report.before) if isinstance(report, Comparison) else (sheet,)
    curves = [[cost.receptive_field for cost in each.trunk_convs] for each in sheets]
    depths = range(1, max(map(len, curves)) + 1)
    subtitle = "The side of the square of input pixels on which one output of each convolution depends"
    with slide(f"{_heading(report)}: receptive field by depth", subtitle, _chart_width(len(depths))) as figure:
        axes = figure.subplots()
        for each, curve, colour, marker in zip(sheets, curves, (BLUE, ORANGE), ("o-", "s--"), strict=False):
            size = 9 if each is sheet else 6
            axes.plot(depths[: len(curve)], curve, marker, color=colour, lw=2.5, ms=size, label=each.title)
        for depth, fields in zip(depths, zip_longest(*curves), strict=True):
            _label_points(axes, depth, fields)
        side = max(sheet.input[1:])
        axes.axhline(side, color=GREY, linestyle=":")
        axes.text(0.01, side, f"the input: {side} pixels\n", transform=axes.get_yaxis_transform(), va="center", size=14)
        axes.set_ylabel("receptive field in pixels")
        axes.margins(y=0.08)
        axes.grid(axis="y")
        if len(sheets) == 1:
            axes.set_xticks(depths, [cost.name for cost in sheet.trunk_convs], **SLANTED_LABELS)
        else:
            axes.set(xlabel="depth in weight layers", xticks=depths)
            axes.legend(loc="lower right", fontsize=15)
    return figure


def _sheet_to_draw(report: CostSheet | Comparison) -> CostSheet:
    """Return the report's own costs, or a comparison's `after`. Refuse a network that is too deep to draw."""
    sheet = report.after if isinstance(report, Comparison) else report
    count = len(sheet.grouped(*HIDDEN_LAYERS))
    if count > MAX_DRAWN_LAYERS:
        raise VGGError(f"a plot has room for {MAX_DRAWN_LAYERS} layers, and {sheet.title} has {count}")
    return sheet


def _drawn_layers(report: CostSheet | Comparison) -> list[tuple[Cost, LegendKey]]:
    """Return the layers to draw, each with its key. A comparison's added layers have their own."""
    sheet = _sheet_to_draw(report)
    added = report.added if isinstance(report, Comparison) else []
    layers = sheet.grouped(*HIDDEN_LAYERS)
    return [(cost, ADDED_KEY if cost.name in added else _legend_key(sheet, cost.name)) for cost in layers]


def _legend_key(sheet: CostSheet, name: str) -> LegendKey:
    layer = sheet.layer(name)
    if isinstance(layer, FullyConnected) and sheet.architecture.shapes()[name].height > 1:
        return KEYS_BY_KIND["conv"]  # as in the head of Network in Network
    return KEYS_BY_KIND.get(KIND_NAMES[type(layer)], OTHER_KEY)


def _heading(report: CostSheet | Comparison) -> str:
    return f"{report.after.title} against {report.before.title}" if isinstance(report, Comparison) else report.title


def _add_legend(figure: Figure, keys: Iterable[LegendKey]) -> None:
    patches = [Patch(color=key.colour, label=key.label) for key in dict.fromkeys(keys)]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), fontsize=14)


def _chart_width(layer_count: int) -> float:
    return max(WIDTH, layer_count * INCHES_PER_LAYER + 2)


def _thickness(cost: Cost) -> float:
    return max(0.24, 0.085 * float(cost.output.channels**0.24))


def _layer_label(sheet: CostSheet, name: str) -> str:
    layer = sheet.layer(name)
    dilation = f" dilated by {layer.dilation}" if isinstance(layer, Conv) and layer.dilation > 1 else ""
    return f"{name}, {layer.kernel}{TIMES}{layer.kernel_shape[1]}{dilation}" if isinstance(layer, Window) else name


def _draw_box(axes: Axes, corner: np.ndarray, thickness: float, height: float, depth: np.ndarray, colour: str) -> None:
    """Draw a box's front, its lighter top and its darker side, from the front's lower left corner."""
    right, up = np.array([thickness, 0]), np.array([0, height])
    rgb = np.array(to_rgb(colour))

    def draw_face(origin: np.ndarray, edge: np.ndarray, other_edge: np.ndarray, shade: np.ndarray) -> None:
        points = [origin, origin + edge, origin + edge + other_edge, origin + other_edge]
        axes.add_patch(Polygon(points, facecolor=tuple(shade), edgecolor=INK, linewidth=0.6, joinstyle="round"))

    draw_face(corner, right, up, rgb)
    draw_face(corner + up, right, depth, 0.5 + rgb / 2)
    draw_face(corner + right, depth, up, rgb * 0.78)


def _label_points(axes: Axes, depth: int, fields: Sequence[int | None]) -> None:
    """Write the higher value above its point and the lower one below, both clear of a rising line."""
    for field in set(filter(None, fields)):
        offset, align = ((0, 9), "right") if field == max(filter(None, fields)) else ((3, -18), "left")
        colour = INK if fields.count(field) == len(fields) else (BLUE, ORANGE)[fields.index(field)]
        point = depth, field
        axes.annotate(str(field), point, offset, textcoords="offset points", ha=align, color=colour, weight="bold")
