"""An environment's actions, and the numbers that stand for them inside the trainers."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from drl.core.errors import NumericalError, UserError
from drl.core.records import Array

UNBOUNDED = 1e30  # some environments write infinity as the largest float


class DiscreteActions:
    """Counted from 0. The environment's own start at `first`."""

    shape: tuple[int, ...] = ()
    dtype = np.int64

    def __init__(self, space: Discrete) -> None:
        self.space, self.count, self.first = space, int(space.n), int(space.start)

    def for_env(self, actions: Array) -> list[Any]:
        return (actions + self.first if self.first else actions).tolist()

    def batch_for_env(self, actions: Array) -> Array:
        return actions + self.first

    def checked(self, actions: Array) -> Array:
        numbers = actions.tolist()
        if actions.dtype.kind not in "iu" or min(numbers) < 0 or max(numbers) >= self.count:
            raise ValueError(f"actions must be integers from 0 to {self.count - 1}, not {actions}")
        return actions.astype(np.int64)

    def __str__(self) -> str:
        return f"{self.count} actions"


class ContinuousActions:
    """Flat vectors, in which -1 and 1 stand for a finite pair of bounds, so a policy need not know the units.

    The environment gets `clip(centre + radius * action, low, high)`, and the learner keeps what it drew.
    """

    dtype = np.float32
    first = 0

    def __init__(self, space: Box) -> None:
        self.space, self.count = space, space.low.size
        self.shape = (self.count,)
        self.low, self.high = space.low.ravel(), space.high.ravel()
        bounded = (np.abs(self.low) < UNBOUNDED) & (np.abs(self.high) < UNBOUNDED)
        low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def for_env(self, actions: Array) -> list[Any]:
        return list(self.batch_for_env(actions))

    def batch_for_env(self, actions: Array) -> Array:
        scaled = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        return scaled.astype(self.space.dtype).reshape(-1, *self.space.shape)

    def checked(self, actions: Array) -> Array:
        if not np.isfinite(actions).all():
            raise NumericalError("the policy chose an action that is not finite; try a lower learning rate")
        return actions.astype(np.float32)

    def __str__(self) -> str:
        return f"continuous actions in {self.space}"


def read_actions(space: gym.Space[Any]) -> DiscreteActions | ContinuousActions:
    if isinstance(space, Discrete):
        return DiscreteActions(space)
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return ContinuousActions(space)
    raise UserError(f"Actions must be Discrete, or a Box of floats, and this environment has {space}. Wrap it.")
