"""Targets and losses for action values. Losses are unreduced: one number for each transition."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor
from torch.nn import functional

ValueLoss: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def value_of(q_values: Tensor, actions: Tensor) -> Tensor:
    return q_values.gather(1, actions.unsqueeze(1)).squeeze(1)


def outputs_of(outputs: Tensor, actions: Tensor) -> Tensor:
    """[batch, action, atom] to [batch, atom]."""
    return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)


class Munchausen(NamedTuple):
    """Adds the policy's own log-probability to the reward (Vieillard et al., 2020), which widens action gaps.

    The policy is a softmax of masked values at `temperature`.
    """

    temperature: float = 0.03
    weight: float = 0.9

    def bonus(self, q_values: Tensor, actions: Tensor) -> Tensor:
        return self.weight * (self.temperature * value_of(self._logits(q_values).log_softmax(1), actions)).clamp(min=-1)

    def soft_expectation(self, outputs: Tensor, q_values: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs averaged over the policy's actions, and what its entropy is worth."""
        log_policy = self._logits(q_values).log_softmax(1)
        policy = log_policy.exp()
        return (policy.unsqueeze(2) * outputs).sum(1), -self.temperature * (policy * log_policy).sum(1)

    def _logits(self, q_values: Tensor) -> Tensor:
        """The floor keeps an illegal action's logit finite."""
        return ((q_values - q_values.amax(1, keepdim=True)) / self.temperature).clamp(min=-1e30)


def action_gap(q_values: Tensor, actions: Tensor) -> Tensor:
    """How far each action's value is below the best of the masked `q_values`, counted up to 1."""
    return (q_values.amax(1) - value_of(q_values, actions)).clamp(0, 1)


def squared_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(prediction, target, reduction="none")


def huber_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Its gradient is the error clipped to ±1, as in the 2015 DQN paper."""
    return functional.huber_loss(prediction, target, reduction="none")
