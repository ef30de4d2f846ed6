"""Rounds Winograd's transformed operands to 16-bit integers, for `precision="fast"`.

The transforms amplify rounding too much for bfloat16 or int8, and x86 multiplies pairs of 16-bit integers in one
instruction. Maps and sums stay float32. Integer weights are made in cache, and only their scales are stored.

Each run of up to DEPTH channels is scaled to a Euclidean length of at most LENGTH. By the Cauchy-Schwarz inequality the
sum of two runs' products then fits 32 bits, whatever the data. So nothing is calibrated or clipped, and no image
affects another. A run keeps its *step*, the value of one unit, as a float. That is NaN if any of its values is.

A 32-bit word holds two channels, PAIR_GAP apart, so that pairing them moves nothing between lanes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add

from vggnet.engine.cpu.kernels.simd import Accumulator, Int, Pointer, Vector, Words, loop, routine, stack, transposed
from vggnet.engine.cpu.kernels.toom_cook import POINTS
from vggnet.engine.cpu.runtime.target import DEPTH, LANES, PANEL, round_up

LENGTH = 46_300
"""A little under the root of 2³¹, which leaves room for rounding."""
MIN_SQUARED_LENGTH = 1e-36
"""It keeps a run of zeros from dividing by zero."""
ROUNDER = 1.5 * 2**23
"""Adding it rounds a float to a whole number, and leaves that in the float's low bits."""
PAIR_GAP = 16
PAIRS = DEPTH // 2
"""The words in a run. Its step follows them."""
MAX_PRODUCTS = round_up(max(POINTS) ** 2, LANES)


def pair(low: Vector, high: Vector, scale: Vector) -> Words:
    """Scale and round two vectors, and return them as the halves of one."""
    return Words.joined(*((value * scale + Vector.of(ROUNDER)).bits() for value in (low, high)))


@contextmanager
def pair_loop(depth: Int, step: int = 1) -> Iterator[tuple[Int, Int]]:
    """Loop over a run's words. Yield each one's index, and the first of its two channels."""
    with loop(0, depth >> 1, step) as word:
        yield word, word + (word & -PAIR_GAP)


def _step(squared_length: Vector, largest_square: Vector) -> Vector:
    """Return the unit in which a run's length is at most LENGTH, and each value at most LENGTH / √2, or 16 bits."""
    return squared_length.at_least(largest_square * 2).at_least(Vector.of(MIN_SQUARED_LENGTH)).sqrt() * (1 / LENGTH)


@routine
def quantize_inputs(products: Int, values: Pointer, depth: Int, output: Pointer, plane: Int) -> None:
    """Round a tile's values[product][DEPTH] to a run for each product, `plane` floats apart."""
    squares, steps, scales = stack(MAX_PRODUCTS * LANES), stack(MAX_PRODUCTS), stack(MAX_PRODUCTS)
    with loop(0, products) as product:
        total = Accumulator()
        with loop(0, depth, 2 * PAIR_GAP) as channel:
            run = [(values + product * DEPTH + channel)[lane] for lane in range(0, 2 * PAIR_GAP, LANES)]
            total.add(reduce(add, (value * value for value in run)))
        squares[product * LANES] = total.get()
    with loop(products, (products + LANES - 1) & -LANES) as spare:
        squares[spare * LANES] = Vector.of(0)
    with loop(0, products, LANES) as first:  # one root and one division then serve LANES products
        lanes = transposed([(squares + first * LANES)[row * LANES] for row in range(LANES)])
        steps[first] = step = _step(reduce(add, lanes), reduce(Vector.at_least, lanes))  # a lane's sum bounds its terms
        scales[first] = Vector.of(1) / step
    with loop(0, products) as product:
        run_values, words, scale = values + product * DEPTH, output + product * plane, scales.splat(product)
        with pair_loop(depth, PAIR_GAP) as (word, channel):
            for lane in range(0, PAIR_GAP, LANES):
                low, high = ((run_values + channel)[lane + gap] for gap in (0, PAIR_GAP))
                (words + word)[lane] = pair(low, high, scale).floats()
        words.store_float(PAIRS, steps + product)


@routine
def measure_weights(products: Int, weights: Pointer, plane: Int, depth: Int, scales: Pointer) -> None:
    """Write scales[product][PANEL], the inverse steps of transformed weights[product][channel][PANEL]."""
    with loop(0, products) as product, loop(0, PANEL, LANES) as lane:
        total, largest = Accumulator(), Accumulator()
        with loop(0, depth) as channel:
            value = weights[product * plane + channel * PANEL + lane]
            total.add(value * value)
            largest.set(largest.get().at_least(value * value))
        scales[product * PANEL + lane] = Vector.of(1) / _step(total.get(), largest.get())
