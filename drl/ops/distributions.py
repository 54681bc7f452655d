"""A policy's distribution over actions, as functions of the numbers that its network gives.

Actions are drawn on the host, from NumPy's generators. What is learned from works on tensors.
"""

import math
from typing import TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from drl.core.records import Array
from drl.ops.masks import masked
from drl.ops.value_losses import value_of

Rows = TypeVar("Rows", Array, Tensor)

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """The parameters are one logit for each action."""

    @staticmethod
    def restrict(logits: Tensor, mask: Tensor) -> Tensor:
        return masked(logits, mask)

    @staticmethod
    def log_prob_and_entropy(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(1)
        return value_of(log_probs, actions), -(log_probs.exp() * log_probs).sum(1)

    @staticmethod
    def mode(logits: Tensor) -> Tensor:
        return logits.argmax(1)

    @staticmethod
    def sample(logits: Array, rng: np.random.Generator) -> Array:
        return (logits + rng.gumbel(size=logits.shape)).argmax(1)


class Gaussian:
    """The parameters are the mean of each dimension, and then the logarithm of each standard deviation."""

    @staticmethod
    def restrict(parameters: Tensor, mask: Tensor) -> Tensor:
        return parameters

    @staticmethod
    def log_prob_and_entropy(parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = parameters.chunk(2, 1)
        log_volume = log_std.sum(1) + mean.shape[1] * _LOG_ROOT_TWO_PI
        distance = ((actions - mean) / log_std.exp()).square().sum(1)
        return -0.5 * distance - log_volume, log_volume + 0.5 * mean.shape[1]

    @staticmethod
    def mode(parameters: Rows) -> Rows:
        return parameters[:, : parameters.shape[1] // 2]

    @staticmethod
    def sample(parameters: Array, rng: np.random.Generator) -> Array:
        mean = Gaussian.mode(parameters)
        return mean + np.exp(parameters[:, mean.shape[1] :]) * rng.standard_normal(mean.shape, np.float32)


Distribution: TypeAlias = type[Categorical] | type[Gaussian]
