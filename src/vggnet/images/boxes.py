"""Bounding boxes: their overlap, their regression targets, and how they move between an image and its views.

An array of boxes is (..., 4): xmin, ymin, xmax and ymax. Coordinates are those of pixels' edges, so a whole image is
(0, 0, width, height).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vggnet.architecture import Layer
from vggnet.architecture.geometry import receptive_field

Coordinates = NDArray[np.float64]
Size = tuple[int, int]
"""Width and height."""

ENOUGH_OVERLAP = 0.5
"""ILSVRC's rule: a box is right if its intersection over union with a true one is above this."""


class Box(NamedTuple):
    """One bounding box, in pixels."""

    xmin: float
    ymin: float
    xmax: float
    ymax: float

    @classmethod
    def around(cls, xs: Sequence[float], ys: Sequence[float]) -> Box:
        """Return the smallest box that holds these points."""
        return cls(min(xs), min(ys), max(xs), max(ys))


class Frame(NamedTuple):
    """Where a view lies in an image that has been rescaled to `size`."""

    size: Size
    left: int
    top: int
    width: int
    height: int
    mirrored: bool = False

    def cut(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return this view of the rescaled (H, W, C) image."""
        view = pixels[self.top : self.top + self.height, self.left : self.left + self.width]
        return view[:, ::-1] if self.mirrored else view

    def into(self, boxes: ArrayLike, original: Size) -> Coordinates:
        """Convert boxes from the coordinates of the original image to those of the view."""
        return self._flipped(np.multiply(boxes, self._zoom(original)) - (self.left, self.top) * 2)

    def out_of(self, boxes: ArrayLike, original: Size) -> Coordinates:
        """Convert boxes from the coordinates of the view to those of the original image."""
        return (self._flipped(np.asarray(boxes, float)) + (self.left, self.top) * 2) / self._zoom(original)

    def _zoom(self, original: Size) -> Coordinates:
        return np.tile(np.divide(self.size, original), 2)

    def _flipped(self, boxes: Coordinates) -> Coordinates:
        return boxes[..., [2, 1, 0, 3]] * (-1, 1, -1, 1) + (self.width, 0) * 2 if self.mirrored else boxes


def sides(boxes: Coordinates) -> Coordinates:
    """Return the boxes' widths and heights, as (..., 2)."""
    return boxes[..., 2:] - boxes[..., :2]


def middles(boxes: Coordinates) -> Coordinates:
    """Return the x and y of the boxes' centres, as (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Coordinates) -> Coordinates:
    """Return the boxes' areas, as (...). An empty box has 0."""
    areas: Coordinates = sides(boxes).clip(min=0).prod(axis=-1)
    return areas


def iou(first: ArrayLike, second: ArrayLike) -> Coordinates:
    """Return the intersection over union of two arrays of boxes, with broadcasting. It is 0 for an empty box.

    >>> float(iou((0, 0, 4, 4), (0, 0, 4, 2)))
    0.5
    """
    a, b = np.asarray(first, float), np.asarray(second, float)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(axis=-1)
    overlap: Coordinates = shared / (area(a) + area(b) - shared).clip(min=np.finfo(float).tiny)
    return overlap


def centres(layers: Sequence[Layer], height: int, width: int) -> Coordinates:
    """Return the x and y in the input on which each position of the last layer's map is centred, as (H, W, 2)."""
    field = receptive_field(layers)
    xs, ys = (field.start + field.size / 2 + field.stride * np.arange(count) for count in (width, height))
    return np.stack(np.meshgrid(xs, ys), axis=-1)


def encode(boxes: Coordinates, centre: ArrayLike, side: int) -> Coordinates:
    """Return (..., 4) regression targets: how each box's centre, width and height differ from a square window's.

    The window has that `centre` and `side`, and the unit is its side.

    >>> encode(np.array([0.0, 0.0, 100.0, 50.0]), centre=(50, 50), side=100).tolist()
    [0.0, -0.25, 0.0, -0.5]
    """
    return np.concatenate([middles(boxes) - np.asarray(centre), sides(boxes) - side], axis=-1) / side


def decode(outputs: NDArray[np.floating], centre: ArrayLike, side: int) -> Coordinates:
    """Return the boxes that (..., 4) regression outputs stand for. This is the inverse of `encode`."""
    middle = outputs[..., :2] * side + np.asarray(centre, float)
    half = (outputs[..., 2:] + 1).clip(min=0) * side / 2
    return np.concatenate([middle - half, middle + half], axis=-1)
