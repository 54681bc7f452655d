"""Targets and losses for distributions of returns. Losses are unreduced: one number for each transition."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def project(returns: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Shares each return's probability between the two nearest atoms of an even `support` (Bellemare et al., 2017).

    It is a product with every atom's share, since a scatter on a GPU would add in no fixed order.
    """
    return torch.bmm(probabilities.unsqueeze(1), atom_shares(returns, support)).squeeze(1)


def atom_shares(returns: Tensor, support: Tensor) -> Tensor:
    """How much of each return belongs to each atom, in shape [..., atom]."""
    positions = ((returns - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    atoms = torch.arange(len(support), dtype=positions.dtype, device=positions.device)
    return (positions.unsqueeze(-1) - atoms).abs_().neg_().add_(1).relu_()


def compress(returns: Tensor) -> Tensor:
    """A signed square root that is smooth at 0 (Pohlen et al., 2018)."""
    return returns.sign() * ((returns.abs() + 1).sqrt() - 1)


def expand(compressed: Tensor) -> Tensor:
    return compressed * (compressed.abs() + 2)


def gaussian_histogram(means: Tensor, edges: Tensor, std: Tensor) -> Tensor:
    """For `means` in shape [batch, 1]: each bin's share of a normal distribution that is cut at the outer `edges`."""
    below = torch.erf((edges - means.clamp(edges[0], edges[-1])) / (math.sqrt(2) * std))
    return (below[:, 1:] - below[:, :-1]) / (below[:, -1:] - below[:, :1])


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -(target * logits.log_softmax(1)).sum(1)


def quantile_loss(quantiles: Tensor, fractions: Tensor, samples: Tensor, kappa: float) -> Tensor:
    """Summed over the quantiles and averaged over the target's samples (Dabney et al., 2018).

    Errors below `kappa` are squared, which blurs quantiles that lie closer together than that.
    """
    ours, theirs = torch.broadcast_tensors(quantiles.unsqueeze(2), samples.unsqueeze(1))
    fractions = fractions.unsqueeze(-1)
    weights = torch.where(theirs < ours, 1 - fractions, fractions)
    return (weights * functional.smooth_l1_loss(ours, theirs, reduction="none", beta=kappa)).sum(
        (1, 2)
    ) / samples.shape[1]
