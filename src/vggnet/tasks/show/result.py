"""What `show` returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vggnet.images import Picture
from vggnet.utils.files import PICTURE_FORMATS, check_suffix, replacing, save_figure
from vggnet.utils.text import first_few

if TYPE_CHECKING:
    from vggnet.plots.slide import Plot

JPEG_OPTIONS = {"quality": 85, "optimize": True}


class Shown:
    """A look inside a network: its `arrays` by name, and a `figure` of them, which a notebook displays."""

    def __init__(
        self,
        arrays: Mapping[str, NDArray[Any]],
        draw: Callable[[], Plot],
        unreadable: Sequence[tuple[Picture, str]] = (),
    ) -> None:
        self.arrays = dict(arrays)
        self.unreadable = list(unreadable)
        """The images that a search for patches skipped, each with the cause."""
        self._draw = draw

    @cached_property
    def figure(self) -> Plot:
        """A Matplotlib figure, drawn at first use."""
        return self._draw()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure as PNG, JPEG, SVG or PDF, or the arrays as .npz. The extension decides."""
        target = Path(path).expanduser()
        check_suffix(target, *PICTURE_FORMATS, ".npz")
        if target.suffix.lower() == ".npz":
            with replacing(target) as draft, draft.open("wb") as file:
                np.savez(file, allow_pickle=False, **self.arrays)
        else:
            options = {"pil_kwargs": JPEG_OPTIONS} if target.suffix.lower() in (".jpg", ".jpeg") else {}
            save_figure(self.figure, target, PICTURE_FORMATS, **options)

    def _repr_png_(self) -> bytes:
        return self.figure._repr_png_()

    def __repr__(self) -> str:
        shapes = [f"{name}: {array.shape}" for name, array in self.arrays.items()]
        skipped = f"; {len(self.unreadable):,} unreadable" if self.unreadable else ""
        return f"<Shown {first_few(shapes, 8)}{skipped}>"
