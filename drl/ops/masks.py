"""Choosing among legal actions."""

import numpy as np
import torch
from torch import Tensor

from drl.core.records import Array, any_true


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Sinks the values of illegal actions. The floor is finite, because 0 × inf is NaN."""
    return torch.where(mask, values, torch.finfo(values.dtype).min)


def epsilon_greedy(greedy: Array, mask: Array, epsilon: float, rng: np.random.Generator) -> Array:
    """Swaps some greedy actions for uniformly random legal ones. Returns the actions, in shape [batch].

    Args:
        greedy: The best actions, in shape [batch].
        mask: Booleans for the legal actions, in shape [batch, action].
        epsilon: The probability of each swap.
        rng: A NumPy generator.
    """
    explores = rng.random(len(greedy)) < epsilon
    if not any_true(explores):
        return greedy
    random_legal = (mask + rng.random(mask.shape)).argmax(1)
    return np.where(explores, random_legal, greedy)
