"""The signals on which a run saves and stops."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

# A dropped ssh session sends SIGHUP, schedulers warn with SIGUSR1 or SIGUSR2, and a limit on CPU time sends SIGXCPU.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
STOP_SIGNALS: tuple[int, ...] = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


def exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Unlike the system's default, this unwinds the stack, so that whatever is open gets closed."""
    sys.exit(128 + number)


def exit_on_stop_signals() -> None:
    """A signal that is ignored, as SIGHUP is under nohup, stays ignored."""
    for number in _unhandled():
        signal.signal(number, exit_on_signal)


def _unhandled() -> list[int]:
    return [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """For a while. Python lets only the main thread set handlers."""
    is_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in usual.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def unwinding_on_signals() -> AbstractContextManager[None]:
    """`exit_on_stop_signals`, for a while."""
    return handling(_unhandled(), exit_on_signal)
