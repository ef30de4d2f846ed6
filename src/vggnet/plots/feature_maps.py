"""The architecture as stacked feature maps. Lengths are in inches."""

from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from vggnet.analysis import Comparison, Cost
from vggnet.analysis.sheet import Sheet
from vggnet.analysis.text import brief
from vggnet.architecture import Window
from vggnet.plots.slide import HEIGHT, INK, WIDTH, heading, legend, painted, slide, subject

TALLEST, SHORTEST = 2.7, 0.16
SLANT = np.array([0.26, 0.3])
"""How far a box's far edge lies to the right and above, for each inch of its depth."""
MARGIN, GAP, AXIS = 0.45, 0.22, 4.2
TIMES = "\N{MULTIPLICATION SIGN}"
INPUT = ("input", "#c4cad1")


def architecture(report: Sheet | Comparison) -> Figure:
    """Each layer's output as a box. Sizes are compressed, so that 224 and 7 fit one page."""
    sheet = subject(report)
    boxes = [(sheet.before(sheet.layers[0].name), INPUT), *painted(report)]
    largest = max(max(cost.output[1:]) for cost, _ in boxes)

    def length(side: int) -> float:
        return max(SHORTEST, TALLEST * float((side / largest) ** 0.55))

    runs = [list(run) for _, run in groupby(boxes, lambda box: box[0].output[1:])]
    spacing = sum(length(run[0][0].output.width) * SLANT[0] + GAP for run in runs) - GAP + 2 * MARGIN
    thickness = sum(_thickness(cost) for cost, _ in boxes)
    stretch = min(max((WIDTH - spacing) / thickness, 0.8), 2.4)
    width = max(WIDTH, spacing + stretch * thickness)

    macs = sheet.macs // sheet.batch
    facts = f"{sheet.depth} weight layers, {brief(sheet.parameters)} parameters, {brief(macs)} MACs."
    with slide(
        heading(report), f"{facts} Above each output: its size. Below: layer, window, channels.", width
    ) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, HEIGHT))
        axes.set_axis_off()
        x = (width - spacing - stretch * thickness) / 2 + MARGIN
        for run in runs:
            shape = run[0][0].output
            height, far = length(shape.height), length(shape.width) * SLANT
            start, bottom = x, AXIS - (height + far[1]) / 2
            for cost, kind in run:
                step = stretch * _thickness(cost)
                _box(axes, np.array([x, bottom]), step - 0.04, height, far, kind[1])
                label = f"{'input' if kind is INPUT else _label(sheet, cost)}, {cost.output.channels}"
                size = min(12, 270 / len(label))
                axes.text(x + step / 2 - 0.01, bottom - 0.1, label, rotation=90, ha="center", va="top", size=size)
                x += step
            above = (start + x) / 2 + far[0] - 0.03, bottom + height + far[1] + 0.1
            axes.text(*above, f"{shape.height}{TIMES}{shape.width}", ha="center", size=14, weight="bold")
            x += far[0] + GAP
        legend(figure, (kind for _, kind in boxes))
    return figure


def _thickness(cost: Cost) -> float:
    return max(0.24, 0.085 * float(cost.output.channels**0.24))


def _label(sheet: Sheet, cost: Cost) -> str:
    layer = sheet.layer(cost.name)
    return f"{cost.name}, {layer.kernel}{TIMES}{layer.kernel}" if isinstance(layer, Window) else cost.name


def _box(axes: Axes, corner: np.ndarray, thickness: float, height: float, far: np.ndarray, colour: str) -> None:
    right, up, rgb = np.array([thickness, 0]), np.array([0, height]), np.array(to_rgb(colour))
    faces = (corner, right, up, rgb), (corner + up, right, far, 0.5 + rgb / 2), (corner + right, far, up, rgb * 0.78)
    for origin, one, other, shade in faces:
        points = [origin, origin + one, origin + one + other, origin + other]
        axes.add_patch(Polygon(points, facecolor=tuple(shade), edgecolor=INK, linewidth=0.6, joinstyle="round"))
