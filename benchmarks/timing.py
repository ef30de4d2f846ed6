"""Timing that is fair on a noisy machine: the contestants take turns, and only ratios of medians are compared."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

SETTLE_SECONDS = 0.25
"""Long enough for the last contestant's spinning threads to go to sleep."""


def take_turns(calls: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    """Each call's median seconds. It is given the round's number, and warmed up with the one before."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            call(number - 1)
            start = time.perf_counter()
            call(number)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def run_process(command: Sequence[object]) -> tuple[float, float]:
    """A whole process's seconds and peak resident megabytes (Linux).

    A child's peak starts from its parent's, so call this before loading anything large.
    """
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def relative_error(found: Any, exact: Any) -> float:
    """Of two tensors."""
    return float((found.detach() - exact.detach()).norm() / exact.detach().norm())
