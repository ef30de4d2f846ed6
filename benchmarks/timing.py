"""Timing that is fair on a noisy machine: the contestants take turns, and only ratios of medians are compared."""

import os
import statistics
import subprocess
import tempfile
import time
from typing import NamedTuple

SETTLE_SECONDS = 0.1
"""Long enough for the last contestant's spinning threads to go to sleep."""
LONG_SECONDS = 0.4
"""A call that takes longer gains nothing from a warm cache."""
RACE_SECONDS, MAX_ROUNDS = 4, 11


def seconds_of(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def take_turns(calls, rounds, warm=False):
    """Each call's median seconds. It is given the round's number, and warmed up with the one before.

    `warm` says that each has been called already, and is long.
    """
    seconds = {name: [] for name in calls}
    for number in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            if (seconds[name][-1] < LONG_SECONDS) if number else not warm:
                call(number - 1)
            seconds[name].append(seconds_of(call, number))
    return {name: statistics.median(values) for name, values in seconds.items()}


class Result(NamedTuple):
    """Our seconds, and a peer's."""

    ours: float
    peer: str
    theirs: float

    @property
    def ratio(self):
        return f"{self.theirs / self.ours:.2f}"

    def times(self):
        """The cells for both times and their ratio."""
        return f"{self.ours:.3g}", f"{self.theirs:.3g}", self.ratio


def race(ours, peers):
    """The result beside the quickest of the peers."""
    calls = {"vggnet": ours} | peers
    seconds = {name: seconds_of(call, 0) for name, call in calls.items()}
    rounds = min(MAX_ROUNDS, max(1, int(RACE_SECONDS / sum(seconds.values()))))
    seconds = take_turns(calls, rounds, warm=min(seconds.values()) > LONG_SECONDS)
    mine, best = seconds.pop("vggnet"), min(seconds, key=seconds.get)
    return Result(mine, best, seconds[best])


def run_process(command):
    """A whole process's seconds, peak resident megabytes (Linux) and output.

    A child's peak starts from its parent's, so call this before loading anything large.
    """
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{process.args} failed:\n{errors.read()}")
        return seconds, usage.ru_maxrss / 1024, output.read()


def relative_error(found, exact):
    """Of two tensors."""
    return float((found.detach() - exact.detach()).norm() / exact.detach().norm())


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    """Of a table in Markdown."""
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
