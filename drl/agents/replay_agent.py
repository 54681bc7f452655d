"""What the replay loop needs from an agent."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from drl.agents.agent import Agent
from drl.core.records import Array, TimeStep, Transitions
from drl.memory import Replay
from drl.runtime.capture import TAPE_BYTES


class ReplayAgent(Agent, ABC):
    """The base of agents that learn from a replay. A subclass writes `act`, `explore` and `update`.

    `act` and `update` touch only tensors, so they may be captured. The other methods run on the host. Random numbers
    for the captured methods are drawn on the host, and come to them as arguments.

    Attributes:
        batch_size: Transitions in each gradient step. A subclass sets it.
    """

    batch_size: int
    tape_bytes = TAPE_BYTES  # on a CPU, a call with larger intermediate results runs eagerly

    def draw_for_acting(self, count: int, rng: np.random.Generator) -> list[Array]:
        """Further arguments of `act`, for `count` observations."""
        return []

    @abstractmethod
    def act(self, observations: Tensor, mask: Tensor) -> Tensor:
        """Returns a row for each observation with what `explore` needs, such as the best action.

        Args:
            observations: In shape [batch, *spaces.shape].
            mask: Booleans for the legal actions, in shape [batch, action].
        """

    @abstractmethod
    def explore(self, envs: slice, chosen: Array, step: TimeStep, steps: int, rng: np.random.Generator) -> Array:
        """Returns the actions that a group of environments takes, as a NumPy array with a row for each.

        Args:
            envs: The group, as a slice of all the environments.
            chosen: What `act` gave, as a NumPy array.
            step: The group's latest `TimeStep`.
            steps: The environment steps so far.
            rng: The run's NumPy generator.
        """

    def observe(self, envs: slice, rewards: Array, terminal: Array, first: Array, updates: int) -> None:
        """Sees one step of those environments as the replay has stored it."""

    def draw_for_update(self, replay: Replay, starts: Array, rng: np.random.Generator) -> dict[str, Array]:
        """Further keywords of `update`, for the transitions that start at those rows of the replay."""
        return {}

    def longest_burst(self, updates: int) -> int:
        """How many gradient steps may share the next call of `update`, after `updates` steps so far."""
        return 1

    @abstractmethod
    def update(self, batch: Transitions[Tensor], weights: Tensor | None = None) -> Tensor | None:
        """Takes one gradient step for every `batch_size` transitions.

        Args:
            batch: `Transitions` of tensors.
            weights: A prioritised replay's importance weights, in shape [batch]. Given those, it returns the errors
                that become the new priorities, in the same shape.
        """

    def after_update(self, updates: int) -> None:
        """Runs on the host after each call of `update`. `updates` counts the gradient steps so far."""
