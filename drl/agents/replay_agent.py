"""What the replay loop needs from an agent."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from drl.agents.agent import Agent
from drl.core.records import Array, TimeStep, Transitions
from drl.memory import Replay
from drl.runtime.capture import TAPE_BYTES


class ReplayAgent(Agent, ABC):
    """`act` and `update` touch only tensors, so they may be captured. The other methods run on the host.

    Random numbers for the captured methods are drawn on the host, and come to them as arguments.
    """

    batch_size: int
    tape_bytes = TAPE_BYTES  # on a CPU, a call with larger intermediate results runs eagerly

    def draw_for_acting(self, count: int, rng: np.random.Generator) -> list[Array]:
        """Further arguments of `act`, for `count` observations."""
        return []

    @abstractmethod
    def act(self, observations: Tensor, mask: Tensor) -> Tensor:
        """What `explore` needs for each of a batch of observations, such as the best action."""

    @abstractmethod
    def explore(self, envs: slice, chosen: Array, step: TimeStep, steps: int, rng: np.random.Generator) -> Array:
        """The actions that those environments take. `chosen` is what `act` gave for `step`'s observations."""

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

        Given a prioritised replay's importance `weights`, it returns the errors that become the new priorities.
        """

    def after_update(self, updates: int) -> None:
        """`updates` counts the gradient steps so far."""
