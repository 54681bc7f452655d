"""An environment's actions, and the numbers that stand for them inside the trainers."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from drl.core.errors import UserError
from drl.envs.actions.base import Actions
from drl.envs.actions.continuous import UNBOUNDED, ContinuousActions
from drl.envs.actions.discrete import DiscreteActions

__all__ = ["UNBOUNDED", "Actions", "ContinuousActions", "DiscreteActions", "read_actions"]


def read_actions(space: gym.Space[Any]) -> Actions:
    if isinstance(space, Discrete):
        return DiscreteActions(space)
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return ContinuousActions(space)
    raise UserError(f"Actions must be Discrete, or a Box of floats, and this environment has {space}. Wrap it.")
