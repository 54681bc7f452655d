"""What a Q-network's outputs mean. It gives `atoms` numbers for each action, and a head reads and scores them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from drl.core.records import Array
from drl.nets.encoders.basic import MLP, Flatten
from drl.ops.distributional import (
    atom_shares,
    compress,
    cross_entropy,
    expand,
    gaussian_histogram,
    project,
    quantile_loss,
)
from drl.ops.value_losses import ValueLoss

_COSINES = 64
_BLUR_BINS = 0.75  # the standard deviation of a histogram's target


class ScalarHead(nn.Module):
    """One number, which is the action's value. The other heads override what differs."""

    atoms = 1

    def values(self, outputs: Tensor) -> Tensor:
        """[batch, action, atom] to [batch, action]."""
        return outputs.squeeze(-1)

    def mixable(self, outputs: Tensor) -> Tensor:
        """The outputs in a form that can be averaged over a policy's actions."""
        return outputs

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        """`next_outputs` is mixable, in shape [batch, atom]."""
        return reward.unsqueeze(1) + discount.unsqueeze(1) * next_outputs

    def losses(self, outputs: Tensor, target: Tensor, fractions: Tensor | None, loss: ValueLoss) -> Tensor:
        return loss(outputs.squeeze(1), target.squeeze(1))

    def errors(self, outputs: Tensor, target: Tensor, losses: Tensor) -> Tensor:
        """What a prioritised replay ranks by."""
        return (outputs - target).squeeze(1).abs() if self.atoms == 1 else losses

    def _add_constant(self, name: str, values: Array, saved: bool = False) -> None:
        self.register_buffer(name, torch.from_numpy(values.astype(np.float32)), persistent=saved)


class CategoricalHead(ScalarHead):
    """C51: a logit for each of some evenly spaced returns. Returns beyond them count as the nearest.

    `movable` atoms may be moved by their network, and are therefore saved with it.
    """

    support: Tensor

    def __init__(self, atoms: int = 51, lowest: float = -10.0, highest: float = 10.0, movable: bool = False) -> None:
        super().__init__()
        self.atoms = atoms
        self._add_constant("support", np.linspace(lowest, highest, atoms), saved=movable)

    def values(self, outputs: Tensor) -> Tensor:
        return self.mixable(outputs) @ self.support

    def mixable(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return project(super().target(reward, discount, self.support), next_outputs, self.support)

    def losses(self, outputs: Tensor, target: Tensor, fractions: Tensor | None, loss: ValueLoss) -> Tensor:
        return cross_entropy(outputs, target)


class HistogramHead(ScalarHead):
    """HL-Gauss (Farebrother et al., 2024): the usual scalar target, blurred over bins and learned by cross-entropy.

    The bins cover returns up to ±`reach`. They widen as the square root of the return, so small values stay precise.
    """

    edges: Tensor  # compressed
    support: Tensor

    def __init__(self, bins: int = 73, reach: float = 50.0) -> None:
        super().__init__()
        self.atoms = bins
        limit = math.sqrt(reach + 1) - 1
        edges, width = np.linspace(-limit, limit, bins + 1, retstep=True)
        centres = (edges[1:] + edges[:-1]).round(9) / 2
        # Expanding is convex, so a blurred target's mean would lie too far from 0 by the blur's variance.
        variance = (_BLUR_BINS**2 + 1 / 12) * width**2
        self._add_constant("edges", edges, saved=True)
        self._add_constant(
            "support", expand(torch.from_numpy(centres)).numpy() - variance * np.sign(centres), saved=True
        )

    def initial_logits(self) -> Tensor:
        """Most returns are small, so an untrained network should expect that."""
        return -2 * compress(self.support).abs()

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.support

    def mixable(self, outputs: Tensor) -> Tensor:
        return self.values(outputs).unsqueeze(-1)

    def losses(self, outputs: Tensor, target: Tensor, fractions: Tensor | None, loss: ValueLoss) -> Tensor:
        std = _BLUR_BINS * (self.edges[1] - self.edges[0])
        return cross_entropy(outputs, gaussian_histogram(compress(target), self.edges, std))

    def errors(self, outputs: Tensor, target: Tensor, losses: Tensor) -> Tensor:
        return (self.values(outputs) - target.squeeze(1)).abs()

    def shares_after_scaling(self, factor: Tensor) -> Tensor:
        """[bin, bin]: where each bin's return was, before all returns were multiplied by `factor`."""
        return atom_shares(compress(self.support / factor), (self.edges[1:] + self.edges[:-1]) / 2)


class QuantileHead(ScalarHead):
    """QR-DQN: the return's quantiles, at evenly spaced fractions."""

    midpoints: Tensor

    def __init__(self, quantiles: int = 32, kappa: float = 1.0) -> None:
        super().__init__()
        self.atoms, self.kappa = quantiles, kappa
        self._add_constant("midpoints", (np.arange(quantiles) + 0.5) / quantiles)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def losses(self, outputs: Tensor, target: Tensor, fractions: Tensor | None, loss: ValueLoss) -> Tensor:
        return quantile_loss(outputs, self.midpoints if fractions is None else fractions, target, self.kappa)


class ImplicitHead(QuantileHead):
    """IQN: quantiles at any fractions, which scale the encoder's features before the `hidden` layers.

    It learns at random fractions, and acts on evenly spaced ones, so a saved policy is deterministic.
    """

    frequencies: Tensor

    def __init__(
        self, inputs: int, hidden: Sequence[int], quantiles: int = 8, kappa: float = 1.0, layer_norm: bool = False
    ) -> None:
        super().__init__(quantiles, kappa)
        self._add_constant("frequencies", np.pi * np.arange(1, _COSINES + 1))
        self.embedding = nn.Linear(_COSINES, inputs)
        # Scales start near 1. From PyTorch's own start, each fraction would silence a random half of the features.
        self.embedding.weight.detach().mul_(0.1)
        self.embedding.bias.detach().fill_(1)
        self.hidden = MLP(Flatten([inputs]), hidden, layer_norm)
        self.features = self.hidden.features

    def draw_fractions(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """One from each of `atoms` equal spans, which is as uniform as independent draws and less noisy."""
        return (rng.random((*shape, self.atoms), np.float32) + np.arange(self.atoms, dtype=np.float32)) / self.atoms

    def forward(self, features: Tensor, fractions: Tensor | None) -> Tensor:
        """[batch, feature] to [batch × fraction, feature]."""
        fractions = self.midpoints if fractions is None else fractions
        scales = self.embedding((fractions.unsqueeze(-1) * self.frequencies).cos()).relu_()
        return self.hidden((features.to(scales.dtype).unsqueeze(1) * scales).flatten(0, 1))
