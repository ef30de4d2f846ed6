"""The matrices of Winograd's F(tile, kernel), by Toom-Cook interpolation (Lavin & Gray, arXiv 1509.09308).

Along one axis, `tile` outputs are `outputs @ ((weights @ w) * (inputs @ x))`, with `tile + kernel - 1` products.

Tiles of 7 divide VGG's sides from 224 down to 14 exactly. Their points are symmetric and leave out zero, which
amplifies rounding 49 times, against 201 for the usual points.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

# Products along an axis: the positive interpolation points, each also taken with a minus. An even count adds zero, and
# all add infinity. These multiples of 1/8 amplify rounding least: in two dimensions 1.7, 4.8, 21, 49, 121 times.
POINTS = {4: (1,), 6: (0.625, 1.5), 8: (0.5, 1, 2), 9: (0.25, 0.625, 1.125, 2.25), 10: (0.375, 0.875, 1.25, 2.375)}

TILES = {3: (2, 4, 6, 7, 8), 5: (4,)}
"""The tile sides that are compiled for each kernel size."""
INTEGER_TILES = (4, 6, 7)
"""Those whose 3x3 weights can be quantized."""


class Matrices(NamedTuple):
    """The three transforms. Their products are in the order of `pairs` points, each with its negative, and the rest."""

    inputs: NDArray[np.float64]
    weights: NDArray[np.float64]
    outputs: NDArray[np.float64]
    pairs: int


def matrices(span: int, kernel: int) -> Matrices:
    """Return the transforms for `span` inputs along an axis.

    >>> inputs, weights, outputs, _ = matrices(span=4, kernel=3)
    >>> outputs @ ((weights @ [1, 0, -1]) * (inputs @ [1, 2, 4, 8]))
    array([-3., -6.])
    """
    points = [sign * point for point in POINTS[span] for sign in (1, -1)]
    if span % 2 == 0:
        points.append(0)

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(np.array(points, float), count, increasing=True), np.eye(count)[-1]])

    # Lagrange's denominators go into the output matrix. The other two are then exact in float32, and cheaper.
    vanishing = [polyfromroots([other for other in points if other != point]) for point in points]
    denominators = np.array([*map(polyval, points, vanishing, strict=True), 1])
    inputs = np.vstack([*(np.append(row, 0) for row in vanishing), polyfromroots(points)])
    return Matrices(inputs, powers(kernel), powers(span - kernel + 1).T / denominators, len(POINTS[span]))
