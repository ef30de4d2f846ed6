"""Where two pictures differ."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from PIL import Image

from vggnet.plots.slide import slide
from vggnet.weights import Floats


def differences(pictures: Sequence[Image.Image], lpips: Floats) -> Figure:
    with slide("Where the pictures differ", f"LPIPS at each pixel; its mean is {lpips.mean():.4f}") as figure:
        panels = figure.subplots(1, 3)
        for axes, title, picture in zip(panels, ("A", "B", "LPIPS"), (*pictures, lpips), strict=True):
            shown = axes.imshow(picture, cmap="magma", vmin=0)
            axes.set_title(title, size=17, weight="bold")
            axes.set_axis_off()
        figure.colorbar(shown, panels[-1].inset_axes((1.03, 0, 0.04, 1)))
    return figure
