"""The matrix products: the inner loops where nearly all the time goes.

After a change, read the assembly for each target, since LLVM readily spills registers with 24 sums. A slow test checks
that for the integer product.
"""

from collections.abc import Callable
from itertools import product

from vggnet.engine.cpu.kernels.quantization import PAIRS
from vggnet.engine.cpu.kernels.simd import (
    Accumulator,
    Int,
    Pointer,
    Vector,
    Words,
    cases,
    keep_order,
    loop,
    routine,
)
from vggnet.engine.cpu.runtime.target import CACHE_LINE, DEPTH, LANES, PANEL, ROWS, VECTORS, WIDE_PANEL

UNROLL = 4
PREFETCH_FLOATS = DEPTH * CACHE_LINE // UNROLL
"""Floats that one call of `multiply` or `multiply_integers` fetches ahead."""
PREFETCH_PER_TILE = 4


def _multiply(
    rows: Int,
    depth: Int,
    left: Callable[[Int, int, int], Vector],
    right: Callable[[Int, int], Pointer],
    prefetch: Callable[[Int, int], None],
    sums: Pointer,
    resume: Int,
    unit: Callable[[int, int], Vector] | None = None,
) -> None:
    """Emit sums[rows][PANEL] = left[rows][depth] @ right[depth][PANEL], added to the old sums if `resume`.

    The operands are found from the loop's index and an unrolled step beyond it. `prefetch` runs once a turn.
    With a `unit`, which gives the value of one in a row and a vector of the sums, they are pairs of 16-bit integers.
    """
    for count in cases(rows, range(1, ROWS + 1)):
        totals = {place: Accumulator(Words if unit else Vector) for place in product(range(count), range(VECTORS))}
        # Unrolled, integer sums would be reordered by LLVM until they no longer fit the registers.
        whole = Int.of(0) if unit else depth & -UNROLL
        loops = [(Int.of(0), whole, UNROLL)] * (not unit) + [(whole, depth, 1)]
        for first, stop, unroll in loops:
            with loop(first, stop, unroll) as index:
                if unit or unroll > 1:
                    prefetch(index, count)
                for step in range(unroll):
                    columns = [right(index, step)[i * LANES] for i in range(VECTORS)]
                    for row in range(count):
                        value = left(index, step, row)
                        for i, column in enumerate(columns):
                            totals[row, i].add(value.bits() * column.bits() if unit else value * column)
                    keep_order()
        for adds in cases(resume > 0, (0, 1)):  # added last, since short sums round less than one long one
            for (row, i), total in totals.items():
                out, result = sums + (row * PANEL + i * LANES), total.get()
                if unit:
                    out[0] = result.to_float().times_plus(unit(row, i), out[0] if adds else Vector.of(0))
                else:
                    out[0] = result + out[0] if adds else result


