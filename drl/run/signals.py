"""Holding SIGINT and SIGTERM back until the run has been saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# A double tap, or a wrapper that signals both a process and its group, is not a change of mind.
_REPEAT_SECONDS = 2.0


class StopRequested(Exception):
    """Unwinds from a safe point to the place that saves."""


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self.time = 0.0

    def check(self) -> None:
        if self.signal is not None:
            raise StopRequested


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes a signal, and delivers it to the usual handler on the way out. A later Ctrl-C does not wait."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if request.signal is None:
            request.signal, request.time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.time > _REPEAT_SECONDS:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if request.signal is not None:
        signal.raise_signal(request.signal)
        raise SystemExit(128 + request.signal)  # the usual handler let it pass, but the run is not finished
