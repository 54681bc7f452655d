"""How much memory a network takes in training."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import DTypeLike

from drl.nets.modes import evaluating
from drl.nets.policy_network import PolicyNetwork

# A network in training is held five times: weights, a target, gradients and two optimiser moments.
_TRAINING_BYTES_PER_WEIGHT = 5 * 4


def training_bytes(network: torch.nn.Module) -> int:
    return _TRAINING_BYTES_PER_WEIGHT * sum(map(torch.numel, network.parameters()))


def activation_bytes(network: PolicyNetwork, shape: Sequence[int], dtype: DTypeLike) -> int:
    """About what one sample takes in an update: the input as floats, and each layer's output with its gradient."""
    sizes = [4 * math.prod(shape)]
    layers = [layer for layer in network.modules() if not any(layer.children())]
    with ExitStack() as hooks, torch.no_grad(), evaluating(network):
        for layer in layers:
            measure = layer.register_forward_hook(lambda _, __, output: sizes.append(2 * getattr(output, "nbytes", 0)))
            hooks.enter_context(measure)
        blank = torch.from_numpy(np.zeros((1, *shape), dtype))
        network.predict(blank.to(next(network.parameters()).device))
    return sum(sizes)
