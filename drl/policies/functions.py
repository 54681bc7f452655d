"""A plain function in the place of a policy, such as a scripted baseline or another library's agent."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from drl.core.errors import UserError
from drl.core.records import Array
from drl.envs import Spaces


class ActionFunction:
    """Gives a function the environment's own observations, and checks the actions that come back.

    A function with a parameter called `mask` also gets the flags of the legal actions.
    """

    def __init__(self, function: Callable[..., Any], spaces: Spaces) -> None:
        self._function, self._space, self._takes_mask = function, spaces.actions.space, False
        with suppress(TypeError, ValueError):  # some built-in functions have no signature
            self._takes_mask = "mask" in inspect.signature(function).parameters and spaces.actions.takes_masks
        self.spaces = spaces
        if isinstance(self._space, Box):  # with no bounds, its actions reach the environment unscaled and unclipped
            unbounded = Box(-np.inf, np.inf, self._space.shape, self._space.dtype.type)
            self.spaces = spaces.with_actions(unbounded)

    def choose(self, observation: Any, mask: Array) -> Array:
        """As a batch of one action, in the form that `spaces.actions` takes."""
        given = self._function(observation, mask=mask.copy()) if self._takes_mask else self._function(observation)
        with suppress(TypeError, ValueError):
            return self.spaces.actions.from_env(given)
        raise UserError(f"The function must return one action in {self._space}, but it returned {given!r:.100}.")
