"""Builds a classic agent and its loop from a config."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from drl import nets
from drl.agents import classic
from drl.core.formatting import format_number
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, Spaces
from drl.envs.gym import require_finite
from drl.loops import OnlineLoop
from drl.nets.linear import Features, LinearValues
from drl.run import machine
from drl.run.config import ClassicConfig
from drl.run.networks import build_linear_network
from drl.run.policy import Policy
from drl.run.trainer import Trainer

_TD_AGENTS = {
    "q-learning": classic.QLearning,
    "sarsa": classic.Sarsa,
    "expected-sarsa": classic.ExpectedSarsa,
    "td-prediction": classic.Sarsa,
}
_BYTES_PER_WEIGHT = 32  # the learner's float64, the policy's float32, and copies while saving


def build_trainer(config: ClassicConfig, source: EnvSource, followed: Policy | None = None) -> Trainer:
    """A prediction run that is resumed passes the policy that it `followed`, since the file may have changed."""
    spaces, settings = source.spaces, config.classic
    if config.predicts and settings.policy != "random":
        followed = followed or Policy.load(settings.policy)
        followed.require_fit(source)
    size = table_bytes(config, spaces)
    machine.require_memory("table", size, machine.free_host_bytes(), "features.tiles")

    network = build_linear_network(config, spaces)
    encoder, head = network.encoder, network.head
    function = LinearValues(encoder.features + (head.bias is not None), head.out_features)
    if isinstance(encoder, nets.Flatten):
        function.table[-1] = settings.initial_value
    else:
        function.table[:] = settings.initial_value / (config.features.tilings if config.features.kind == "tiles" else 1)

    def policy() -> Policy:
        weights = torch.from_numpy(function.table)
        head.weight.detach().copy_(weights[: encoder.features].T)
        if head.bias is not None:
            head.bias.detach().copy_(weights[-1])
        return Policy(network, spaces, config, loop.steps, followed=followed)

    agent = _build_agent(config, source, function, _feature_function(encoder, spaces), followed)
    random_policy = config.predicts and followed is None
    loop = OnlineLoop(
        source.several(config.num_envs),
        spaces,
        agent,
        epsilon=config.schedule(1.0 if random_policy else settings.epsilon),
        step_size=config.schedule(settings.step_size),
        total_steps=config.steps,
        rng=generator(config.seed, Stream.ENVIRONMENTS),
        clip_rewards=config.clip_rewards,
    )
    return Trainer(loop, policy, torch.device("cpu"), torch_threads=1, checkpoint_bytes=size, followed=followed)


def table_bytes(config: ClassicConfig, spaces: Spaces) -> int:
    with torch.device("meta"):
        return _BYTES_PER_WEIGHT * build_linear_network(config, spaces).head.weight.numel()


def _build_agent(
    config: ClassicConfig,
    source: EnvSource,
    function: LinearValues,
    features: Callable[[Any], Features],
    followed: Policy | None,
) -> classic.ClassicAgent:
    settings = config.classic
    options: dict[str, Any] = {
        "gamma": config.gamma,
        "step_size": config.schedule(settings.step_size)(0),
        "follow": partial(_follow, followed) if config.predicts else None,
        "seed": int(generator(config.seed, Stream.ACTING).integers(2**63)),
    }
    if config.algorithm not in _TD_AGENTS:
        return classic.MonteCarlo(function, features, **options)
    options |= {"trace_decay": settings.trace_decay, "replacing": settings.traces == "replacing"}
    if config.log.updates:
        options["on_update"] = partial(_print_update, source, config.predicts)
    return _TD_AGENTS[config.algorithm](function, features, **options)


def _feature_function(encoder: nets.Encoder, spaces: Spaces) -> Callable[[Any], Features]:
    """The encoder's features of one observation, as the environment gives it."""
    first_state, states = (
        int(getattr(spaces.observation, "start", 0)) if spaces.kind == "discrete" else 0,
        encoder.features,
    )

    def one_hot(observation: Any) -> Features:
        if type(observation) is int and 0 <= (state := observation - first_state) < states:
            return ((state, 1.0),)
        return ((spaces.encode(observation).item(), 1.0),)

    def vector(observation: Any) -> Features:
        require_finite(encoded := spaces.encode(observation))
        if isinstance(encoder, nets.Grids):
            return [(cell, 1.0) for cell in encoder.cells(encoded)]
        assert isinstance(encoder, nets.Flatten)
        numbers = [*(encoded.ravel() * encoder.scale).tolist(), 1.0]  # the last is for the bias
        return [(index, number) for index, number in enumerate(numbers) if number]

    return one_hot if spaces.kind == "discrete" else vector


def _follow(policy: Policy | None, observation: Any, legal: Sequence[int]) -> int:
    assert policy is not None, "a random policy always explores"
    mask = np.zeros(policy.spaces.num_actions, bool)
    mask[list(legal)] = True
    return policy.act(observation, mask) - policy.spaces.first_action


def _print_update(source: EnvSource, predicts: bool, update: classic.Update) -> None:
    """Q(6, up) = 0 + 0.7 * (-10 + 0.8 * 0 - 0) = -7"""

    def shown(number: float) -> str:
        return format_number(number, decimals=0, digits=6)

    def operand(number: float) -> str:
        return f"({shown(number)})" if number < 0 else shown(number)

    state = "+".join(str(index) for index, _ in update.features)
    name = f"V({state})" if predicts else f"Q({state}, {source.action_names[update.output]})"
    error = f"{shown(update.reward)} + {shown(update.gamma)} * {operand(update.next_value)} - {operand(update.before)}"
    print(f"{name} = {shown(update.before)} + {shown(update.step_size)} * ({error}) = {shown(update.after)}")
