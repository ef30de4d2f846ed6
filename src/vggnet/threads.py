"""One pool of threads for the engine and for decoding. A caller always works too, so it never waits in a queue."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from threading import Thread
from typing import NamedTuple, TypeVar

from vggnet.errors import check_whole

T = TypeVar("T")

MOST_THREADS = 256


class Team(NamedTuple):
    """Another library's threads. `run` has a number of them call a C function with one argument, and waits for them."""

    size: int
    run: Callable[[int, int, int], None]


lent_team: ContextVar[Team | None] = ContextVar("lent_team", default=None)
"""While it is set, a program for that many threads runs on those."""


def thread_count(asked: int | None) -> int:
    """By default, one thread for each core that this process may run on."""
    if asked is None:
        asked = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    check_whole("threads", asked, 1)
    return min(int(asked), MOST_THREADS)


def get_help(work: Callable[[], object]) -> None:
    """Have another thread call `work`, if one can."""
    with suppress(RuntimeError):  # none can once the main thread has ended
        _pool().submit(work)


def in_parallel(calls: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """The results of `calls`, which start in order. This thread takes the first."""
    results: list[Future[T]] = [Future() for _ in calls]
    waiting = deque(zip(calls, results, strict=True))

    def drain() -> None:
        with suppress(IndexError):
            while True:
                _settle(*waiting.popleft())

    if waiting:
        first = waiting.popleft()
        for _ in range(min(threads - 1, len(waiting))):
            get_help(drain)
        try:
            _settle(*first)
            drain()
        finally:
            waiting.clear()  # after Ctrl-C the others stop too
    return [result.result() for result in results]


def interruptibly(call: Callable[[], T]) -> T:
    """For a call that ignores Ctrl-C. This thread only waits, for one that does not hold up the exit."""
    result: Future[T] = Future()
    Thread(target=_settle, args=(call, result), daemon=True).start()
    return result.result()


def _settle(call: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(call())
    except Exception as error:
        result.set_exception(error)


def ahead(calls: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The calls' results. Each is made on another thread while the one before is in use."""
    with ThreadPoolExecutor(1, "vggnet") as pool:
        coming = None
        for call in calls:
            ready, coming = coming, pool.submit(call)
            if ready:
                yield ready.result()
        if coming:
            yield coming.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "vggnet")  # threads start only as they are needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads
