"""A Gymnasium vector environment, with its wrappers and members, behind the interface of one environment."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from drl.core.errors import UserError
from drl.core.plain import from_json
from drl.core.records import Array
from drl.envs.calls import EnvCall, Failure
from drl.envs.wrappers.layers import Env, layers

Vector: TypeAlias = gym.vector.VectorEnv[Any, Any, Any]


class Batch(gym.Env[Any, Any]):
    """Its `reset` and `step` are those of the whole batch. So what drl does to one environment can be done to it.

    Attributes:
        layers: The vector wrappers, from the outermost, and then the vector environment itself.
        members: The single environments inside it, if they are in this process.
        has_members: Whether it is made of single environments, here or in other processes.
    """

    def __init__(self, vector: Vector, release: Callable[[], None] | None = None) -> None:
        """With `release`, closing calls that and leaves the vector environment open."""
        self.vector, self._release, self.size = vector, release, int(vector.num_envs)
        self.layers: list[Any] = layers(vector)
        self.core: Any = self.layers[-1]
        self.name = type(self.core).__name__
        self.has_members = isinstance(self.core, SyncVectorEnv | AsyncVectorEnv)
        self.members: list[Env] = self.core.envs if isinstance(self.core, SyncVectorEnv) else []
        self.declares_mode = "autoreset_mode" in vector.metadata
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        if self.has_members and vector.metadata is self.core.metadata:
            declared = self.core.autoreset_mode  # older Gymnasiums share one dict between all batches of a class
        try:
            self.mode = AutoresetMode(declared)
        except ValueError as error:
            raise UserError(f"In the metadata of {self.name}, {error}.") from None
        self.can_reset_some = self.has_members or self.mode == AutoresetMode.DISABLED

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._checked(self.vector.reset(seed=seed, options=options), 2, "reset", "observations, infos")

    def step(self, action: Any) -> Any:
        fields = "observations, rewards, terminations, truncations, infos"
        return self._checked(self.vector.step(action), 5, "step", fields)

    def _checked(self, outcome: Any, count: int, method: str, fields: str) -> Any:
        if not isinstance(outcome, tuple | list) or len(outcome) != count or not _is_info(outcome[-1], self.size):
            raise UserError(
                f"{self.name}.{method} must return ({fields}), where infos is a dict such as {{}}. "
                f"It returned {outcome!r:.100}."
            )
        return outcome

    def column(self, values: Any, dtype: type, name: str) -> Array:
        """A copy, with one number for each member."""
        try:
            return np.asarray(values).astype(dtype).reshape(self.size)
        except (TypeError, ValueError):
            raise UserError(f"{self.name}.step must give {self.size} {name}, not {values!r:.100}.") from None

    def members_have(self, name: str) -> bool:
        return self.has_members and all(self.core.call("has_wrapper_attr", name))

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self.layers)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(next(layer for layer in self.layers if hasattr(layer, name)), name)

    def call(self, call: EnvCall) -> list[Any]:
        """A result for each member. Where they lack the method, the one result of the vector environment's own."""
        try:
            args, kwargs = from_json(call.arguments)
            is_for_batch = call.name == "set_wrapper_attr" and args and not self.members_have(args[0])
            if is_for_batch or not self.members_have(call.name):
                return call.on([_Callee(self)])  # type: ignore[list-item]
            return call.on(self.members) if self.members else list(self.core.call(call.name, *args, **kwargs))
        except Exception as error:
            return [Failure(error)]

    def close(self) -> None:
        release, self._release = self._release, lambda: None
        if release is not None:
            release()
        elif isinstance(self.core, AsyncVectorEnv) and not all(worker.is_alive() for worker in self.core.processes):
            self.core.close(terminate=True)  # an orderly close would wait for the dead worker's answer
        else:
            self.vector.close()


def _is_info(info: Any, size: int) -> bool:
    return isinstance(info, Mapping) or (isinstance(info, list) and len(info) == size)


class _Callee:
    """What `EnvCall` needs of an environment."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self.unwrapped = batch, batch.core

    def has_wrapper_attr(self, name: str) -> bool:
        return name == "set_wrapper_attr" or self._batch.has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return self._set if name == "set_wrapper_attr" else self._batch.get_wrapper_attr(name)

    def _set(self, name: str, value: Any) -> None:
        if not (owners := [layer for layer in self._batch.layers if hasattr(layer, name)]):
            raise UserError(f"Neither {self._batch.name} nor its wrappers have an attribute {name!r}.")
        setattr(owners[0], name, value)


class PartialReset(dict[str, Any]):
    """The options of a reset of some members.

    Gymnasium's vector environments pop `reset_mask`, and its RecordEpisodeStatistics looks for the key afterwards.
    Finding none, it would forget the scores of all episodes under way. So the key can still be read once it is gone.
    """

    def __init__(self, which: Array) -> None:
        super().__init__(reset_mask=which)
        self._which = which

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *[self._which] if key == "reset_mask" else default)
