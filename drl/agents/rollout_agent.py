"""What the rollout loop needs from an agent."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from drl.agents.agent import Agent
from drl.agents.descent import AnyOptimizer
from drl.core.records import Array, Experience
from drl.core.schedules import Schedule
from drl.nets import ActorCriticNetwork, QNetwork
from drl.nets.recurrent import Memory
from drl.ops.returns import discounted_sums
from drl.runtime import ranks


class RolloutAgent(Agent, ABC):
    """The base of agents that learn from their latest steps. A subclass writes `choose`, `prepare` and `update`.

    `forward` and `update` touch only tensors, so they may be captured. The other methods run on the host.

    Args:
        network: An `ActorCriticNetwork` or a `QNetwork`.
        optimizer, learning_rate, metrics: As in `Agent`.
        gamma: The discount factor for each step.
        trace_decay: The λ of GAE and of λ-returns.
    """

    network: ActorCriticNetwork | QNetwork

    def __init__(
        self,
        network: ActorCriticNetwork | QNetwork,
        optimizer: AnyOptimizer,
        gamma: float,
        trace_decay: float,
        learning_rate: Schedule | None = None,
        metrics: tuple[str, ...] = (),
    ) -> None:
        super().__init__(network, optimizer, learning_rate, metrics)
        self._gamma, self._trace_decay = gamma, trace_decay
        self.sums_so_far: Array = np.zeros(1)  # of each environment's discounted rewards
        self.doubts_reward_scale = False  # it was loaded from another task, whose rewards may have been far larger

    @torch.no_grad()
    def forward(self, observations: Tensor, mask: Tensor, state: Tensor | None = None) -> Tensor:
        """The network's outputs, a row for each observation. The rollout keeps them for `prepare`.

        Only a recurrent network is given a `state`. Its next state is in further columns, which the loop takes off.
        """
        with self._modes.acting():
            if state is None:
                return self.network(observations, mask)
            outputs = self.network(observations, mask, memory := Memory(state))
            assert memory.state is not None
            return torch.cat([outputs, memory.state], 1)

    @abstractmethod
    def choose(self, outputs: Array, mask: Array, steps: int, rng: np.random.Generator) -> Array:
        """Returns an action for each environment, as a NumPy array.

        Args:
            outputs: The network's, as a NumPy array with a row for each environment.
            mask: Booleans for the legal actions, in shape [environment, action].
            steps: The environment steps so far.
            rng: The run's NumPy generator.
        """

    @abstractmethod
    def prepare(self, experience: Experience) -> dict[str, Array]:
        """Turns a rollout's `experience` into the columns that `update` takes as keywords.

        It returns a dict of NumPy arrays, each with a row for each move that `experience.valid` flags.
        """

    @abstractmethod
    def update(self, observations: Tensor, weights: Tensor, *, memory: Memory | None = None, **columns: Tensor) -> None:
        """Takes one gradient step on the weighted sum of a minibatch's losses.

        Args:
            observations: In shape [batch, *spaces.shape].
            weights: Each row's share of the loss, in shape [batch]. Rows of padding have 0.
            memory: Only a recurrent network gets one. An override passes it on, and keeps the rows in their order.
            columns: The minibatch's rows of what `prepare` returned, as tensors.
        """

    def auxiliary_losses(self, observations: Tensor, columns: dict[str, Tensor]) -> Tensor | None:
        """Override it to add losses to one gradient step: in shape [batch], or one number.

        `observations` and `columns` are the minibatch's, as in `update`.
        """
        return None

    def after_update(self, observations: Tensor) -> None:
        """Sees a rollout's `observations`, after its last gradient step.

        The normaliser changes only here, so a rollout is learned from as it was seen. An override calls `super()`.
        """
        if self.network.observations is not None:
            self.network.observations.observe(observations)

    def _observe_rewards(self, experience: Experience) -> None:
        """Teaches the network's normaliser how large discounted sums are. Sums of the past need no estimate."""
        if self.network.reward_sums is None:
            return
        if self.doubts_reward_scale and (largest := max(ranks.team.gather(np.abs(experience.reward).max()))):
            self.doubts_reward_scale = False
            # A running average soon rises to larger rewards, but would never come down to far smaller ones.
            if 10 * largest / max(1 - self._gamma, 1e-3) < self.network.reward_sums.root_mean_square():
                self.network.reward_sums.count.zero_()
        kept = self._gamma * experience.valid
        kept[1:] *= ~experience.terminal[:-1]
        sums = np.array(discounted_sums(experience.reward, kept, self.sums_so_far))
        self.sums_so_far = sums[-1] * ~experience.terminal[-1]
        self.network.reward_sums.observe(torch.from_numpy(sums[experience.valid].astype(np.float32)).to(self.device))
