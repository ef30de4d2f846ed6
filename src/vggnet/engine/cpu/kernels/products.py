"""The two inner loops where nearly all the time goes."""

from itertools import product

from vggnet.engine.cpu.kernels.simd import Int, Pointer, Sum, cases, keep_order, loop, routine, when
from vggnet.engine.cpu.target import DEPTH, LANES, LINE, PANEL, ROWS, VECTORS, WIDE_PANEL

UNROLL = 4


@routine
def multiply(
    rows: Int, inputs: Pointer, weights: Pointer, depth: Int, sums: Pointer, resume: Int, ahead: Pointer
) -> None:
    """sums[rows][PANEL] = inputs[rows][depth] @ weights[depth][PANEL], added to the old sums if `resume`.

    Rows of inputs lie DEPTH apart. Meanwhile it fetches the inputs that follow, and a line from `ahead` for every
    UNROLL steps.
    """
    for count in cases(rows, range(1, ROWS + 1)):
        totals = {place: Sum() for place in product(range(count), range(VECTORS))}
        whole = depth & -UNROLL
        for first, stop, unroll in ((0, whole, UNROLL), (whole, depth, 1)):
            with loop(first, stop, unroll) as channel:
                if unroll > 1:
                    ahead.prefetch(channel * (LINE // UNROLL), level=2)
                    for line in range(0, count * UNROLL, LINE):
                        (inputs + channel * count).prefetch(count * DEPTH + line)
                for step in range(unroll):
                    columns = [(weights + channel * PANEL)[step * PANEL + i * LANES] for i in range(VECTORS)]
                    for row in range(count):
                        value = (inputs + channel).splat(row * DEPTH + step)
                        for i, column in enumerate(columns):
                            totals[row, i].add(value * column)
                    keep_order()
        with when(resume):  # added last, since short sums round less than one long one
            for (row, i), total in totals.items():
                total.add(sums[row * PANEL + i * LANES])
        for (row, i), total in totals.items():
            sums[row * PANEL + i * LANES] = total.get()


@routine
def multiply_sparse(entries: Pointer, weights: Pointer, sums: Pointer) -> None:
    """sums[WIDE_PANEL] += value * weights[offset], for each (offset, value) in a list that starts with its length."""
    totals = {lane: Sum() for lane in range(0, WIDE_PANEL, LANES)}
    with loop(0, entries.integer(0)) as index:
        entry = entries + index * 2
        row, value = weights + entry.integer(1), entry.splat(2)
        for lane, total in totals.items():
            total.add(value * row[lane])
    for lane, total in totals.items():
        sums[lane] = sums[lane] + total.get()
