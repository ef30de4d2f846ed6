"""Stopping between steps, where the weights and the optimiser agree."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def deferred(say: Callable[[str], None]) -> Iterator[threading.Event]:
    """Ctrl-C or a request to terminate sets the event. A second one acts as it usually does."""
    asked = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in SIGNALS if on_main}

    def note(number: int, frame: object) -> None:
        asked.set()
        signal.signal(number, usual[signal.Signals(number)])
        with suppress(OSError, RuntimeError):  # Ctrl-C may have ended a `tee`, or come in the middle of a write
            say("stopping after this step; Ctrl-C again stops at once, and loses the work since the last checkpoint")

    for number, handler in usual.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, note)
    try:
        yield asked
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
