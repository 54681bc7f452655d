"""Holding SIGINT and SIGTERM back until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class StopRequested(Exception):
    """Unwinds from a safe point to the place that saves."""


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None

    def check(self) -> None:
        if self.signal is not None:
            raise StopRequested


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes a signal, and delivers it to the usual handler on the way out. A second Ctrl-C does not wait."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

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
