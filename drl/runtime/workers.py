"""Worker processes that answer requests, report their errors, and never outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeAlias

import cloudpickle

from drl.core.errors import NumericalError, UserError, WorkerError
from drl.runtime.stop_signals import STOP_SIGNALS
from drl.runtime.streams import forgiving_output

# Entered in the worker, where it gives the function that answers each request.
Service: TypeAlias = Callable[..., AbstractContextManager[Callable[[Any], Any]]]

_GRACE_SECONDS = 2.0  # to close its environments, before it is killed


class Worker:
    """A spawned process that runs `service(*shared)`.

    The service is copied by value, so it may be a lambda or use classes from a script or a notebook.
    `shared` goes through multiprocessing's own pickler, which puts tensors in shared memory.
    """

    def __init__(self, service: Service, *shared: Any) -> None:
        try:
            pickled = cloudpickle.dumps(service)
        except Exception as error:
            raise UserError(
                f"The environment or a part of yours cannot be copied to a worker process: {error}. "
                "Open files and connections inside the environment, not around it."
            ) from error
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, pickled, *shared), daemon=True)
        with _without_main_script(), _stop_signals_blocked(), theirs:
            self._process.start()
        # Also when this is collected, and at exit before multiprocessing waits for its children.
        self.close = util.Finalize(self, _stop, (self._connection, self._process), exitpriority=0)

    def ask(self, request: Any) -> None:
        with suppress(ConnectionError):  # `answer` will say why
            self._connection.send(request)

    def answer(self) -> Any:
        try:
            answer, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(_GRACE_SECONDS)
            raise WorkerError(f"A worker process died, with exit status {self._process.exitcode}.") from None
        if error is not None:
            raise error
        return answer


def with_answers(workers: Sequence[Worker], timeout_seconds: float) -> list[Worker]:
    """Those that have answered or died, as soon as there are any."""
    ready = wait([worker._connection for worker in workers], timeout_seconds)
    return [worker for worker in workers if worker._connection in ready]


def close_all(workers: Sequence[Worker]) -> None:
    for worker in workers:  # so that they all wind down at once
        worker._connection.close()
    for worker in workers:
        worker.close()


def _stop(connection: Connection, process: BaseProcess) -> None:
    connection.close()
    process.join(_GRACE_SECONDS)
    process.kill()
    process.join()


def _serve(connection: Connection, pickled: bytes, *shared: Any) -> None:
    # A terminal or a scheduler signals the whole group. The parent saves first, and then hangs up.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: None)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    multiprocessing.current_process().daemon = False  # or an environment could start no process of its own
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        with forgiving_output(), cloudpickle.loads(pickled)(*shared) as respond:
            for request in _requests(connection):
                _reply(connection, respond(request), None)
    except (UserError, NumericalError) as error:
        _reply(connection, None, error)
    except Exception:
        _reply(connection, None, WorkerError(f"A worker process failed.\n\n{traceback.format_exc()}"))


def _follow_parent() -> None:
    """An environment that hangs would never see the parent hang up."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _requests(connection: Connection) -> Iterator[Any]:
    """Ends when the parent hangs up, which the system does for it if it is killed."""
    with suppress(EOFError, ConnectionError):
        while True:
            yield connection.recv()


def _reply(connection: Connection, answer: Any, error: Exception | None) -> None:
    with suppress(ConnectionError):
        connection.send((answer, error))


@contextmanager
def _without_main_script() -> Iterator[None]:
    """Or spawning would run the user's script again in each worker, and start its training there too."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A worker inherits the block, which covers the seconds before it has handlers of its own."""
    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # starting that would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
