"""PQN (Gallici et al., 2025): Q(λ) on fresh rollouts. LayerNorm stands in for the replay and the target network."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drl.agents.agent import with_auxiliary
from drl.agents.descent import AnyOptimizer, descend
from drl.agents.rollout_agent import RolloutAgent
from drl.core.records import Array, Experience
from drl.core.schedules import Schedule
from drl.nets import QNetwork
from drl.nets.moments import reward_scale
from drl.nets.recurrent import Memory
from drl.ops.masks import epsilon_greedy
from drl.ops.returns import lambda_returns
from drl.ops.value_losses import ValueLoss, squared_loss, value_of


class PQN(RolloutAgent):
    """Q(λ) on rollouts. Its traces are Peng's, as in the paper: an exploring action does not cut them.

    Its `prepare` gives the columns `action` and `target`.

    Args:
        network: A `QNetwork` with a scalar head.
        optimizer: Of the network's parameters, from `drl.nets` or `torch.optim`.
        epsilon: The probability of a random action, as a function of the environment steps.
        gamma: The discount factor for each step.
        trace_decay: The λ of its returns.
        loss: A function of predictions and targets, each in shape [batch].
        learning_rate: A function of the environment steps. With None, the optimiser keeps its own rate.
        max_gradient_norm: Larger gradients are scaled down to this norm.
    """

    network: QNetwork

    def __init__(
        self,
        network: QNetwork,
        optimizer: AnyOptimizer,
        *,
        epsilon: Schedule,
        gamma: float = 0.99,
        trace_decay: float = 0.65,
        loss: ValueLoss = squared_loss,
        learning_rate: Schedule | None = None,
        max_gradient_norm: float = math.inf,
    ) -> None:
        super().__init__(network, optimizer, gamma, trace_decay, learning_rate, ("q", "loss", "gradient_norm"))
        self.epsilon = epsilon
        self._loss = loss
        self._max_gradient_norm = max_gradient_norm

    def choose(self, outputs: Array, mask: Array, steps: int, rng: np.random.Generator) -> Array:
        return epsilon_greedy(outputs.argmax(1), mask, self.epsilon(steps), rng)

    def prepare(self, experience: Experience) -> dict[str, Array]:
        q_values, _, action, reward, terminal, truncated, valid, _ = experience
        next_values = q_values[1:].max(-1) / reward_scale(self.network)
        self._observe_rewards(experience)
        reward = reward / reward_scale(self.network)
        targets = lambda_returns(reward, next_values, terminal, truncated, self._gamma, self._trace_decay)
        return {"action": action[valid], "target": targets[valid]}

    def update(self, observations: Tensor, weights: Tensor, *, memory: Memory | None = None, **columns: Tensor) -> None:
        objective = partial(self._objective, observations, weights, memory, columns)
        with self._modes.learning():
            q, losses, norm = descend(self.optimizer, objective, self._max_gradient_norm)
        self._metrics.add(torch.stack([q @ weights, losses @ weights, norm]))

    def _objective(
        self, observations: Tensor, weights: Tensor, memory: Memory | None, columns: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        q = value_of(self.network.outputs(observations, memory=memory).squeeze(2), columns["action"])
        losses = self._loss(q, columns["target"])
        total = with_auxiliary(losses, self.auxiliary_losses(observations, columns))
        return total, weights, q.detach(), losses.detach()

    def take_metrics(self, steps: int) -> dict[str, float]:
        return super().take_metrics(steps) | {"epsilon": self.epsilon(steps)}
