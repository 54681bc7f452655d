"""Opening a user's vector environment as often as a run needs it, from a function or from one object."""

import copy
import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from gymnasium.vector import AsyncVectorEnv, VectorEnv

from drl.core.errors import UserError
from drl.envs.batches.batch import Batch, Vector


def refuse_other_batches(env: Any) -> None:
    if any(base.__name__ == "VecEnv" for base in type(env).__mro__):
        raise UserError(
            f"{type(env).__name__} is a Stable-Baselines3 VecEnv, which has another interface than Gymnasium's. "
            "Give env the id or the function that makes one environment, and set num_envs: drl makes the copies. "
            "For SubprocVecEnv set machine.env_processes. Leave VecNormalize out, since deep recipes scale for "
            "themselves. A gymnasium.vector.VectorEnv also works."
        )


class Opener:
    """Makes a new vector environment for each use."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def open(self, for_training: bool = False) -> Batch:
        if os.name != "posix":
            return Batch(self._make())
        # Ctrl-C reaches a whole process group. Workers inherit this block, so they live until the run has saved.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return Batch(self._make())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Lender:
    """For one object, which trains and is never closed. Checks and evaluations get copies of it as it first was.

    One that cannot be copied, such as an AsyncVectorEnv, serves one use at a time.
    """

    def __init__(self, vector: Vector) -> None:
        if vector.closed:
            raise UserError("This vector environment has been closed. Give env a function that makes a new one.")
        self._vector, self._is_lent = vector, False
        self._original: Vector | None = None
        if not isinstance(vector.unwrapped, AsyncVectorEnv):
            with suppress(Exception):  # a user's object may hold anything
                self._original = copy.deepcopy(vector)

    def open(self, for_training: bool = False) -> Batch:
        if self._original is not None and not for_training:
            return Batch(copy.deepcopy(self._original))
        if self._is_lent:
            raise UserError("It is one object that cannot be copied. Give env a function that makes a new one")
        batch, self._is_lent = Batch(self._vector, self._release), True
        return batch

    def _release(self) -> None:
        self._is_lent = False


def opener_for(make: Callable[[], Any], first: Vector) -> Opener | Lender:
    """`first` is what the function has just returned. It is closed, unless the function always returns it."""
    try:
        second = make()
    except Exception:  # a simulator may allow only one open copy
        second = None
    if isinstance(second, VectorEnv) and second.unwrapped is first.unwrapped:
        return Lender(first)
    with closing(first):
        if isinstance(second, VectorEnv):
            second.close()
    return Opener(make)
