"""Losses for a policy. They are unreduced: one number for each step."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

# Of the action's log-probability now, its log-probability when it was drawn, and its advantage.
PolicyLoss: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def policy_gradient_loss(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
    """Of REINFORCE, A2C and A3C."""
    return -advantage * log_prob


def clipped_loss(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip: float = 0.2) -> Tensor:
    """PPO's: nothing more is gained once an action's probability has moved by the share `clip`."""
    ratio = (log_prob - old_log_prob).exp()
    gains = torch.where(advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))
    return -advantage * gains
