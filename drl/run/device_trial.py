"""A few updates of a tiny agent on a device and on the CPU, to see whether the device can be trusted with a run."""

import logging
from functools import cache

import numpy as np
import torch
from torch import Tensor

from drl import nets
from drl.agents import DQN
from drl.core.generators import seeded_globals
from drl.core.records import Array, Transitions
from drl.memory import FrameStack

_BATCH, _ACTIONS, _SIDE = 8, 4, 44
_TOLERANCE = 0.02  # of the size of the change in the weights. Rounding alone gives far less.


@cache
def passes_trial(device: str) -> bool:
    """Says in one line why not."""
    expected = _weight_change(torch.device("cpu"))
    try:
        error = relative_error(_weight_change(torch.device(device)), expected)
        fault = None if error <= _TOLERANCE else f"its updates differ from the CPU's by {error:.0%}"
    except (RuntimeError, TypeError) as failure:  # a missing operator, or a missing type of number
        fault = str(failure).strip().partition("\n")[0]
    if fault is not None:
        logging.getLogger("drl").warning("The %s device failed a quick check (%s), so the CPU is used.", device, fault)
    return fault is None


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def flat_weights(network: torch.nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).cpu()


def _weight_change(device: torch.device) -> Tensor:
    """Uses what a run on images relies on: bytes viewed as words, channels-last convolutions and fused Adam."""
    rng = np.random.default_rng(0)

    def on_device(array: Array) -> Tensor:
        return torch.from_numpy(array).to(device)

    with seeded_globals(rng), torch.inference_mode(False), torch.enable_grad():
        encoder = nets.MLP(nets.ConvEncoder((4, _SIDE, _SIDE), (8, 8, 8)), [16], layer_norm=True)
        network = nets.QNetwork(encoder, _ACTIONS, returns=nets.QuantileHead(4), dueling=True).float()
        before = flat_weights(network)
        # With so large an epsilon Adam is nearly linear, and does not magnify rounding in the smallest gradients.
        optimizer = nets.Adam(network.to(device).parameters(), 0.1, eps=1.0)
        agent = DQN(network, optimizer, batch_size=_BATCH, double=True, max_gradient_norm=10)
        stack = FrameStack(_BATCH, (1, _SIDE, _SIDE), device=device)
        legal = on_device(np.ones((_BATCH, _ACTIONS), bool))
        for _ in range(3):
            now = stack.stacks.clone()
            frames = on_device(rng.integers(256, size=(_BATCH, 1, _SIDE, _SIDE), dtype=np.uint8))
            later = stack.push(frames, on_device(rng.random(_BATCH) < 0.3))
            reward, discount = on_device(rng.random((2, _BATCH), np.float32))
            agent.update(Transitions(now, agent.act(later, legal), reward, discount, later, legal, legal))
            agent.target.sync()
        return flat_weights(network) - before
