"""Holding stop signals back until the run has been saved, even if an environment hangs."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

from drl.runtime.stop_signals import STOP_SIGNALS, exit_on_signal, handling

# A double tap, or a wrapper that signals both a process and its group, is not a change of mind.
_REPEAT_SECONDS = 2.0
# After a signal, an environment has this long to answer. Schedulers send SIGKILL after 10 to 30 seconds.
_PATIENCE_SECONDS = 4.0
_FATAL_HANDLERS = (signal.SIG_DFL, exit_on_signal)

# The handlers that a run has displaced, while it is training.
_displaced: dict[int, Any] = {}


class StopRequested(Exception):
    """Unwinds from a safe point to the place that saves."""


class EnvironmentHung(BaseException):
    """Unwinds from inside an environment. It is no Exception, so that the environment's own handlers let it pass."""


class StopRequest:
    def __init__(self, in_environment: Callable[[], bool]) -> None:
        self.signal: int | None = None
        self.hung = False  # an environment has outlasted the patience
        self.in_environment = in_environment
        self.rescuing = threading.Lock()  # held by a thread that saves in place of the main one
        self._time = 0.0

    def check(self) -> None:
        if self.signal is not None:
            raise StopRequested

    def note(self, number: int, frame: FrameType | None) -> None:
        """The signal handler."""
        if self.rescuing.locked():
            self.rescuing.acquire()  # the environment has answered too late, and the process is about to exit
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()
        impatient = number == signal.SIGINT and time.monotonic() - self._time > _REPEAT_SECONDS
        if (self.hung or impatient) and self.in_environment():
            self.hung = True
            raise EnvironmentHung
        if impatient:
            raise KeyboardInterrupt


@contextmanager
def deferred_signals(in_environment: Callable[[], bool], rescue: Callable[[], None]) -> Iterator[StopRequest]:
    """Notes a signal, and acts on it on the way out. A later Ctrl-C does not wait.

    `in_environment` says whether the main thread is waiting for an environment. If it goes on waiting after a
    signal, `EnvironmentHung` is raised there. If that does not end the wait, another thread calls `rescue`, and
    the process exits.
    """
    request = StopRequest(in_environment)
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    usual = {number: signal.signal(number, request.note) for number in STOP_SIGNALS if _means_stop(number)}
    _displaced.update(usual)
    try:
        with _watchdog(request, rescue) if os.name == "posix" else nullcontext():
            yield request
    finally:
        _restore_handlers()
    if (number := request.signal) is None:
        return
    if request.hung and usual[number] in _FATAL_HANDLERS:  # closing that environment may hang too
        deadline = threading.Timer(_PATIENCE_SECONDS, os._exit, [128 + number])
        deadline.daemon = True
        deadline.start()
    if number in (signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(number)
    raise SystemExit(128 + number)  # even if the usual handler let it pass, the run is not finished


@contextmanager
def noted_signals() -> Iterator[StopRequest]:
    """Only notes a signal, for a process that leaves stopping and saving to another. A later Ctrl-C does not wait."""
    request, numbers = StopRequest(lambda: False), list(filter(_means_stop, STOP_SIGNALS))
    _displaced.update({number: signal.getsignal(number) for number in numbers})  # for a child that is forked
    try:
        with handling(numbers, request.note):
            yield request
    finally:
        _displaced.clear()


def _means_stop(number: int) -> bool:
    """A program may ignore the rarer signals, as under nohup, or have a use of its own for them."""
    return number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) in _FATAL_HANDLERS


def _restore_handlers() -> None:
    while _displaced:
        number, handler = _displaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _leave_forked_child_alone() -> None:
    """The signals that an environment sends to a process of its own are not meant for the run."""
    if _displaced:
        _restore_handlers()
        signal.set_wakeup_fd(-1)


if os.name == "posix":
    os.register_at_fork(after_in_child=_leave_forked_child_alone)


@contextmanager
def _watchdog(request: StopRequest, rescue: Callable[[], None]) -> Iterator[None]:
    """Python runs no handler while the main thread is in compiled code, so a thread hears of signals by a socket."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    over, main_thread = threading.Event(), threading.get_ident()

    def stop_signals() -> Iterator[int]:
        while arrived := receiver.recv(1):
            with suppress(OSError):
                os.write(earlier_listener, arrived)  # asyncio hears of its signals in the same way
            if arrived[0] in _displaced:
                yield arrived[0]

    def watch() -> None:
        if (number := next(stop_signals(), None)) is None:
            return
        while not over.wait(_PATIENCE_SECONDS):
            if not request.in_environment():
                continue
            if already_interrupted := request.hung:
                request.rescuing.acquire()
            request.hung = True
            signal.pthread_kill(main_thread, signal.SIGTERM)  # interrupts a sleep or a read, and runs the handler
            if already_interrupted:
                try:
                    rescue()
                finally:
                    os._exit(128 + number)

    with ExitStack() as stack:
        stack.enter_context(receiver)
        earlier_listener = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(over.set)
        stack.callback(sender.close)
        stack.callback(sender.shutdown, socket.SHUT_WR)  # a forked child may hold the socket open
        stack.callback(signal.set_wakeup_fd, earlier_listener)
        yield
