"""Choosing a device and a precision. An untried kind of device first has to repeat a few of the CPU's updates."""

import logging
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drl import nets
from drl.agents import DQN
from drl.config.schema import device_name
from drl.core.errors import UserError
from drl.core.records import Array, Transitions
from drl.core.spelling import option
from drl.envs import Spaces
from drl.memory import FrameStack
from drl.runtime import machine, ranks
from drl.runtime.generators import seeded_globals

_DEVICES = ("cuda", "mps", "cpu")  # fastest first
_FEWEST_BFLOAT16_PIXELS = 84 * 84  # small images have too little arithmetic to gain from it
_BATCH, _ACTIONS, _SIDE = 8, 4, 44
_TOLERANCE = 0.02  # of the size of the change in the weights. Rounding alone gives far less.


def choose_device(requested: Any, spaces: Spaces) -> torch.device:
    """`auto` takes a GPU for images only. Launching a kernel takes longer than a small network's arithmetic."""
    try:
        name = device_name(requested)
    except ValueError as error:
        raise UserError(f"device cannot be {requested!r}: {error}.") from None
    if name == "auto":
        name = fastest_device().type if spaces.images else "cpu"
    elif not machine.has_device(name):
        raise UserError(
            f"PyTorch finds no {name} device here. Use {option('device', 'cpu')}, or {option('device', 'auto')}."
        )
    return _for_this_rank(torch.device(name))


def _for_this_rank(device: torch.device) -> torch.device:
    launch = ranks.launch()
    if launch.size == 1 or device.type == "cpu":
        return device
    if device.type != "cuda":
        raise UserError(f"Ranks cannot train on an Apple GPU. Use {option('device', 'cpu')}, or one process.")
    if launch.local_size > (gpus := torch.cuda.device_count() if device.index is None else 1):
        raise UserError(
            f"Each rank needs a GPU of its own, and the {launch.local_size} on this machine would have {gpus}. "
            f"Use {option('device', 'cuda')} with one rank for each GPU, or {option('device', 'cpu')}."
        )
    return torch.device("cuda", launch.local_rank if device.index is None else device.index)


def fastest_device() -> torch.device:
    """PyTorch's support for Apple's GPUs varies with the version of macOS, so one has to pass a trial first."""
    usable = (name for name in _DEVICES if machine.has_device(name) and (name != "mps" or passes_trial(name)))
    return torch.device(next(usable))


def convolutions_gain_from_bfloat16(device: torch.device, spaces: Spaces) -> bool:
    """On a CPU they do only for large images of bytes."""
    return device.type != "cpu" or (spaces.dtype == np.uint8 and math.prod(spaces.shape) >= _FEWEST_BFLOAT16_PIXELS)


def uses_bfloat16(precision: str, device: torch.device, gains: bool) -> bool:
    """`auto` takes it where the hardware has it and the network `gains` from it."""
    if device.type == "cpu":
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bfloat16" and device.type == "cuda" and not native:
        raise UserError("This GPU has no bfloat16 arithmetic. Use machine.precision=auto.")
    return precision == "bfloat16" or (precision == "auto" and native and gains)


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
