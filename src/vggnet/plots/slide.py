"""What the plots share: the page, the colours, and saving or showing them."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from vggnet.utils.files import save_figure
from vggnet.utils.text import drawable

WIDTH, HEIGHT = 40 / 3, 7.5
"""In inches."""
MAX_TITLE_LENGTH = 200

BLUE, ORANGE, GREEN, PINK, YELLOW, PLUM = "#3a94d0", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#8a1c7c"
INK, GREY = "#22262b", "#666d75"
STYLE: dict[Any, Any] = {
    "font.size": 13,
    "text.color": INK,
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e4e7ea",
    "legend.frameon": False,
}


class Plot(Figure):
    """A figure that shows itself in a notebook. Matplotlib's own do so only once pyplot has chosen a back end."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png", bbox_inches="tight")
        return content.getvalue()


@contextmanager
def slide(title: str, subtitle: str, width: float = WIDTH) -> Iterator[Figure]:
    """Yield a titled figure of 16:9, or wider. Its content lays itself out below the titles."""
    title, subtitle = drawable(title, MAX_TITLE_LENGTH), drawable(subtitle, MAX_TITLE_LENGTH)
    with matplotlib.rc_context(STYLE):
        figure = Plot(figsize=(width, HEIGHT), facecolor="white")
        figure.set_layout_engine("constrained", rect=(0.02, 0.01, 0.96, 0.85))
        figure.text(0.4 / width, 0.935, title, size=min(24, 108 * width / len(title)), weight="bold")
        figure.text(0.4 / width, 0.885, subtitle, size=min(15, 120 * width / len(subtitle)), color=GREY)
        yield figure


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure to a file, whose extension sets the format. A PNG slide is 1920x1080."""
    save_figure(figure, path, dpi=144)
