"""Builds the agents that learn from rollouts, and their loops, from a config."""

import math
from functools import partial

import numpy as np
import torch

from drl.agents import PQN, ActorCritic, RolloutAgent
from drl.core.generators import seed_globals
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.envs.vector import MAX_ENVS
from drl.loops import AsynchronousLoop, RolloutLoop
from drl.memory import Rollout
from drl.ops.policy_losses import PolicyLoss, clipped_loss, policy_gradient_loss
from drl.run import machine
from drl.run.config import A3CConfig, ActorCriticConfig, PQNConfig, RolloutConfig
from drl.run.deep_parts import (
    activation_bytes,
    build_groups,
    build_learner,
    checkpoint_bytes,
    is_capturable,
    own_loss,
    value_loss,
)
from drl.run.policy import Policy
from drl.run.trainer import Trainer


def build_trainer(config: RolloutConfig, source: EnvSource, cores: int) -> Trainer:
    spaces = source.spaces
    device = machine.choose_device("cpu" if isinstance(config, A3CConfig) else config.device, spaces)
    agent = build_agent(config, spaces, device)
    disk_bytes = checkpoint_bytes(agent.network, _require_memory(config, spaces, agent), source)

    if isinstance(config, A3CConfig):
        make_loop = partial(_build_workers_loop, config, source, is_capturable(config))
        race = AsynchronousLoop(agent, make_loop, workers=config.a3c.workers, total_steps=config.steps)
        return Trainer(race, lambda: Policy(race.snapshot().network, spaces, config, race.steps), device, 1, disk_bytes)
    loop = _build_loop(config, source, agent, build_groups(config, source, cores), is_capturable(config))
    threads = machine.torch_threads(cores, device, agent.network)
    return Trainer(loop, lambda: Policy(agent.network, spaces, config, loop.steps), device, threads, disk_bytes)


def build_agent(config: RolloutConfig, spaces: Spaces, device: torch.device) -> RolloutAgent:
    network, optimizer = build_learner(config, spaces, device)
    shared = {
        "gamma": config.gamma,
        "trace_decay": config.rollout.trace_decay,
        "max_gradient_norm": config.optimizer.max_gradient_norm,
    }
    if isinstance(config, PQNConfig):
        epsilon = config.schedule(config.pqn.epsilon)
        return PQN(network, optimizer, epsilon=epsilon, loss=value_loss(config.pqn.loss), **shared)
    assert isinstance(config, ActorCriticConfig)
    settings = config.actor_critic
    losses: dict[str, PolicyLoss] = {
        "policy-gradient": policy_gradient_loss,
        "clipped": partial(clipped_loss, clip=settings.clip),
    }
    return ActorCritic(
        network,
        optimizer,
        loss=losses.get(settings.loss) or own_loss(settings.loss, arguments=3),
        value_weight=settings.value_weight,
        entropy_weight=settings.entropy_weight,
        normalise_advantages=settings.normalise_advantages,
        **shared,
    )


def rollout_bytes(config: RolloutConfig, spaces: Spaces, network: torch.nn.Module) -> tuple[int, int]:
    """What the longest rollout takes to store, and what learning from one of its minibatches takes."""
    cells = (config.rollout.steps + config.longest_wait + 1) * config.num_envs
    stored = cells * Rollout.bytes_per_step(spaces.shape, spaces.dtype, spaces.num_actions)
    return stored, math.ceil(cells / config.rollout.minibatches) * activation_bytes(network, spaces)


def _require_memory(config: RolloutConfig, spaces: Spaces, agent: RolloutAgent) -> int:
    """Refuses a rollout that cannot be stored, or learned from. Returns the bytes that are stored."""
    settings, wait = config.rollout, config.longest_wait
    free = machine.free_bytes(agent.device)
    stored, working = rollout_bytes(config, spaces, agent.network)
    machine.require_memory("rollout", stored, free, "rollout.wait_steps" if wait > settings.steps else "rollout.steps")
    # A rollout that waits has many sizes, and on a GPU each keeps its graph's memory.
    graphs = 5 if wait and agent.device.type == "cuda" else 1
    machine.require_memory("minibatch", graphs * working, free - stored, "rollout.minibatches")
    return stored


def _build_loop(
    config: RolloutConfig,
    source: EnvSource,
    agent: RolloutAgent,
    groups: list[ResumableEnvs],
    capturable: bool,
    stream: int = 0,
) -> RolloutLoop:
    settings = config.rollout
    rollout = Rollout(
        settings.steps,
        sum(group.envs.num_envs for group in groups),
        source.spaces.shape,
        source.spaces.dtype,
        wait_steps=config.longest_wait,
        clip_rewards=config.clip_rewards,
        device=agent.device,
    )
    return RolloutLoop(
        groups,
        agent,
        rollout,
        learning_rate=config.schedule(config.optimizer.learning_rate),
        epochs=settings.epochs,
        minibatches=settings.minibatches,
        rng=generator(config.seed, Stream.ACTING, stream),
        graphs=config.machine.graphs and capturable,
        padded=capturable,
    )


def _build_workers_loop(
    config: A3CConfig, source: EnvSource, capturable: bool, agent: RolloutAgent, worker: int, first_step: int
) -> RolloutLoop:
    stream = first_step * MAX_ENVS + worker  # a resumed run does not play its first episodes again
    seed_globals(generator(config.seed, Stream.GLOBALS, stream))
    envs = source.vector(len(np.array_split(range(config.num_envs), config.a3c.workers)[worker]))
    group = ResumableEnvs(envs, generator(config.seed, Stream.ENVIRONMENTS, stream), config.envs.reseed_steps)
    return _build_loop(config, source, agent, [group], capturable, stream)
