"""Vectors of real numbers, such as torques."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from drl.core.errors import NumericalError
from drl.core.records import Array
from drl.envs.actions.base import Actions, finite_numbers

if TYPE_CHECKING:
    from torch import Tensor

    from drl.ops.distributions import Distribution

UNBOUNDED = 1e30  # some environments write infinity as the largest float


class ContinuousActions(Actions):
    """Flat vectors, in which -1 and 1 stand for a finite pair of bounds, so a policy need not know the units.

    The environment gets `clip(centre + radius * action, low, high)`, and the learner keeps what it drew.
    """

    space: Box
    dtype = stored_dtype = np.float32
    takes_masks = False
    family = "continuous"

    def __init__(self, space: Box) -> None:
        self.space, self.count = space, space.low.size
        self.shape = (self.count,)
        precision = np.promote_types(space.dtype, np.float32)  # in float16, the sum of two bounds may overflow
        self.low, self.high = space.low.astype(precision).ravel(), space.high.astype(precision).ravel()
        bounded = (np.abs(self.low) < UNBOUNDED) & (np.abs(self.high) < UNBOUNDED)
        low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def distribution(self) -> "Distribution":
        from drl.ops.distributions import Gaussian

        return Gaussian(self.count)

    def batch_for_env(self, actions: Array) -> Any:
        scaled = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        return scaled.astype(self.space.dtype).reshape(-1, *self.space.shape)

    def for_env(self, actions: Array) -> list[Any]:
        batch = self.batch_for_env(actions)
        return list(batch if self.space.shape else map(np.asarray, batch))  # a Box holds arrays, and no scalars

    def for_export(self, actions: "Tensor") -> "Tensor":
        import torch

        centre, radius, low, high = map(torch.tensor, (self.centre, self.radius, self.low, self.high))
        return torch.minimum(torch.maximum(centre + radius * actions, low), high).reshape(-1, *self.space.shape)

    def from_env(self, action: Any) -> Array:
        return (finite_numbers(action).reshape(1, self.count) - self.centre) / self.radius

    def checked(self, actions: Array) -> Array:
        if not np.isfinite(actions).all():
            raise NumericalError("the policy chose an action that is not finite; try a lower learning rate")
        return actions.astype(np.float32)

    def random(self, masks: Array, rng: np.random.Generator) -> Array:
        return rng.normal(0, 0.5, masks.shape)

    def made_legal(self, actions: Array, masks: Array) -> Array:
        return actions

    def names(self) -> list[str]:
        return list(map(str, range(self.count)))

    def places(self, action: Array) -> list[int]:
        return []

    @property
    def layout(self) -> Hashable:
        return "continuous", self.count

    def with_one_more(self) -> gym.Space[Any]:
        return Box(-1, 1, (self.count + 1,))

    def __str__(self) -> str:
        return f"continuous actions in {self.space}"
