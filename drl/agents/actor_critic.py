"""Policy gradients. REINFORCE, A2C, A3C and PPO differ only in their loss, their λ and how they are fed."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drl.agents.agent import with_auxiliary
from drl.agents.descent import AnyOptimizer, descend
from drl.agents.rollout_agent import RolloutAgent
from drl.core.records import Array, Experience
from drl.core.schedules import Schedule, constant
from drl.nets import ActorCriticNetwork
from drl.nets.moments import reward_scale
from drl.nets.recurrent import Memory
from drl.ops.policy_losses import PolicyLoss, policy_gradient_loss
from drl.ops.returns import lambda_returns
from drl.ops.value_losses import squared_loss
from drl.runtime import ranks


class ActorCritic(RolloutAgent):
    """The agent of PPO, A2C, A3C and REINFORCE. Its advantage is the λ-return less the value, which is GAE.

    Its `prepare` gives the columns `mask`, `action`, `log_prob`, `advantage` and `returns`.

    Args:
        network: An `ActorCriticNetwork`.
        optimizer: Of the network's parameters, from `drl.nets` or `torch.optim`.
        gamma: The discount factor for each step.
        trace_decay: GAE lambda. At 1 the advantage is Monte Carlo's, with a baseline.
        loss: A function of log-probabilities, those at the time of acting, and advantages, each in shape [batch].
        value_weight: The weight of the value's squared error.
        entropy_weight: The weight of the policy's entropy in nats: a number, or a function of the environment steps.
        normalise_advantages: To a mean of 0 and a standard deviation of 1 over each rollout.
        learning_rate: A function of the environment steps. With None, the optimiser keeps its own rate.
        max_gradient_norm: Larger gradients are scaled down to this norm.
    """

    network: ActorCriticNetwork

    def __init__(
        self,
        network: ActorCriticNetwork,
        optimizer: AnyOptimizer,
        *,
        gamma: float = 0.99,
        trace_decay: float = 0.95,
        loss: PolicyLoss = policy_gradient_loss,
        value_weight: float = 0.5,
        entropy_weight: float | Schedule = 0.0,
        normalise_advantages: bool = False,
        learning_rate: Schedule | None = None,
        max_gradient_norm: float = math.inf,
    ) -> None:
        metrics = ("value", "value_loss", "entropy", "policy_loss", "kl", "gradient_norm")
        super().__init__(network, optimizer, gamma, trace_decay, learning_rate, metrics)
        self._loss = loss
        self._entropy_weight = entropy_weight if callable(entropy_weight) else constant(entropy_weight)
        self._filled_weight = self._entropy_weight(0)
        weights = [value_weight, -self._filled_weight, 1.0]
        self._term_weights = torch.tensor(weights, dtype=torch.float32, device=self.device)
        self._normalise_advantages = normalise_advantages
        self._max_gradient_norm = max_gradient_norm

    def choose(self, outputs: Array, mask: Array, steps: int, rng: np.random.Generator) -> Array:
        return self.network.distribution.sample(outputs[:, :-1], rng)

    def prepare(self, experience: Experience) -> dict[str, Array]:
        outputs, mask, action, reward, terminal, truncated, valid, _ = experience
        self._observe_rewards(experience)
        reward = reward / reward_scale(self.network)
        values = outputs[..., -1]
        returns = lambda_returns(reward, values[1:], terminal, truncated, self._gamma, self._trace_decay)[valid]
        advantages = returns - values[:-1][valid]
        if self._normalise_advantages and len(joined := ranks.team.join(advantages)) > 1:
            advantages = (advantages - joined.mean()) / (joined.std() + 1e-8)
        action = action[valid]
        old_log_prob, _ = self.network.distribution.log_prob_and_entropy(
            torch.from_numpy(outputs[:-1, :, :-1][valid]), torch.from_numpy(action)
        )
        return {
            "mask": mask[valid],
            "action": action,
            "log_prob": old_log_prob.numpy(),
            "advantage": advantages,
            "returns": returns,
        }

    def before_update(self, steps: int) -> None:
        super().before_update(steps)
        if (weight := self._entropy_weight(steps)) != self._filled_weight:
            self._filled_weight = weight
            self._term_weights[1].fill_(-weight)

    def update(self, observations: Tensor, weights: Tensor, *, memory: Memory | None = None, **columns: Tensor) -> None:
        objective = partial(self._objective, observations, weights, memory, columns)
        with self._modes.learning():
            value, terms, log_prob, norm = descend(self.optimizer, objective, self._max_gradient_norm)
        with torch.no_grad():
            kl = 0.5 * (log_prob - columns["log_prob"]).square()  # to second order
            self._metrics.add(torch.cat([torch.cat([value[None], terms, kl[None]]) @ weights, norm[None]]))

    def _objective(
        self, observations: Tensor, weights: Tensor, memory: Memory | None, columns: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        parameters, value = self.network.heads(observations, columns["mask"], memory)
        value = value.squeeze(1)
        log_prob, entropy = self.network.distribution.log_prob_and_entropy(parameters, columns["action"])
        policy_losses = self._loss(log_prob, columns["log_prob"], columns["advantage"])
        total = with_auxiliary(policy_losses, self.auxiliary_losses(observations, columns))
        terms = torch.stack([squared_loss(value, columns["returns"]), entropy, total])
        measured = terms if total is policy_losses else torch.cat([terms[:2], policy_losses[None]])
        return terms @ weights, self._term_weights, value, measured, log_prob

    def take_metrics(self, steps: int) -> dict[str, float]:
        metrics = super().take_metrics(steps)
        if self.network.critic is None:
            return {name: mean for name, mean in metrics.items() if not name.startswith("value")}
        return metrics
