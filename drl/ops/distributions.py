"""A policy's distribution over actions, as functions of the numbers that its network gives.

Actions are drawn on the host, from NumPy's generators. What is learned from works on tensors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from drl.core.records import Array
from drl.ops.masks import masked
from drl.ops.value_losses import value_of

Rows = TypeVar("Rows", Array, Tensor)

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(ABC):
    """Its methods take parameters in shape [batch, parameter].

    Attributes:
        size: How many of the parameters depend on the observation.
        num_stds: How many log standard deviations follow those. A distribution without any has `probabilities`.
    """

    num_stds = 0

    def __init__(self, size: int) -> None:
        self.size = size

    @abstractmethod
    def restrict(self, parameters: Tensor, mask: Tensor, /) -> Tensor:
        """The parameters of the distribution over the legal actions only."""

    @abstractmethod
    def log_prob_and_entropy(self, parameters: Tensor, actions: Tensor, /) -> tuple[Tensor, Tensor]:
        """Both in nats, and in shape [batch]."""

    @abstractmethod
    def mode(self, parameters: Tensor, /) -> Tensor:
        """The most probable actions."""

    @abstractmethod
    def sample(self, parameters: Array, rng: np.random.Generator, /) -> Array: ...

    def probabilities(self, parameters: Tensor, /) -> Tensor:
        """Of each choice, in the shape of the mask."""
        raise NotImplementedError


class Categorical(Distribution):
    """The parameters are one logit for each action."""

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor:
        return logits.softmax(1)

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


class MultiCategorical(Distribution):
    """Independent choices. The parameters are the logits of each part in turn, and an action has a number for each.

    Where the `sizes` repeat, as those of binary parts do, each repeat becomes a row, so the work does not grow.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sum(sizes))
        sizes, self._parts = list(sizes), len(sizes)
        periods = (period for period in range(1, len(sizes) + 1) if len(sizes) % period == 0)
        self._pattern = next(sizes[:period] for period in periods if sizes[period:] == sizes[:-period])
        self._spans = list(pairwise([0, *accumulate(self._pattern)]))

    def _split(self, logits: Rows) -> list[Rows]:
        rows = logits.reshape(-1, sum(self._pattern))
        return [rows] if len(self._spans) == 1 else [rows[:, start:end] for start, end in self._spans]

    def restrict(self, logits: Tensor, mask: Tensor) -> Tensor:
        return masked(logits, mask)

    def log_prob_and_entropy(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = [part.log_softmax(1) for part in self._split(logits)]
        chosen = torch.stack(list(map(value_of, log_probs, actions.reshape(-1, len(log_probs)).unbind(1))), 1)
        joined = torch.cat(log_probs, 1).reshape(-1, self.size)
        return chosen.reshape(-1, self._parts).sum(1), -(joined.exp() * joined).sum(1)

    def mode(self, logits: Tensor) -> Tensor:
        return torch.stack([part.argmax(1) for part in self._split(logits)], 1).reshape(-1, self._parts)

    def sample(self, logits: Array, rng: np.random.Generator) -> Array:
        noisy = logits + rng.gumbel(size=logits.shape)
        return np.stack([part.argmax(1) for part in self._split(noisy)], 1).reshape(-1, self._parts)

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.cat([part.softmax(1) for part in self._split(logits)], 1).reshape(-1, self.size)


class Gaussian(Distribution):
    """The parameters are the mean of each dimension, and then the logarithm of each standard deviation."""

    def __init__(self, size: int) -> None:
        self.size = self.num_stds = size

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
