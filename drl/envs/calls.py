"""Calling a method of training environments, in a way that a resumed run can repeat."""

import json
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np

from drl.core.errors import UserError, WorkerError
from drl.core.plain import from_json, to_json
from drl.envs.wrappers.layers import Env


class Failure(NamedTuple):
    """Stands for the result of an environment whose method raised. The other environments are still called."""

    error: Exception
    ran: bool = False  # the method did its work, and only its result was lost


class EnvCall(NamedTuple):
    name: str
    arguments: str  # as JSON, so that each environment, and each repeat, gets an equal copy of its own
    seed: int  # for the first environment's random draws. The next one has the next number.

    @classmethod
    def of(cls, name: str, args: Sequence[Any], kwargs: dict[str, Any], seed: int) -> Self:
        if not isinstance(name, str):
            raise UserError(f"call_envs takes the name of a method, and not a {type(name).__name__}.")
        if name in ("reset", "step", "close"):
            raise UserError(f"call_envs cannot call {name}: the run would lose track of its episodes.")
        try:
            return cls(name, to_json([list(args), kwargs]), seed)
        except TypeError as error:
            raise UserError(
                f"call_envs saves its arguments, so that a resumed run can repeat the call, and cannot save {error}. "
                "Pass numbers, text or NumPy arrays, or lists, tuples and dicts of those."
            ) from None

    def from_env(self, index: int) -> Self:
        """The same call, for a share of the environments that begins at this one."""
        return self._replace(seed=self.seed + index)

    def on(self, envs: Sequence[Env]) -> list[Any]:
        """Each environment's result, or its `Failure`."""
        from drl.runtime.generators import seeded_globals  # it needs PyTorch, which `drl list` does not wait for

        results = []
        for index, env in enumerate(envs):
            # A resumed run cannot know where the generators stood at an old call, so each call has its own.
            core, rng = env.unwrapped, np.random.default_rng(self.seed + index)
            own, core._np_random = core._np_random, rng
            try:
                with seeded_globals(rng):
                    results.append(self._on_one(env))
            except Exception as error:
                results.append(Failure(error))
            finally:
                if core._np_random is rng:
                    core._np_random = own
        return results

    def _on_one(self, env: Env) -> Any:
        args, kwargs = from_json(self.arguments)
        if not env.has_wrapper_attr(self.name):
            raise UserError(f"Neither {type(env.unwrapped).__name__} nor its wrappers have a method {self.name!r}.")
        if callable(found := env.get_wrapper_attr(self.name)):
            return found(*args, **kwargs)
        if args or kwargs:
            raise UserError(
                f"{self.name} is no method. To set it, write call_envs('set_wrapper_attr', {self.name!r}, value)."
            )
        return found


def packed(results: list[Any]) -> bytes:
    """A worker's results, for `cloudpickle.loads`. One that cannot be sent must not end the worker."""

    def sendable(result: Any) -> Any:
        if not isinstance(result, Failure) or isinstance(result.error, UserError):
            return result
        trace = "".join(traceback.format_exception(result.error))
        return Failure(WorkerError(f"A call failed in a worker process.\n\n{trace}"))

    try:
        return cloudpickle.dumps(list(map(sendable, results)))
    except Exception as error:
        refusal = UserError(f"The method ran, but its result cannot leave its worker process: {error}.")
        return cloudpickle.dumps([None] * (len(results) - 1) + [Failure(refusal, ran=True)])


class CallLog:
    """The calls that some environments have had, each with the number of steps that came before it."""

    def __init__(self, saved: str = "[]") -> None:
        self._entries = [(position, EnvCall(*call)) for position, call in json.loads(saved)]
        self._repeated = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, position: int, call: EnvCall, results: list[Any]) -> None:
        """A call that failed everywhere is left out: once its method is mended, a repeat would change the run."""
        if not results or any(not isinstance(result, Failure) or result.ran for result in results):
            self._entries.append((position, call))

    def to_repeat(self, position: float = float("inf")) -> Iterator[EnvCall]:
        """After loading: those that were made by `position`, and have not been given yet."""
        while self._repeated < len(self._entries) and self._entries[self._repeated][0] <= position:
            self._repeated += 1
            yield self._entries[self._repeated - 1][1]

    def to_json(self) -> str:
        return json.dumps(self._entries)
