"""Winograd's three transforms, one axis at a time, on vectors of channels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

from vggnet.engine.cpu.kernels.memory import ceil_div
from vggnet.engine.cpu.kernels.pointwise import VectorEpilogue
from vggnet.engine.cpu.kernels.quantization import PAIR_GAP, PAIRS, pair, pair_loop
from vggnet.engine.cpu.kernels.simd import Int, Pointer, Vector, cases, loop, routine, select, stack, table
from vggnet.engine.cpu.kernels.toom_cook import INTEGER_TILES, POINTS, TILES, Matrices, matrices
from vggnet.engine.cpu.runtime.target import CACHE_LINE, DEPTH, LANES, PANEL

MAX_SPAN = max(POINTS)
WEIGHT_PLANE = DEPTH * PANEL + CACHE_LINE
"""Floats between the weights of one product and the next. The extra line spreads them over the cache's sets."""
INTEGER_WEIGHT_PLANE = ((PAIRS + 1) * PANEL // CACHE_LINE | 1) * CACHE_LINE


def _dot(factors: Iterable[float], values: Iterable[Vector]) -> Vector:
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    terms.sort(key=lambda term: term[0] != 1)  # a bare term first lets each other one be a single multiply-add
    return reduce(add, (value if factor == 1 else value * factor for factor, value in terms))


def _evaluate(matrix: NDArray[np.float64], pairs: int, values: Sequence[Vector]) -> Iterator[Vector]:
    """Yield `matrix @ values`, where the rows of a point and its negative share their even and odd terms."""
    for rows in matrix[: 2 * pairs].reshape(pairs, 2, -1):
        halves, factors = [], []
        for parity in (0, 1):
            terms = rows[:, parity::2]
            # One term is factored out, to leave a bare one. A factor of 1 is best, and else the last will do.
            pivot = np.flatnonzero(terms[0] == 1 if 1 in terms[0] else terms[0])[-1]
            halves.append(_dot(terms[0] / terms[0, pivot], values[parity::2]))
            factors.append(terms[:, pivot])
        yield from (_dot(row, halves) for row in np.transpose(factors))
    yield from (_dot(row, values) for row in matrix[2 * pairs :])


def _interpolate(matrix: NDArray[np.float64], pairs: int, values: Sequence[Vector]) -> list[Vector]:
    """Return `matrix @ values`, where the columns of a point and its negative share their sum and difference."""
    couples = list(zip(values[: 2 * pairs : 2], values[1 : 2 * pairs : 2], strict=True))
    sums, differences = [a + b for a, b in couples], [a - b for a, b in couples]
    results = []
    for row in matrix:
        shared = sums if row[0] * row[1] > 0 else differences
        results.append(_dot([*row[: 2 * pairs : 2], *row[2 * pairs :]], [*shared, *values[2 * pairs :]]))
    return results


def _variants(kernel: Int, tile: Int) -> Iterable[tuple[int, int]]:
    """Yield each kernel size and tile that is compiled, inside the branch that picks it at run time."""
    for size in cases(kernel, TILES):
        for side in cases(tile, TILES[size]):
            yield size, side


def _tile_transform(name: str, matrix_of: Callable[[Matrices], NDArray[np.float64]]) -> Callable[..., None]:
    """Return a routine that applies one of a 3x3 kernel's matrices along both axes of a square of pixels."""

    def transform(
        span: Int,
        input: Pointer,
        row_stride: Int,
        pixel_stride: Int,
        top: Int,
        bottom: Int,
        left: Int,
        right: Int,
        depth: Int,
        output: Pointer,
        plane: Int,
        ahead: Int,
    ) -> None:
        """Transform `depth` channels into span² planes. Outside the four edges the map is zero.

        The next tile starts `ahead` floats on, and is fetched meanwhile.
        """
        first_pass, zeros = stack(MAX_SPAN * MAX_SPAN * DEPTH), stack(DEPTH)
        for lane in range(0, DEPTH, LANES):
            zeros[lane] = Vector.of(0)
        for n in cases(span, POINTS):
            transforms = matrices(n, 3)  # the inputs' matrix is the same for any kernel
            matrix, pairs = matrix_of(transforms), transforms.pairs
            axis = range(matrix.shape[1])
            with loop(top, bottom) as row:
                start = input + row * row_stride
                pixels = [select((left <= x) & (right > x), start + pixel_stride * x, zeros) for x in axis]
                with loop(0, depth, LANES) as channel:
                    for pixel in pixels:
                        (pixel + channel).prefetch(row_stride)
                        (pixel + channel).prefetch(ahead, level=2)
                    for x, value in enumerate(_evaluate(matrix, pairs, [pixel[channel] for pixel in pixels])):
                        (first_pass + row * (n * DEPTH) + channel)[x * DEPTH] = value
            with loop(0, n) as column:
                pixels = [select((top <= y) & (bottom > y), first_pass + (column + y * n) * DEPTH, zeros) for y in axis]
                with loop(0, depth, LANES) as channel:
                    for y, value in enumerate(_evaluate(matrix, pairs, [pixel[channel] for pixel in pixels])):
                        (output + (column + y * n) * plane)[channel] = value

    transform.__name__ = name
    return routine(transform)


transform_input_tile = _tile_transform("transform_input_tile", lambda transforms: transforms.inputs)
transform_gradient_tile = _tile_transform("transform_gradient_tile", lambda transforms: transforms.outputs.T)


@routine
def transform_weight_gradient(span: Int, row: Int, sums: Pointer, plane: Int, depth: Int, weights: Pointer) -> None:
    """Add one row of products, as [product][channel][PANEL], to a panel of a 3x3 kernel's gradient."""
    for n in cases(span, POINTS):
        _, matrix, _, pairs = matrices(n, 3)
        factors = [(table(matrix.flat) + row * 3).splat(y) for y in range(3)]
        with loop(0, depth) as channel, loop(0, PANEL, LANES) as lane:
            taps, products = weights + channel * (9 * PANEL) + lane, sums + channel * PANEL + lane
            for x, value in enumerate(_interpolate(matrix.T, pairs, [products[plane * x] for x in range(n)])):
                for y, factor in enumerate(factors):
                    taps[(y * 3 + x) * PANEL] += value * factor


def _transformed_row(taps: Pointer, factors: Pointer, size: int, side: int) -> Iterator[Vector]:
    """Yield one row of a vector of filters' transform. `factors` is that row of the matrix."""
    _, matrix, _, pairs = matrices(side + size - 1, size)
    columns = [reduce(add, (taps[(y * size + x) * PANEL] * factors.splat(y) for y in range(size))) for x in range(size)]
    return _evaluate(matrix, pairs, columns)


def _prefetch_next_weights(weights: Pointer, size: int, span: int, turn: Int, turns: int = 1) -> None:
    """Emit a share of fetching the next DEPTH channels, from their end. Few tiles leave `multiply` too little time."""
    channel_size = size * size * PANEL
    fetched = ceil_div(turns * channel_size // CACHE_LINE, 2 * span) * CACHE_LINE
    for line in range(CACHE_LINE, fetched + 1, CACHE_LINE):
        (weights + 2 * DEPTH * channel_size + turn * -fetched).prefetch(-line, level=2)


@routine
def transform_weights(
    kernel: Int, tile: Int, first: Int, rows: Int, weights: Pointer, depth: Int, output: Pointer
) -> None:
    """Transform some rows of the weights for `depth` input channels of a panel, into [product][channel][PANEL]."""
    for size, side in _variants(kernel, tile):
        span = side + size - 1
        factors = table(matrices(span, size).weights.flat) + first * size
        with loop(0, depth) as channel, loop(0, rows) as row:
            _prefetch_next_weights(weights, size, span, first * DEPTH + channel * rows + row)
            taps = weights + channel * (size * size * PANEL)
            out = output + channel * PANEL + row * (span * WEIGHT_PLANE)
            for lane in range(0, PANEL, LANES):
                for x, value in enumerate(_transformed_row(taps + lane, factors + row * size, size, side)):
                    out[x * WEIGHT_PLANE + lane] = value


@routine
def transform_weights_to_integers(
    tile: Int, first: Int, rows: Int, weights: Pointer, depth: Int, scales: Pointer, output: Pointer
) -> None:
    """Do as `transform_weights` for a 3x3 kernel, and quantize by scales[product][PANEL]. See `multiply_integers`."""
    for side in cases(tile, INTEGER_TILES):
        span = side + 2
        factors, first_scales = table(matrices(span, 3).weights.flat) + first * 3, scales + first * (span * PANEL)
        with loop(0, rows * span) as product:
            for lane in range(0, PANEL, LANES):
                steps = output + product * INTEGER_WEIGHT_PLANE + PAIRS * PANEL
                steps[lane] = Vector.of(1) / first_scales[product * PANEL + lane]
        with pair_loop(depth) as (word, channel), loop(0, rows) as row:
            _prefetch_next_weights(weights, 3, span, first * PAIRS + word * rows + row, turns=2)
            with loop(0, PANEL, LANES) as vector:
                taps = (weights + (channel + gap) * (9 * PANEL) + vector for gap in (0, PAIR_GAP))
                out = output + word * PANEL + row * (span * INTEGER_WEIGHT_PLANE) + vector
                row_scales = first_scales + row * (span * PANEL) + vector
                lows, highs = (_transformed_row(filters, factors + row * 3, 3, side) for filters in taps)
                for x, (low, high) in enumerate(zip(lows, highs, strict=True)):
                    out[x * INTEGER_WEIGHT_PLANE] = pair(low, high, row_scales[x * PANEL]).floats()


@routine
def transform_output_tile(
    kernel: Int,
    tile: Int,
    sums: Pointer,
    plane: Int,
    scale: Pointer,
    shift: Pointer,
    relu: Int,
    output: Pointer,
    row_stride: Int,
    pixel_stride: Int,
    height: Int,
    width: Int,
) -> None:
    """Turn a panel's span² sums into outputs, through the epilogue, and write `height` by `width` of them."""
    first_pass, discard = stack(MAX_SPAN * MAX_SPAN * PANEL), stack(PANEL)
    epilogue = VectorEpilogue(scale, shift, relu)
    for size, side in _variants(kernel, tile):
        n = side + size - 1
        _, _, matrix, pairs = matrices(n, size)
        with loop(0, n) as column:
            products = [sums + (column + y * n) * plane for y in range(n)]
            for lane in range(0, PANEL, LANES):
                for y, value in enumerate(_interpolate(matrix, pairs, [product[lane] for product in products])):
                    (first_pass + column * PANEL)[y * n * PANEL + lane] = value
        with loop(0, height) as row:
            pixels = [select(width > x, output + row * row_stride + pixel_stride * x, discard) for x in range(side)]
            for pixel in pixels:
                for line in range(0, PANEL, CACHE_LINE):
                    (pixel + line).prefetch(pixel_stride * side, level=2)
            for lane in range(0, PANEL, LANES):
                values = [(first_pass + row * (n * PANEL))[x * PANEL + lane] for x in range(n)]
                for pixel, value in zip(pixels, _interpolate(matrix, pairs, values), strict=True):
                    pixel[lane] = epilogue(value, lane)


@routine
def pool_cell(
    input: Pointer,
    input_row: Int,
    input_pixel: Int,
    output: Pointer,
    output_row: Int,
    output_pixel: Int,
    height: Int,
    width: Int,
) -> None:
    """Write `height` by `width` outputs of the 2x2 max-pool of one panel, given each side's strides."""
    with loop(0, height) as y, loop(0, width) as x:
        corner = input + (y * input_row + x * input_pixel) * 2
        for lane in range(0, PANEL, LANES):
            window = [(corner + input_row * i + input_pixel * j)[lane] for i in (0, 1) for j in (0, 1)]
            (output + y * output_row + x * output_pixel)[lane] = reduce(Vector.maximum, window)
