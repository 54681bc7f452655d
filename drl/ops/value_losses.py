"""Targets and losses for action values. Losses are unreduced: one number for each transition."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor
from torch.nn import functional

from drl.ops.masks import masked

ValueLoss: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def value_of(q_values: Tensor, actions: Tensor) -> Tensor:
    return q_values.gather(1, actions.unsqueeze(1)).squeeze(1)


def q_learning_target(
    reward: Tensor, discount: Tensor, next_q: Tensor, next_mask: Tensor, choosing_q: Tensor
) -> Tensor:
    """`choosing_q` picks the next action and `next_q` values it. They differ in double Q-learning."""
    return reward + discount * value_of(next_q, masked(choosing_q, next_mask).argmax(1))


def squared_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(prediction, target, reduction="none")


def huber_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Its gradient is the error clipped to ±1, as in the 2015 DQN paper."""
    return functional.huber_loss(prediction, target, reduction="none")
