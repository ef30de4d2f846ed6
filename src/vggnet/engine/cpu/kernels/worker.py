"""The loop in which every thread runs a program, without returning to Python between layers."""

from vggnet.engine.cpu.kernels.memory import call, helper, increase, longs, observe, share
from vggnet.engine.cpu.target import LINE

NO_PART = -1
SPINS = 2000
"""Looks at a counter, a few microseconds' worth, before a waiting thread offers its core to others."""


def work(
    seat: int, seats: int, steps: int, count: int, stride: int, counters: int, scratch: int, give_way: int
) -> None:
    """Claim tasks of each step until none are left, then wait for those that other threads hold.

    A step is a kernel's address, its number of tasks and its job. Each seat has a run of the tasks, so a thread meets
    the same part of the map in layer after layer, still in its cache. It then helps with the others' runs. Nobody
    waits for a thread that has claimed nothing, so any number of threads, arriving at any time, finish the program.
    """
    for index in range(count):
        step, finished = steps + index * stride, counters + index * (seats + 1) * LINE
        kernel, tasks, done = longs(step)[0], longs(step)[1], 0
        for other in range(seat, seat + seats):
            first, length = share(tasks, seats, other % seats)
            claimed = finished + (1 + other % seats) * LINE
            while observe(claimed) < length:  # only looking leaves the counter in its owner's cache
                task = increase(claimed, 1)
                if task < length:
                    if not done:  # only now, since without a task the scratch may already belong to another run
                        longs(scratch)[0] = NO_PART
                    call(kernel, (step + 4, first + task, scratch))
                    done += 1
        increase(finished, done)
        looks = 0
        while observe(finished) < tasks:
            looks += 1
            if looks > SPINS:
                call(give_way, ())


def take_a_seat(table: int) -> None:
    """`work` for threads that share one argument: a count of seats taken, `work`'s address, and its eight for each."""
    row = longs(table + 2 * (2 + 8 * increase(table, 1)))
    call(longs(table)[1], (row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]))


@helper
def must_make(scratch: int, part: int) -> bool:
    """Whether this thread's last task in this step worked on another part. The scratch's first line holds which."""
    last, longs(scratch)[0] = longs(scratch)[0], part
    return bool(last != part)