@routine
def multiply(
    rows: Int, inputs: Pointer, weights: Pointer, stride: Int, depth: Int, sums: Pointer, resume: Int, ahead: Pointer
) -> None:
    """Multiply inputs[rows][DEPTH] by the first PANEL of weights[depth][stride], summing over channels.

    Unless `resume` is 0, the result is added to `sums`. Meanwhile it fetches the inputs that follow, and a line
    from `ahead` for every UNROLL steps.
    """

    def prefetch(channel: Int, count: int) -> None:
        ahead.prefetch(channel * (CACHE_LINE // UNROLL), level=2)
        for line in range(0, count * UNROLL, CACHE_LINE):
            (inputs + channel * count).prefetch(count * DEPTH + line)

    def left(channel: Int, step: int, row: int) -> Vector:
        return (inputs + channel).splat(row * DEPTH + step)

    _multiply(rows, depth, left, lambda index, step: weights + index * stride + stride * step, prefetch, sums, resume)


@routine
def multiply_integers(
    rows: Int, inputs: Pointer, weights: Pointer, depth: Int, sums: Pointer, resume: Int, ahead: Pointer
) -> None:
    """Do as `multiply`, on quantized inputs[rows][PAIRS + 1] and weights[PAIRS + 1][PANEL]. The last are the steps."""

    def prefetch(word: Int, count: int) -> None:
        ahead.prefetch(word * (PREFETCH_FLOATS // PAIRS), level=2)
        (inputs + word * count).prefetch(count * (PAIRS + 1))

    def left(word: Int, step: int, row: int) -> Vector:
        return (inputs + word).splat(row * (PAIRS + 1) + step)

    def unit(row: int, i: int) -> Vector:
        return left(Int.of(PAIRS), 0, row) * weights[PAIRS * PANEL + i * LANES]

    _multiply(rows, depth >> 1, left, lambda word, step: weights + (word + step) * PANEL, prefetch, sums, resume, unit)


@routine
def multiply_across_tiles(
    rows: Int, inputs: Pointer, outputs: Pointer, tiles: Int, sums: Pointer, next_inputs: Pointer, next_outputs: Pointer
) -> None:
    """Multiply `rows` channels of inputs[tiles][DEPTH] by a panel of outputs[tiles][DEPTH], summing over tiles.

    Meanwhile it fetches PREFETCH_PER_TILE floats for each tile, of both operands that follow.
    """

    def prefetch(tile: Int, count: int) -> None:
        for ahead, line in product((next_inputs, next_outputs), range(0, PREFETCH_PER_TILE * UNROLL, CACHE_LINE)):
            (ahead + tile * PREFETCH_PER_TILE).prefetch(line, level=2)

    def left(tile: Int, step: int, row: int) -> Vector:
        return (inputs + tile * DEPTH).splat(step * DEPTH + row)

    _multiply(rows, tiles, left, lambda tile, step: outputs + tile * DEPTH + step * DEPTH, prefetch, sums, Int.of(0))


@routine
def prefetch_wide_panel(weights: Pointer, gap: Int, bfloat16: Int) -> None:
    for halves in cases(bfloat16, (0, 1)):
        for panel, line in product(range(WIDE_PANEL // PANEL >> halves), range(0, PANEL, CACHE_LINE)):
            (weights + gap * panel).prefetch(line, level=2)


@routine
def multiply_sparse(entries: Pointer, weights: Pointer, gap: Int, bfloat16: Int, sums: Pointer) -> None:
    """Add value * weights[offset] to sums[WIDE_PANEL], for each (offset, value) in a list led by its length.

    The panels that make up the wide one start `gap` floats apart. In bfloat16, a word has one of each half's outputs.
    """
    panels = [weights + gap * panel for panel in range(WIDE_PANEL // PANEL)]
    for halves in cases(bfloat16, (0, 1)):
        totals = {lane: Accumulator() for lane in range(0, WIDE_PANEL, LANES)}
        with loop(0, entries.integer(0)) as index:
            entry = entries + index * 2
            offset, value = entry.integer(1), entry.splat(2)
            for lane in range(0, WIDE_PANEL >> halves, LANES):
                weight = (panels[lane // PANEL] + offset)[lane % PANEL]
                if halves:
                    totals[lane + WIDE_PANEL // 2].add(value * weight.bits().high_half().floats())
                    weight = weight.bits().low_half().floats()
                totals[lane].add(value * weight)
        for lane, total in totals.items():
            sums[lane] = sums[lane] + total.get()


@routine
def multiply_unpacked(
    entries: Pointer, weights: Pointer, first: Int, rows: Pointer, bfloat16: Int, sums: Pointer
) -> None:
    """Do as `multiply_sparse`, to the same bits, for LANES outputs. `rows` says at which byte each one's start."""
    starts = [rows.integer(lane) + first * 4 for lane in range(LANES)]
    for halves in cases(bfloat16, (0, 1)):
        total = Accumulator()
        with loop(0, entries.integer(0)) as index:
            entry = entries + index * 2
            weight = (weights + entry.integer(1)).gather(starts)
            total.add(entry.splat(2) * (weight.to_bfloat16() if halves else weight))
        sums[0] = sums[0] + total.get()


@routine
def prefetch_rows(weights: Pointer, rows: Pointer, count: Int) -> None:
    """Fetch `count` floats of each of the LANES rows of `multiply_unpacked`."""
    starts = [weights + (rows.integer(lane) >> 2) for lane in range(LANES)]
    with loop(0, count, CACHE_LINE) as line:
        for start in starts:
            start.prefetch(line, level=2)
