"""Results drawn on or beside images: boxes, heat maps, LPIPS maps and effective receptive fields."""

from __future__ import annotations  # or `inspect.signature` fails on the names that only a type checker imports

from collections.abc import Sequence
from itertools import cycle
from math import ceil, hypot
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from vggnet import images
from vggnet.errors import VGGError
from vggnet.images.boxes import Box, Size, iou
from vggnet.plots.slide import BLUE, GREEN, INK, ORANGE, PINK, WIDTH, YELLOW, slide
from vggnet.utils.text import drawable, format_count
from vggnet.weights import Floats

if TYPE_CHECKING:
    from vggnet.effective_field import EffectiveFields
    from vggnet.tasks.locate.locator import Located

BOX_COLOURS = YELLOW, BLUE, ORANGE, GREEN, PINK
CYAN = "#00c8e8"
MIN_DIAGONAL = 500
"""A smaller image is enlarged, to give its labels room."""
MAX_HEAT_MAPS = 24


def boxes(
    picture: images.Picture, found: Sequence[Located], *, pixel_range: images.PixelRange | None = None
) -> Image.Image:
    """Return the upright image with a labelled box for each class. The first is the boldest, and lies on top."""
    image = images.read(picture, pixel_range=pixel_range)
    zoom = ceil(MIN_DIAGONAL / hypot(*image.size))
    image = images.rescale(image, zoom * min(image.size)) if zoom > 1 else image
    draw = ImageDraw.Draw(image)
    unit = hypot(*image.size) / 400  # so that lines and text grow with the image
    outlines = [[edge * zoom for edge in located.box] for located in found]
    for rank, outline in reversed(list(enumerate(outlines))):
        colour = BOX_COLOURS[rank % len(BOX_COLOURS)]
        draw.rectangle(outline, outline=colour, width=round(unit * (1.2 if rank else 2.4)))

    font = ImageFont.truetype(str(findfont(FontProperties())), 9 * unit)
    margin = 2 * unit
    label_boxes: list[Box] = []
    for text, (left, top, _, _), colour in zip(map(_caption, found), outlines, cycle(BOX_COLOURS)):
        width, height = font.getlength(text) + 2 * margin, font.size + 2 * margin
        label_box = _place_label(left, top, width, height, image.size, label_boxes)
        label_boxes.append(label_box)
        draw.rectangle(label_box, colour)
        draw.text((label_box.xmin + margin, (label_box.ymin + label_box.ymax) / 2), text, "black", font, "lm")
    return image


def _place_label(left: float, top: float, width: float, height: float, size: Size, occupied: list[Box]) -> Box:
    """Return a label's box in the image: at that corner, or else in the next free row, wrapping round to the top."""
    left = max(0, min(left, size[0] - width))
    lowest = max(0, size[1] - height)
    tops = ((min(top, lowest) + row * height) % (lowest + 1) for row in range(20))
    places = [Box(left, y, left + width, y + height) for y in tops]
    return next((place for place in places if all(iou(place, other) < 1e-3 for other in occupied)), places[0])


def heat_maps(
    picture: images.Picture,
    found: Sequence[Located],
    heat: Floats,
    title: str,
    subtitle: str,
    *,
    pixel_range: images.PixelRange | None = None,
) -> Figure:
    """Draw the image, and a panel for each class with its box and its map from the (classes, h, w) `Locator.heat`."""
    if len(found) > MAX_HEAT_MAPS:
        raise VGGError(f"a plot has room for {MAX_HEAT_MAPS} heat maps, not {len(found)}")
    image, (width, height) = images.read_sized(picture, min(heat.shape[1:]) * 2, pixel_range=pixel_range)
    extent = 0, width, height, 0
    count = len(found) + 1
    # The number of columns that makes the panels largest, in an area 2.1 times as wide as it is high.
    columns = max(range(1, count + 1), key=lambda n: min(2.1 / n / width, 1 / ceil(count / n) / height))
    with slide(drawable(title, 80), subtitle) as figure:
        panels = figure.subplots(ceil(count / columns), columns, squeeze=False).ravel()
        panels[0].imshow(image, extent=extent)
        for axes, located, values in zip(panels[1:], found, heat, strict=False):
            axes.imshow(image.convert("L"), cmap="gray", extent=extent)
            axes.imshow(values, cmap="inferno", alpha=0.65, vmin=0, vmax=1, extent=extent, interpolation="bilinear")
            box = located.box
            axes.add_patch(Rectangle(box[:2], box.xmax - box.xmin, box.ymax - box.ymin, fill=False, color="cyan", lw=2))
            axes.set_title(_caption(located), size=min(15, 54 / columns), color=INK)
        for axes in panels:
            axes.set_axis_off()
    return figure


def _caption(located: Located) -> str:
    label = drawable(located.label)
    separator = ": " if label[-1:].isdigit() else " "  # or class 1 at 77% would read as 177%
    return f"{label}{separator}{located.probability:.0%}"


def differences(pictures: Sequence[Image.Image], lpips: Floats) -> Figure:
    """Draw two images beside their (H, W) map from `LPIPS.map`."""
    with slide("Where the images differ", f"LPIPS at each pixel; its mean is {lpips.mean():.4f}") as figure:
        panels = figure.subplots(1, 3)
        for axes, title, image in zip(panels, ("A", "B", "LPIPS"), (*pictures, lpips), strict=True):
            shown = axes.imshow(image, cmap="magma", vmin=0)
            axes.set_title(title, size=17, weight="bold")
            axes.set_axis_off()
        figure.colorbar(shown, panels[-1].inset_axes((1.03, 0, 0.04, 1)))
    return figure


def effective_field(measured: EffectiveFields) -> Figure:
    """Draw each layer's theoretical and effective fields: above on the first photo, and below on the mean gradient."""
    title = f"{measured.name}: the effective receptive field"
    gradient = f"the input gradient of one position over {format_count(measured.photos, 'photo')}"
    subtitle = f"Above: both fields to scale. Below: {gradient}; brighter is stronger."
    with slide(title, subtitle, max(WIDTH, 2.2 * len(measured.fields))) as figure:
        columns = figure.subplots(2, len(measured.fields), squeeze=False).T
        for (above, below), field in zip(columns, measured.fields, strict=True):
            brightest = np.quantile(field.influence, 0.995) or None  # one outlier would leave the rest dark
            for axes, image in ((above, _spotlit(measured.example, field.theoretical)), (below, field.influence)):
                edge = len(image) / 2
                axes.imshow(image, cmap="magma", vmin=0, vmax=brightest, extent=(-edge, edge, -edge, edge))
                axes.set_axis_off()
                axes.add_patch(_centred_square(field.theoretical, ORANGE, "-"))
                axes.add_patch(_centred_square(field.effective, CYAN, "--"))
            above.set_title(field.layer, size=17, weight="bold")
            below.set_title(f"{field.effective} of {field.theoretical} pixels", size=15)
        keys = [
            Line2D([], [], color=ORANGE, lw=3, label="theoretical: every pixel that can matter"),
            Line2D([], [], color=CYAN, lw=3, ls="--", label=f"effective: {measured.mass:.0%} of the gradient"),
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=2, fontsize=15)
    return figure


def _spotlit(photo: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Return the photo, dimmed outside its central square."""
    dimmed = photo // 3
    images.centre_crop(dimmed, side)[:] = images.centre_crop(photo, side)
    return dimmed


def _centred_square(side: int, colour: str, style: str) -> Rectangle:
    return Rectangle((-side / 2, -side / 2), side, side, fill=False, edgecolor=colour, lw=2.2, ls=style, clip_on=False)
