"""Builds DQN's agent, replay and loop from a config."""

import math

import numpy as np
import torch

from drl import nets
from drl.agents import DQN
from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.loops import ReplayLoop
from drl.memory import Replay
from drl.ops.value_losses import huber_loss, squared_loss
from drl.run import machine
from drl.run.config import DQNConfig
from drl.run.networks import build_network
from drl.run.policy import Policy
from drl.run.setting_types import build_schedule
from drl.run.trainer import Trainer

# Left on a card for the network, its activations and the graphs' pools.
_CARD_RESERVE_BYTES = 1_500_000_000
# A network in training is held five times: weights, target, gradients and two optimiser moments.
_TRAINING_BYTES_PER_WEIGHT = 5 * 4
_ATARI_COMPRESSION = 4  # what the check of free disk assumes; games usually do far better


def build_trainer(config: DQNConfig, source: EnvSource, cores: int) -> Trainer:
    device = machine.choose_device(config.device, source.spaces)
    loop = build_loop(config, source, device, cores)
    network = loop.agent.network
    frames = min(config.steps, loop.replay.capacity) * loop.replay.row_bytes
    weights = sum(parameter.nbytes for parameter in network.parameters())
    return Trainer(
        loop,
        lambda: Policy(network, source.spaces, config, loop.steps),
        device,
        machine.torch_threads(cores, device, network),
        checkpoint_bytes=frames // (_ATARI_COMPRESSION if source.protocol else 1) + 10 * weights,
    )


def build_agent(config: DQNConfig, spaces: Spaces, device: torch.device) -> DQN:
    with torch.device("meta"):  # to learn its size without allocating it
        weights = sum(parameter.numel() for parameter in build_network(config, spaces).parameters())
    machine.require_memory("network", weights * _TRAINING_BYTES_PER_WEIGHT, machine.free_host_bytes(), "model.hidden")

    bfloat16 = machine.uses_bfloat16(config.machine.precision, device, config.network)
    network = build_network(config, spaces, bfloat16).to(device)
    settings = config.optimizer
    rate = build_schedule(settings.learning_rate, config.horizon_steps)(0)
    optimizer: nets.Optimizer
    if settings.kind == "sgd":
        optimizer = nets.SGD(network.parameters(), rate)
    else:
        adaptive = nets.Adam if settings.kind == "adam" else nets.CentredRMSProp
        optimizer = adaptive(network.parameters(), rate, settings.eps)
    return DQN(
        network,
        optimizer,
        batch_size=config.dqn.batch_size,
        loss=huber_loss if config.dqn.loss == "huber" else squared_loss,
        double=config.dqn.double,
        target_mix=config.dqn.target_mix,
        max_gradient_norm=settings.max_gradient_norm,
    )


def build_replay(config: DQNConfig, source: EnvSource, device: torch.device) -> Replay:
    spaces, stack, capacity = source.spaces, source.stack, config.replay.capacity
    if capacity < (smallest := Replay.smallest_capacity(config.num_envs, stack, config.dqn.n_step)):
        raise UserError(f"replay.capacity must be at least {smallest}, with this num_envs and dqn.n_step.")
    frame_shape = (spaces.shape[0] // stack, *spaces.shape[1:])
    needed = capacity * Replay.bytes_per_step(frame_shape, spaces.dtype, spaces.num_actions)
    return Replay(
        capacity,
        frame_shape,
        spaces.dtype,
        spaces.num_actions,
        num_envs=config.num_envs,
        stack=stack,
        n_step=config.dqn.n_step,
        gamma=config.gamma,
        clip_rewards=source.protocol is not None,
        device=place_replay(needed, device, config.machine.replay),
        rng=generator(config.seed, Stream.SAMPLING),
    )


def place_replay(needed_bytes: int, device: torch.device, wanted: str) -> torch.device:
    """On the card if it fits, else in host memory. An Apple GPU shares the host's, so nothing is gained there."""
    if device.type == "cuda" and wanted != "host":
        torch.cuda.empty_cache()  # what an earlier run in this process left cached is free too
        free = torch.cuda.mem_get_info()[0] - _CARD_RESERVE_BYTES
        if needed_bytes <= free or wanted == "device":
            machine.require_memory("replay", needed_bytes, free, "replay.capacity")
            return device
    machine.require_memory("replay", needed_bytes, machine.free_host_bytes(), "replay.capacity")
    return torch.device("cpu")


def build_loop(config: DQNConfig, source: EnvSource, device: torch.device, cores: int) -> ReplayLoop:
    agent = build_agent(config, source.spaces, device)
    replay = build_replay(config, source, device)
    groups = [
        ResumableEnvs(
            source.vector(len(members), threads=math.ceil(cores / config.envs.groups)),
            generator(config.seed, Stream.ENVIRONMENTS, index),
            config.envs.reseed_steps,
        )
        for index, members in enumerate(np.array_split(range(config.num_envs), config.envs.groups))
    ]
    return ReplayLoop(
        groups,
        agent,
        replay,
        epsilon=build_schedule(config.dqn.epsilon, config.horizon_steps),
        learning_rate=build_schedule(config.optimizer.learning_rate, config.horizon_steps),
        warmup_steps=config.dqn.warmup_steps,
        update_every_steps=config.dqn.update_every_steps,
        target_sync_updates=max(1, round(config.dqn.target_sync_steps / config.dqn.update_every_steps)),
        rng=generator(config.seed, Stream.ACTING),
        graphs=config.machine.graphs,
    )
