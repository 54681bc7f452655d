"""One choice among several."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from drl.core.records import Array
from drl.envs.actions.base import Actions, finite_numbers

if TYPE_CHECKING:
    from torch import Tensor

    from drl.ops.distributions import Distribution


class DiscreteActions(Actions):
    """Counted from 0. The environment's own start at `first`."""

    shape = ()

    def __init__(self, space: Discrete) -> None:
        self.space, self.count, self.first = space, int(space.n), int(space.start)

    def distribution(self) -> "Distribution":
        from drl.ops.distributions import Categorical

        return Categorical(self.count)

    def batch_for_env(self, actions: Array) -> Any:
        return actions + self.first

    def for_env(self, actions: Array) -> list[Any]:
        return (actions + self.first if self.first else actions).tolist()

    def one_for_env(self, action: int) -> Any:
        return action + self.first

    def for_export(self, actions: "Tensor") -> "Tensor":
        return actions + self.first

    def from_env(self, action: Any) -> Array:
        return np.array([range(self.count).index(finite_numbers(action).item() - self.first)], np.int64)

    def checked(self, actions: Array) -> Array:
        numbers = actions.tolist()
        if actions.dtype.kind not in "iu" or min(numbers) < 0 or max(numbers) >= self.count:
            raise ValueError(f"actions must be integers from 0 to {self.count - 1}, not {actions}")
        return actions.astype(np.int64)

    def random(self, masks: Array, rng: np.random.Generator) -> Array:
        return (masks + rng.random(masks.shape)).argmax(1)

    def made_legal(self, actions: Array, masks: Array) -> Array:
        return np.where(masks[np.arange(len(masks)), actions], actions, masks.argmax(1))

    def names(self) -> list[str]:
        return [str(self.first + action) for action in range(self.count)]

    def places(self, action: Array) -> list[int]:
        return [int(action)]

    @property
    def layout(self) -> Hashable:
        return "discrete", self.count, self.first

    def with_one_more(self) -> gym.Space[Any]:
        return Discrete(self.count + 1)

    def __str__(self) -> str:
        return f"{self.count} actions"
