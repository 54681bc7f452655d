"""Builds the parts that a config describes."""

import math

import numpy as np
import torch

from drl import nets
from drl.agents import DQN
from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.envs.atari import STACK
from drl.loops import ReplayLoop
from drl.memory import Replay
from drl.ops.value_losses import huber_loss, squared_loss
from drl.run import machine
from drl.run.config import Config, build_schedule

# Left on a card for the network, its activations and the graphs' pools.
_CARD_RESERVE_BYTES = 1_500_000_000
# A network in training is held five times: weights, target, gradients and two optimiser moments.
_TRAINING_BYTES_PER_WEIGHT = 5 * 4


def build_network(config: Config, spaces: Spaces, bfloat16: bool = False) -> nets.QNetwork:
    model, kind = config.model, config.network
    needs = {"tabular": "discrete", "cnn": "image"}.get(kind, spaces.kind)
    if spaces.kind != needs:
        raise UserError(f"A {kind} network needs {needs} observations, not {spaces}. Use --network auto.")

    with torch.random.fork_rng(devices=[]):  # layers draw from the global generator, which is the caller's
        torch.default_generator.manual_seed(int(generator(config.seed, Stream.INITIALISATION).integers(2**63)))
        encoder: nets.Encoder
        if kind == "cnn":
            encoder = nets.ConvEncoder(spaces.shape, model.channels, spaces.scale)
        elif spaces.kind == "discrete":
            encoder = nets.OneHot(spaces.num_states)
        else:
            encoder = nets.Flatten(spaces.shape, spaces.scale)
        if kind in ("mlp", "cnn"):
            encoder = nets.MLP(encoder, model.hidden, model.layer_norm)
        if model.init == "he":
            nets.he_initialise(encoder)
        head_scale = 0.0 if kind == "tabular" else 0.1 if model.init == "he" else 1.0
        return nets.QNetwork(
            encoder,
            spaces.num_actions,
            dueling=model.dueling,
            bias=kind != "tabular",
            head_scale=head_scale,
            bfloat16=bfloat16,
        )


def build_agent(config: Config, spaces: Spaces, device: torch.device) -> DQN:
    with torch.device("meta"):  # to learn its size without allocating it
        weights = sum(parameter.numel() for parameter in build_network(config, spaces).parameters())
    _require_memory("network", weights * _TRAINING_BYTES_PER_WEIGHT, machine.free_host_bytes(), "model.hidden")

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


def build_replay(config: Config, source: EnvSource, device: torch.device) -> Replay:
    spaces, capacity = source.spaces, config.replay.capacity
    stack = STACK if source.protocol else 1
    if capacity < (smallest := Replay.smallest_capacity(config.num_envs, stack, config.dqn.n_step)):
        raise UserError(f"replay.capacity must be at least {smallest}, with this num_envs and dqn.n_step.")
    frame_shape = (spaces.shape[0] // stack, *spaces.shape[1:])
    needed = capacity * Replay.bytes_per_step(frame_shape, spaces.torch_dtype, spaces.num_actions)
    return Replay(
        capacity,
        frame_shape,
        spaces.torch_dtype,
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
            _require_memory("replay", needed_bytes, free, "replay.capacity")
            return device
    _require_memory("replay", needed_bytes, machine.free_host_bytes(), "replay.capacity")
    return torch.device("cpu")


def build_loop(config: Config, source: EnvSource, device: torch.device, cores: int) -> ReplayLoop:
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


def _require_memory(part: str, needed: int, free: int, setting: str) -> None:
    if needed > free:
        raise UserError(
            f"The {part} needs {needed:,} bytes ({needed / 1e9:.1f} GB) of memory, and {max(0, free):,} "
            f"({max(0, free) / 1e9:.1f} GB) are free. Make it smaller with --set {setting}=..."
        )
