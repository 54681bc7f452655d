"""The signals on which a run saves and stops."""

import signal
import sys
from types import FrameType

# A dropped ssh session sends SIGHUP, schedulers warn with SIGUSR1 or SIGUSR2, and a limit on CPU time sends SIGXCPU.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
STOP_SIGNALS: tuple[int, ...] = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


def exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Unlike the system's default, this unwinds the stack, so that whatever is open gets closed."""
    sys.exit(128 + number)


def exit_on_stop_signals() -> None:
    """A signal that is ignored, as SIGHUP is under nohup, stays ignored."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, exit_on_signal)
