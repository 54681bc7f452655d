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
    flatness = functional.softplus(drawn + drawn) - drawn
    terms = torch.addcmul(log_std, noise, noise, value=0.5).sub(flatness, alpha=2)
    return drawn.tanh(), -_LOG_CONSTANT * mean.shape[1] - terms.sum(1)
