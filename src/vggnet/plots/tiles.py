"""Grids of small pictures with captions, and no title: filters, feature maps and the like. Lengths are in inches."""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from vggnet.images.protocols import Pixels
from vggnet.plots.slide import GREY, STYLE, Plot
from vggnet.utils.text import drawable

DPI = 128
"""A power of two, so that a size in pixels survives its conversion to inches."""
PAGE_WIDTH, MIN_TILE_WIDTH, MAX_TILE_SIDE = 10.5, 0.55, 3.5
MARGIN, HEADING, CAPTION, COLOUR_BAR = 0.12, 0.34, 0.25, 0.8
GAP = 0.05
"""Between columns, as a share of a tile's width."""
HEADING_POINTS, CAPTION_POINTS = 13, 11
LETTER_WIDTH = 0.55 / 72
"""Of an average letter, for each point of its size."""
LINES = "#b4bac1"
"""The colour of values that are not a number, such as the lines of a mosaic."""


class ColourScale(NamedTuple):
    """A Matplotlib colour map, and the values at its ends."""

    colours: str
    low: float
    high: float


class Grid(NamedTuple):
    """Tiles of one shape, with a caption under each."""

    tiles: Sequence[NDArray[Any]]
    """Each is (H, W, 3) RGB or, with a `scale`, (H, W) values."""
    captions: Sequence[str]
    heading: str = ""
    scale: ColourScale | None = None
    smooth: bool = False
    """Whether the tiles are pictures to interpolate, and not values to draw as squares."""
    columns: int = 8
    """The most in a row, unless there are so many tiles that the grid would be much higher than wide."""


class _Layout(NamedTuple):
    columns: int
    rows: int
    tile_width: float
    tile_height: float

    @property
    def column_width(self) -> float:
        return self.tile_width * (1 + GAP)

    @property
    def width(self) -> float:
        return (self.columns - 1) * self.column_width + self.tile_width

    @property
    def row_height(self) -> float:
        return self.tile_height + CAPTION + MARGIN / 2


def sheet(grids: Sequence[Grid]) -> Plot:
    """Draw the grids one above the other."""
    layouts = [_lay_out(grid) for grid in grids]
    heights = [
        HEADING * bool(grid.heading) + own.rows * own.row_height for grid, own in zip(grids, layouts, strict=True)
    ]
    content_width = max(
        max(own.width + COLOUR_BAR * bool(grid.scale), len(grid.heading) * HEADING_POINTS * LETTER_WIDTH)
        for grid, own in zip(grids, layouts, strict=True)
    )
    width, height = content_width + 2 * MARGIN, sum(heights) + MARGIN
    with matplotlib.rc_context(STYLE):
        figure = Plot(figsize=(width, height), dpi=DPI, facecolor="white")
        page = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))  # one for all, since axes are slow
        page.set_axis_off()
        for grid, layout, top in zip(grids, layouts, np.cumsum([MARGIN, *heights]), strict=False):
            _draw_grid(page, grid, layout, top)
    return figure


def picture(pixels: Pixels) -> Plot:
    """Return a figure that is this image alone, pixel for pixel."""
    figure = Plot(figsize=(pixels.shape[1] / DPI, pixels.shape[0] / DPI), dpi=DPI)
    figure.add_axes((0, 0, 1, 1)).imshow(pixels, interpolation="none").axes.set_axis_off()
    return figure


def mosaic(parts: NDArray[Any], blank: float) -> NDArray[Any]:
    """Return (N, h, w, ...) parts as one nearly square tile, with thin lines of `blank` between them.

    >>> mosaic(np.ones((4, 30, 30)), np.nan).shape
    (61, 61)
    """
    columns = ceil(sqrt(len(parts)))
    rows = ceil(len(parts) / columns)
    gap = int(parts.shape[1:3] != (1, 1))
    zoom = ceil(24 / columns**0.5 / max(parts.shape[1:3])) if gap else 1  # or the lines would be as wide as a value
    parts = parts.repeat(zoom, axis=1).repeat(zoom, axis=2)
    padding = [(0, rows * columns - len(parts)), (gap, 0), (gap, 0)] + [(0, 0)] * (parts.ndim - 3)
    cells = np.pad(parts, padding, constant_values=blank)
    whole = np.vstack([np.hstack(list(row)) for row in np.split(cells, rows)])
    return whole[gap:, gap:]


def coloured(values: NDArray[Any], colours: str) -> Pixels:
    """Return (H, W) values from 0 to 1 in the colours of a Matplotlib colour map."""
    pixels: Pixels = matplotlib.colormaps[colours](values, bytes=True)[..., :3]
    return pixels


def _lay_out(grid: Grid) -> _Layout:
    count, (height, width) = len(grid.tiles), grid.tiles[0].shape[:2]
    columns = min(count, grid.columns * max(1, round(sqrt(count) / grid.columns)))
    tile_width = min(max(PAGE_WIDTH / (columns + (columns - 1) * GAP), MIN_TILE_WIDTH), MAX_TILE_SIDE)
    return _Layout(columns, ceil(count / columns), tile_width, min(tile_width * height / width, MAX_TILE_SIDE))


def _draw_grid(page: Axes, grid: Grid, layout: _Layout, top: float) -> None:
    if grid.heading:
        heading = drawable(grid.heading, len(grid.heading))
        page.text(MARGIN, top + HEADING / 2, heading, size=HEADING_POINTS, va="center")
        top += HEADING
    norm = Normalize(grid.scale.low, grid.scale.high) if grid.scale else None
    colours = matplotlib.colormaps[grid.scale.colours].with_extremes(bad=LINES) if grid.scale else None
    longest = max(map(len, grid.captions)) * LETTER_WIDTH
    points = np.clip(layout.tile_width / longest, 0.7 * CAPTION_POINTS, CAPTION_POINTS)
    for number, (tile, caption) in enumerate(zip(grid.tiles, grid.captions, strict=True)):
        row, column = divmod(number, layout.columns)
        centre = MARGIN + column * layout.column_width + layout.tile_width / 2
        bottom = top + row * layout.row_height + layout.tile_height
        half_width = layout.tile_height * tile.shape[1] / tile.shape[0] / 2  # a tall tile does not fill its cell
        extent = centre - half_width, centre + half_width, bottom, bottom - layout.tile_height
        page.imshow(tile, colours, norm, extent=extent, interpolation="bicubic" if grid.smooth else "auto")
        caption = drawable(caption, round(layout.tile_width / points / LETTER_WIDTH))
        page.text(centre, bottom + CAPTION / 2, caption, size=points, ha="center", va="center_baseline")
    if grid.scale:
        length = min((layout.rows - 1) * layout.row_height + layout.tile_height, MAX_TILE_SIDE)
        bar = page.inset_axes((layout.width + 2 * MARGIN, top, MARGIN, length), transform=page.transData)
        page.figure.colorbar(ScalarMappable(norm, colours), bar, ticks=MaxNLocator("auto"), format="%g")
        bar.tick_params(labelsize=9, colors=GREY)
