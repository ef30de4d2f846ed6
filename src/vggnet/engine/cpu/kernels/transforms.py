"""Winograd's three transforms, one axis at a time, on vectors of channels."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

from vggnet.engine.cpu.kernels.finish import Finisher
from vggnet.engine.cpu.kernels.simd import Int, Pointer, Vector, cases, choose, loop, routine, stack, when
from vggnet.engine.cpu.target import DEPTH, LANES, LINE, PANEL
from vggnet.engine.cpu.toom_cook import POINTS, TILES, matrices

WIDEST = max(POINTS)
WEIGHT_PLANE = DEPTH * PANEL + LINE
"""Floats between the weights of one product and the next. The extra line spreads them over the cache's sets."""


def _dot(factors: Iterable[float], values: Iterable[Vector]) -> Vector:
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    terms.sort(key=lambda term: term[0] != 1)  # a bare term first lets each other one be a single multiply-add
    return reduce(add, (value if factor == 1 else value * factor for factor, value in terms))


def _spread(matrix: NDArray[np.float64], pairs: int, values: Sequence[Vector]) -> list[Vector]:
    """`matrix @ values`, where the rows of a point and its negative share their even and odd terms."""
    results = []
    for row in matrix[: 2 * pairs : 2]:
        even, odd = _dot(row[::2], values[::2]), _dot(row[1::2], values[1::2])
        results += [even + odd, even - odd]
    return results + [_dot(row, values) for row in matrix[2 * pairs :]]


def _collect(matrix: NDArray[np.float64], pairs: int, values: Sequence[Vector]) -> list[Vector]:
    """`matrix @ values`, where the columns of a point and its negative share their sum and difference."""
    couples = list(zip(values[: 2 * pairs : 2], values[1 : 2 * pairs : 2], strict=True))
    shared = [a + b for a, b in couples], [a - b for a, b in couples]
    return [
        _dot([*row[: 2 * pairs : 2], *row[2 * pairs :]], [*shared[power % 2], *values[2 * pairs :]])
        for power, row in enumerate(matrix)
    ]


def _variants(kernel: Int, tile: Int) -> Iterable[tuple[int, int]]:
    for size in cases(kernel, TILES):
        for side in cases(tile, TILES[size]):
            yield size, side


@routine
def transform_tile(
    span: Int,
    source: Pointer,
    row_stride: Int,
    pixel_stride: Int,
    top: Int,
    bottom: Int,
    left: Int,
    right: Int,
    depth: Int,
    target: Pointer,
    plane: Int,
    ahead: Int,
) -> None:
    """Transform `depth` channels of a square of inputs into span² planes. Outside the four edges the map is zero."""
    halfway, zeros = stack(WIDEST * WIDEST * DEPTH), stack(DEPTH)
    for channel in range(0, DEPTH, LANES):
        zeros[channel] = Vector.of(0)
    for n in cases(span, POINTS):
        matrix, _, _, pairs = matrices(n, 3)
        with loop(top, bottom) as y:
            row = source + y * row_stride
            pixels = [choose((left <= x) & (right > x), row + pixel_stride * x, zeros) for x in range(n)]
            with loop(0, depth, LANES) as channel:
                for pixel in pixels:
                    (pixel + channel).prefetch(ahead, 2)
                for x, value in enumerate(_spread(matrix, pairs, [pixel[channel] for pixel in pixels])):
                    (halfway + y * (n * DEPTH) + channel)[x * DEPTH] = value
        with loop(0, n) as x:
            pixels = [choose((top <= y) & (bottom > y), halfway + (x + y * n) * DEPTH, zeros) for y in range(n)]
            with loop(0, depth, LANES) as channel:
                for y, value in enumerate(_spread(matrix, pairs, [pixel[channel] for pixel in pixels])):
                    (target + (x + y * n) * plane)[channel] = value


@routine
def transform_weight_row(kernel: Int, tile: Int, row: Int, weights: Pointer, depth: Int, target: Pointer) -> None:
    """One row of the transformed weights for `depth` input channels of a panel, as [product][channel][PANEL]."""
    for size, side in _variants(kernel, tile):
        _, matrix, _, pairs = matrices(side + size - 1, size)
        factors = [Vector.of(factor) for factor in matrix[0]]
        for index in range(1, len(matrix)):
            factors = [choose(row > index - 1, Vector.of(new), old) for new, old in zip(matrix[index], factors, strict=True)]
        with loop(0, depth) as channel:
            taps = weights + channel * (size * size * PANEL)
            for lane in range(0, PANEL, LANES):
                columns = [
                    reduce(add, (taps[(y * size + x) * PANEL + lane] * factors[y] for y in range(size)))
                    for x in range(size)
                ]
                for x, value in enumerate(_spread(matrix, pairs, columns)):
                    (target + channel * PANEL)[x * WEIGHT_PLANE + lane] = value


@routine
def restore_tile(
    kernel: Int,
    tile: Int,
    sums: Pointer,
    plane: Int,
    scale: Pointer,
    shift: Pointer,
    relu: Int,
    pool: Int,
    target: Pointer,
    row_stride: Int,
    pixel_stride: Int,
    height: Int,
    width: Int,
    ahead: Int,
) -> None:
    """Turn a panel's span² sums into finished, perhaps pooled, outputs. Only `height` by `width` are written."""
    halfway, discard = stack(WIDEST * WIDEST * PANEL), stack(PANEL)
    finish = Finisher(scale, shift, relu)
    for size, side in _variants(kernel, tile):
        n = side + size - 1
        _, _, matrix, pairs = matrices(n, size)
        with loop(0, n) as x:
            for lane in range(0, PANEL, LANES):
                column = [(sums + (x + y * n) * plane)[lane] for y in range(n)]
                for y, value in enumerate(_collect(matrix, pairs, column)):
                    (halfway + x * PANEL)[y * n * PANEL + lane] = value
        for pooled in cases(pool, (0,) if side % 2 else (0, 1)):
            window = 1 + pooled
            with loop(0, height) as y:
                row = target + y * row_stride
                pixels = [choose(width > x, row + pixel_stride * x, discard) for x in range(side // window)]
                for pixel in pixels:
                    pixel.prefetch(ahead, 2)
                with loop(0, PANEL, LANES) as channel:
                    lines = []
                    for line in range(window):
                        start = halfway + (y * window + line) * (n * PANEL) + channel
                        values = _collect(matrix, pairs, [start[x * PANEL] for x in range(n)])
                        lines.append([finish(value, channel) for value in values])
                    for x, pixel in enumerate(pixels):
                        seen = (value for values in lines for value in values[x * window : (x + 1) * window])
                        pixel[channel] = reduce(Vector.maximum, seen)
