"""Builds DQN's agent, replay and loop from a config."""

import torch

from drl.agents import DQN
from drl.agents.exploration import HeldExploration
from drl.agents.reward_scaling import ReturnRange
from drl.core.errors import UserError
from drl.core.schedules import Schedule
from drl.core.seeds import Stream, generator
from drl.core.spelling import assignment
from drl.envs import EnvSource, Spaces
from drl.loops import ReplayLoop
from drl.memory import Priorities, Replay
from drl.ops.value_losses import Munchausen
from drl.run import machine
from drl.run.config import DQNConfig
from drl.run.deep_parts import (
    activation_bytes,
    build_groups,
    build_learner,
    checkpoint_bytes,
    is_capturable,
    value_loss,
)
from drl.run.policy import Policy
from drl.run.setting_types import Ramp
from drl.run.trainer import Trainer


def build_trainer(config: DQNConfig, source: EnvSource, cores: int) -> Trainer:
    device = machine.choose_device(config.device, source.spaces)
    loop = build_loop(config, source, device, cores)
    network = loop.agent.actor
    frames = min(config.steps, loop.replay.capacity) * loop.replay.row_bytes
    return Trainer(
        loop,
        lambda: Policy(network, source.spaces, config, loop.steps),
        device,
        machine.torch_threads(cores, device, network),
        checkpoint_bytes(network, frames, source),
        notes=_note_on_placement(config, loop.replay, device),
    )


def _note_on_placement(config: DQNConfig, replay: Replay, device: torch.device) -> tuple[str, ...]:
    if device.type != "cuda" or replay.device.type == "cuda" or config.machine.replay == "host":
        return ()
    fitting = machine.free_bytes(device) // replay.row_bytes // 1000 * 1000
    advice = f" A new run with {assignment('replay.capacity', fitting)} would fit." if fitting > 0 else ""
    return (
        f"The replay's {replay.capacity * replay.row_bytes / 1e9:.1f} GB do not fit on the GPU, so it is in host "
        f"memory and training is slower.{advice}",
    )


def build_agent(config: DQNConfig, spaces: Spaces, device: torch.device) -> DQN:
    network, optimizer = build_learner(config, spaces, device)
    working = config.dqn.batch_size * activation_bytes(network, spaces)
    machine.require_memory("batch", working, machine.free_bytes(device), "dqn.batch_size")
    munchausen = Munchausen(config.dqn.munchausen_temperature, config.dqn.munchausen_weight)
    return DQN(
        network,
        optimizer,
        batch_size=config.dqn.batch_size,
        loss=value_loss(config.dqn.loss),
        double=config.dqn.double,
        munchausen=munchausen if config.dqn.munchausen else None,
        advantage_weight=config.dqn.advantage_weight,
        inverse_weight=config.dqn.inverse_weight,
        target_mix=config.dqn.target_mix,
        act_with_target=config.dqn.act_with_target,
        max_gradient_norm=config.optimizer.max_gradient_norm,
        return_range=_return_range(config),
    )


def _return_range(config: DQNConfig) -> ReturnRange | None:
    """Atoms find their own range, unless the user gave one or Atari's published range applies."""
    dqn = config.dqn
    is_published = config.protocol != "none" and config.clip_rewards
    if dqn.head != "categorical" or not dqn.normalise_rewards or dqn.value_range or is_published:
        return None
    # Undiscounted sums that go on across time limits would grow without end.
    return ReturnRange(config.num_envs, config.gamma if config.gamma < 1 else 1 - 1 / config.max_episode_steps)


def _epsilon(config: DQNConfig) -> Schedule:
    """A share of a short budget could be over before the first update, so it lasts at least twice the warm-up."""
    setting = config.dqn.epsilon
    if isinstance(setting, Ramp) and isinstance(setting.over, str):
        steps = max(setting.steps(config.horizon_steps), 2 * config.dqn.warmup_steps)
        setting = setting.model_copy(update={"over": steps})
    return config.schedule(setting)


def build_replay(config: DQNConfig, source: EnvSource, device: torch.device) -> Replay:
    spaces, stack, capacity = source.spaces, source.stack, config.replay.capacity
    if capacity < (smallest := Replay.smallest_capacity(config.num_envs, stack, config.dqn.n_step)):
        raise UserError(f"replay.capacity must be at least {smallest}, with this num_envs and dqn.n_step.")
    frame_shape = spaces.frame_shape(stack)
    where = place_replay(replay_bytes(config, source), device, config.machine.replay)
    return Replay(
        capacity,
        frame_shape,
        spaces.dtype,
        spaces.num_actions,
        num_envs=config.num_envs,
        stack=stack,
        n_step=config.dqn.n_step,
        gamma=config.gamma,
        clip_rewards=config.clip_rewards,
        priorities=Priorities(capacity, config.replay.priority_exponent) if config.replay.prioritised else None,
        device=where,
        rng=generator(config.seed, Stream.SAMPLING),
    )


def replay_bytes(config: DQNConfig, source: EnvSource) -> int:
    spaces = source.spaces
    step_bytes = Replay.bytes_per_step(spaces.frame_shape(source.stack), spaces.dtype, spaces.num_actions)
    return config.replay.capacity * step_bytes


def place_replay(needed_bytes: int, device: torch.device, wanted: str) -> torch.device:
    """On the GPU if it fits, else in host memory. An Apple GPU shares the host's, so nothing is gained there."""
    if device.type == "cuda" and wanted != "host":
        free = machine.free_bytes(device)
        if needed_bytes <= free or wanted == "device":
            machine.require_memory("replay", needed_bytes, free, "replay.capacity")
            return device
    machine.require_memory("replay", needed_bytes, machine.free_host_bytes(), "replay.capacity")
    return torch.device("cpu")


def build_loop(config: DQNConfig, source: EnvSource, device: torch.device, cores: int) -> ReplayLoop:
    agent = build_agent(config, source.spaces, device)
    replay = build_replay(config, source, device)
    hold_steps = config.dqn.explore_hold_steps
    return ReplayLoop(
        build_groups(config, source, cores),
        agent,
        replay,
        epsilon=_epsilon(config),
        learning_rate=config.schedule(config.optimizer.learning_rate),
        importance_exponent=config.schedule(config.replay.importance_exponent),
        held=HeldExploration(config.num_envs, hold_steps) if hold_steps > 1 else None,
        warmup_steps=config.dqn.warmup_steps,
        update_every_steps=config.dqn.update_every_steps,
        target_sync_updates=max(1, round(config.dqn.target_sync_steps / config.dqn.update_every_steps)),
        rng=generator(config.seed, Stream.ACTING),
        graphs=config.machine.graphs and is_capturable(config),
    )
