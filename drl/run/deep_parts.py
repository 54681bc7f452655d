"""What every deep trainer is assembled from: a network, its optimiser, and groups of environments."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from drl import nets
from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.nets.modes import evaluating
from drl.ops.value_losses import ValueLoss, huber_loss, squared_loss
from drl.run import machine
from drl.run.config import DeepConfig
from drl.run.networks import build_network
from drl.run.user_parts import locate, part_names

# A network in training is held five times: weights, a target, gradients and two optimiser moments.
TRAINING_BYTES_PER_WEIGHT = 5 * 4
_ATARI_COMPRESSION = 4  # what the check of free disk assumes; games usually do far better
_ADAPTIVE_OPTIMIZERS: dict[str, Callable[..., nets.Optimizer]] = {
    "adam": nets.Adam,
    "radam": nets.RAdam,
    "rmsprop": nets.CentredRMSProp,
    "rmsprop-uncentred": nets.RMSProp,
}


def build_learner(config: DeepConfig, spaces: Spaces, device: torch.device) -> tuple[Any, nets.Optimizer]:
    """The network on its device, and its optimiser."""
    if not config.has_own_network:  # a user's may not build without memory
        with torch.device("meta"):  # to learn its size without allocating it
            needed = TRAINING_BYTES_PER_WEIGHT * sum(map(torch.numel, build_network(config, spaces).parameters()))
        machine.require_memory("network", needed, machine.free_host_bytes(), "model.hidden")

    bfloat16 = config.convolves and machine.uses_bfloat16(config.machine.precision, device, spaces)
    network = build_network(config, spaces, bfloat16).to(device)
    settings = config.optimizer
    rate = config.schedule(settings.learning_rate)(0)
    if settings.kind == "sgd":
        return network, nets.SGD(network.parameters(), rate)
    return network, _ADAPTIVE_OPTIMIZERS[settings.kind](network.parameters(), rate, settings.eps)


def is_capturable(config: DeepConfig) -> bool:
    """Capture would freeze the Python in a user's network or loss, so each has to ask for it."""
    return all(getattr(locate(name), "capturable", False) for name in part_names(config.model_dump()))


def value_loss(name: str) -> ValueLoss:
    return {"huber": huber_loss, "squared": squared_loss}.get(name) or own_loss(name, arguments=2)


def own_loss(name: str, arguments: int) -> Callable[..., torch.Tensor]:
    loss = locate(name)
    try:
        inspect.signature(loss).bind(*range(arguments))
    except TypeError as error:
        raise UserError(
            f"Here the loss {name} must take {arguments} arguments. docs/extending.md names them."
        ) from error
    except ValueError:  # one of PyTorch's own, which has no signature to read
        pass
    result = loss(*torch.full((arguments, 2), -1.0))
    if getattr(result, "shape", None) != (2,):
        raise UserError(f"{name} must return one loss for each transition. Leave the mean to the trainer.")
    return loss


def build_groups(config: DeepConfig, source: EnvSource, cores: int) -> list[ResumableEnvs]:
    groups, processes = config.envs.groups, config.machine.env_processes
    return [
        ResumableEnvs(
            source.vector(len(members), threads=math.ceil(cores / groups), processes=math.ceil(processes / groups)),
            generator(config.seed, Stream.ENVIRONMENTS, index),
            config.envs.reseed_steps,
            config.envs.reseed_wait_steps,
        )
        for index, members in enumerate(np.array_split(range(config.num_envs), groups))
    ]


def activation_bytes(network: torch.nn.Module, spaces: Spaces) -> int:
    """About what one sample takes in an update: the input as floats, and each layer's output with its gradient."""
    sizes = [4 * math.prod(spaces.shape)]
    layers = [layer for layer in network.modules() if not any(layer.children())]
    with ExitStack() as hooks, torch.no_grad(), evaluating(network):
        for layer in layers:
            measure = layer.register_forward_hook(lambda _, __, output: sizes.append(2 * getattr(output, "nbytes", 0)))
            hooks.enter_context(measure)
        blank = torch.from_numpy(np.zeros((1, *spaces.shape), spaces.dtype))
        network(blank.to(next(network.parameters()).device))
    return sum(sizes)


def checkpoint_bytes(network: torch.nn.Module, frame_bytes: int, source: EnvSource) -> int:
    weights = sum(parameter.nbytes for parameter in network.parameters())
    return frame_bytes // (_ATARI_COMPRESSION if source.protocol else 1) + 10 * weights
