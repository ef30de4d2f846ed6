"""Distances between two batches of feature maps, with their gradient, in one pass over memory."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vggnet.engine.cpu.jobs import Comparing, Map
from vggnet.engine.cpu.kernels import comparing
from vggnet.engine.cpu.program import Program
from vggnet.weights import Floats


def compare(
    kind: int, first: Floats, second: Floats, weights: ArrayLike, overwrites: bool, threads: int
) -> NDArray[np.float64]:
    """Each image's sum of `weights[channel] * distance`. With `overwrites`, its gradient replaces `first`.

    The maps are (N, C, H, W), stored channels last.
    """
    images, channels, height, _ = first.shape
    second, totals = np.broadcast_to(second, first.shape), np.zeros((images, height))
    assert first.dtype == second.dtype == np.float32
    assert channels == 1 or first.strides[1] == second.strides[1] == 4
    program = _plan(kind, first.shape, first.strides, second.strides, overwrites, threads)
    program.run([first, second, np.full(channels, weights, np.float32), totals])
    return totals.sum(axis=1)


@lru_cache(maxsize=256)
def _plan(
    kind: int, shape: tuple[int, ...], strides: tuple[int, ...], others: tuple[int, ...], overwrites: bool, threads: int
) -> Program:
    program = Program(threads)
    first, second = (Map.strided(program.argument(), shape, own) for own in (strides, others))
    job = Comparing(first, second, kind, program.argument(), program.argument(), overwrites)
    program.add(comparing.compare, job, first.rows, first.channels)
    return program
