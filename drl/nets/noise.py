"""Noisy layers (Fortunato et al., 2018): exploration by weights whose standard deviation is learned."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from drl.core.records import Array
from drl.nets.layers import Dense, dense


class NoisyDense(nn.Module):
    """A layer's weights, plus their spreads times the outer product of its inputs' and outputs' noise."""

    def __init__(self, layer: Dense, initial_std: float) -> None:
        super().__init__()
        std = initial_std / math.sqrt(layer.in_features)
        self.weight, self.bias = layer.weight, layer.bias
        self.weight_std = nn.Parameter(torch.full(layer.weight.shape, std))
        self.bias_std = None if layer.bias is None else nn.Parameter(torch.full(layer.bias.shape, std))
        self.noise: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.noise is None:
            return dense(inputs, self.weight, self.bias)
        at_outputs, at_inputs = self.noise.split(list(self.weight.shape))
        weight = torch.addcmul(self.weight, self.weight_std, torch.outer(at_outputs, at_inputs))
        bias = None if self.bias_std is None else torch.addcmul(self.bias, self.bias_std, at_outputs)
        return dense(inputs, weight, bias)


def make_noisy(network: nn.Module, initial_std: float = 0.5) -> None:
    """Swaps each `Dense` layer for a noisy one."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, Dense):
            network.set_submodule(name, NoisyDense(layer, initial_std))


class Noise:
    """Feeds a network's noisy layers from one vector. Outside `applied` they use their mean weights."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = [layer for layer in network.modules() if isinstance(layer, NoisyDense)]
        self._sizes = [sum(layer.weight.shape) for layer in self._layers]
        self.size = sum(self._sizes)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        normal = rng.standard_normal((count, self.size), np.float32)
        return np.copysign(np.sqrt(np.abs(normal)), normal)

    @contextmanager
    def applied(self, vectors: Tensor | None, row: int = 0) -> Iterator[None]:
        if vectors is not None:
            for layer, noise in zip(self._layers, vectors[row].split(self._sizes), strict=True):
                layer.noise = noise
        try:
            yield
        finally:
            for layer in self._layers:
                layer.noise = None
