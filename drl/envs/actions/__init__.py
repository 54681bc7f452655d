"""An environment's actions, and the numbers that stand for them inside the trainers."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from drl.core.errors import UserError
from drl.envs.actions.base import Actions
from drl.envs.actions.continuous import UNBOUNDED, ContinuousActions
from drl.envs.actions.discrete import DiscreteActions
from drl.envs.actions.joint import JointActions
from drl.envs.actions.multi import MultiActions
from drl.envs.actions.nesting import is_discrete, part_sizes

__all__ = [
    "MAX_ACTIONS",
    "UNBOUNDED",
    "Actions",
    "ContinuousActions",
    "DiscreteActions",
    "JointActions",
    "MultiActions",
    "read_actions",
    "suited_to_mask",
]

MAX_ACTIONS = 100_000


def read_actions(space: gym.Space[Any] | Actions) -> Actions:
    if isinstance(space, Actions):
        return space
    if isinstance(space, Discrete):
        return DiscreteActions(space)
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return ContinuousActions(space)
    if not is_discrete(space):
        raise UserError(
            "Actions must be a Box of floats, or discrete: Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict "
            f"of those. This environment has {space}. Wrap it."
        )
    if sum(part_sizes(space)) > MAX_ACTIONS:
        raise UserError(f"This environment is too large: the parts of an action may have {MAX_ACTIONS:,} choices.")
    return MultiActions(space)


def suited_to_mask(actions: MultiActions, mask: Any) -> Actions:
    """The actions as any policy has to see them, if an episode opens with this mask.

    A mask with a flag for each combination can forbid what masks of the parts cannot.
    """
    if mask is None:
        return actions
    given = actions.flat_mask(mask)
    if len(given) == actions.gymnasium_size < actions.count and given.max() <= 1:  # it would leave no choice at all
        raise UserError(actions.binary_advice)
    if len(given) == actions.combinations != actions.count and len(given) <= MAX_ACTIONS:
        return JointActions(actions, has_joint_masks=True)
    return actions
