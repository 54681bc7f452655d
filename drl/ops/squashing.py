"""A Gaussian whose draws pass through tanh, and so stay between -1 and 1."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_LOG_CONSTANT = 0.5 * math.log(2 * math.pi) + math.log(4)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Draws for standard normal `noise`, in shape [batch, dimension], and their log-densities, in shape [batch]."""
    drawn = torch.addcmul(mean, log_std.exp(), noise)
    # The log of tanh's slope is log(4) - 2 * flatness. Unlike log(1 - tanh²), this stays exact at the bounds.
    flatness = drawn + 2 * functional.softplus(-drawn, beta=2)
    return drawn.tanh(), (2 * flatness - log_std - (0.5 * noise * noise + _LOG_CONSTANT)).sum(1)
