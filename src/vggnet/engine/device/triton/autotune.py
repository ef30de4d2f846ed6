"""Chooses the fastest of several implementations of a job, by timing each once in a process."""

from collections.abc import Callable, Hashable, Sequence
from math import inf

import torch
from triton import OutOfResources
from triton.testing import do_bench

from vggnet.engine.device.triton.graphs import CAPTURE_LOCK, is_capturing

WARMUP_MS, TIMED_MS = 1, 2
"""For each candidate. With Triton's defaults of 25 and 100, a network's first call would take seconds."""

_choices: dict[Hashable, int] = {}


def fastest[T](candidates: Sequence[Callable[[], T]], job: Hashable, size: int) -> Callable[[], T]:
    """Return the fastest candidate for this job. Sizes within a factor of four share a choice.

    It is the first candidate if results must be deterministic, or if a graph is being captured before any timing.
    """
    if len(candidates) == 1 or torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return candidates[0]
    key = job, size.bit_length() // 2
    if key not in _choices:
        if is_capturing():
            return candidates[0]
        _choices[key] = min(range(len(candidates)), key=lambda index: _milliseconds(candidates[index]))
    return candidates[_choices[key]]


def _milliseconds(candidate: Callable[[], object]) -> float:
    """Return a call's time on the device, or infinity if it needs more shared memory than the card has."""
    try:
        with CAPTURE_LOCK:  # `do_bench` synchronises the device, which would break another thread's capture
            return float(do_bench(candidate, warmup=WARMUP_MS, rep=TIMED_MS, return_mode="median"))
    except OutOfResources:
        return inf
