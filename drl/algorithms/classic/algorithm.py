"""The settings, network and trainer of the classic agents."""

from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from gymnasium.spaces import Discrete
from pydantic import model_validator

from drl import nets
from drl.agents import classic
from drl.algorithms.base import PROCESS_BYTES, Algorithm, IdleRules, Resources, Trainer, require_discrete_actions
from drl.algorithms.classic.maze_verdict import maze_verdict
from drl.algorithms.classic.steps import feature_function, follow, print_update
from drl.algorithms.encoders import build_features, feature_rules, needs_bias, resolved_features
from drl.algorithms.starting_point import StartingPoint
from drl.config import sections
from drl.config.overrides import Settings
from drl.config.schema import dotted
from drl.config.types import Probability, ScheduleSetting, levels
from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, Spaces
from drl.loops import OnlineLoop
from drl.nets.linear import LinearValues
from drl.runtime import machine

_BYTES_PER_WEIGHT = 32  # the learner's float64, the policy's float32, and copies while saving


class ClassicSettings(sections.EpsilonGreedy):
    step_size: ScheduleSetting
    trace_decay: Probability = 0.0
    traces: Literal["replacing", "accumulating"] = "replacing"
    initial_value: sections.Finite = 0.0
    policy: str = "random"

    @model_validator(mode="after")
    def _step_size_is_a_share(self) -> Self:
        step_sizes = levels("step_size", self.step_size)
        if max(step_sizes) > 1 or step_sizes[-1] <= 0:
            raise ValueError("step_size must be at most 1, and end above 0")
        return self


class ClassicAlgorithm(Algorithm):
    agent_class: ClassVar[type[classic.ClassicAgent]]
    one_value_per_action = True
    network: Literal["tabular", "linear"]
    device: Literal["auto", "cpu"] = "auto"
    life_loss_ends_episode: bool = False
    classic: ClassicSettings

    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> nets.QNetwork:
        """It holds a copy of the agent's weights."""
        encoder = build_features(self, spaces)
        kind, outputs = (nets.QNetwork, spaces.num_actions) if self.learns_to_act else (nets.ValueNetwork, 1)
        return kind(encoder, outputs, bias=needs_bias(encoder), head_scale=0)

    def build_trainer(self, resources: Resources) -> Trainer:
        spaces, settings = resources.source.spaces, self.classic
        machine.require_memory("table", size := self._table_bytes(spaces), machine.free_host_bytes(), "features.tiles")
        network = self.initial_network(spaces)
        assert isinstance(network, nets.QNetwork)
        encoder, head = network.encoder, network.head
        function = LinearValues(encoder.features + (head.bias is not None), head.out_features)
        if self.loaded:
            function.table[: encoder.features] = head.weight.detach().T
            if head.bias is not None:
                function.table[-1] = head.bias.detach()
        elif isinstance(encoder, nets.Flatten):
            function.table[-1] = settings.initial_value
        else:
            function.table[:] = settings.initial_value / (self.features.tilings if self.features.kind == "tiles" else 1)

        def with_latest_weights() -> nets.QNetwork:
            weights = torch.from_numpy(function.table)
            head.weight.detach().copy_(weights[: encoder.features].T)
            if head.bias is not None:
                head.bias.detach().copy_(weights[-1])
            return network

        agent = self.agent_class(function, feature_function(encoder, spaces), **self._agent_options(resources))
        loop = OnlineLoop(
            resources.source.several(self.num_envs),
            spaces,
            agent,
            epsilon=self.schedule(1.0 if self._acts_at_random else settings.epsilon),
            step_size=self.schedule(settings.step_size),
            total_steps=self.steps,
            rng=generator(self.seed, Stream.ENVIRONMENTS),
            clip_rewards=self.clip_rewards,
        )
        return Trainer(loop, with_latest_weights, torch.device("cpu"), checkpoint_bytes=size)

    def _agent_options(self, resources: Resources) -> dict[str, Any]:
        settings, source = self.classic, resources.source
        options: dict[str, Any] = {
            "gamma": self.gamma,
            "step_size": self.schedule(settings.step_size)(0),
            "follow": None if self.learns_to_act else partial(follow, resources.follow, source.spaces),
            "seed": int(generator(self.seed, Stream.ACTING).integers(2**63)),
        }
        if self._bootstraps:
            options |= {"trace_decay": settings.trace_decay, "replacing": settings.traces == "replacing"}
        if self.log.updates:
            options["on_update"] = partial(print_update, source, not self.learns_to_act)
        return options

    @property
    def _bootstraps(self) -> bool:
        return not issubclass(self.agent_class, classic.MonteCarlo)

    @property
    def _acts_at_random(self) -> bool:
        return not self.learns_to_act and self.policy_to_follow is None

    @property
    def policy_to_follow(self) -> str | None:
        return None if self.classic.policy == "random" else self.classic.policy

    def host_bytes(self, source: EnvSource) -> int:
        return PROCESS_BYTES + self._table_bytes(self.read_spaces(source.spaces))

    def _table_bytes(self, spaces: Spaces) -> int:
        with torch.device("meta"):
            return _BYTES_PER_WEIGHT * self.build_network(spaces).head.weight.numel()

    def verdict(self, network: nets.PolicyNetwork, source: EnvSource, score: float | None) -> str | None:
        return maze_verdict(self, network, source, score) if self.learns_to_act else None

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        require_discrete_actions(settings, source)
        space = source.spaces.actions.space
        if dotted(settings).get("classic.policy", "random") != "random" and not isinstance(space, Discrete):
            raise UserError(f"classic.policy is for a Discrete action space, and {source.name} has {space}.")
        if source.spaces.kind == "image":
            raise UserError(f"Classic agents need numbered states or vectors, and {source.name} gives images. Use dqn.")
        features = resolved_features(
            settings, source.spaces.read_as(flatten=True), prefers_one_hot=True, otherwise="tiles"
        )
        features["flatten"] = given.get("features", {}).get("flatten", True)
        if (network := settings["network"]) == "auto":
            network = "tabular" if features["kind"] in ("one-hot", "boxes") else "linear"
        return settings | {"network": network, "features": features}

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        is_linear = start.settings["network"] in ("tabular", "linear")
        return super().inherited_settings(start, source, recipe, given) if is_linear else {}

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        yield from feature_rules(self.features.kind)
        yield True, "machine.replay", f"in {self.algorithm}, which has no replay"
        yield True, "machine.precision machine.graphs features.flatten features.codes", "on classic agents"
        yield bool(self.init_from), "classic.initial_value", "with init_from"
        yield not self.classic.trace_decay, "classic.traces", "without classic.trace_decay"
        yield self._acts_at_random and self.classic.epsilon != 1, "classic.epsilon", "when the policy is random"

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.life_loss_ends_episode:
            raise ValueError("life_loss_ends_episode is for deep agents on Atari")
        if not self._bootstraps and (self.classic.trace_decay or self.log.updates):
            raise ValueError("Monte Carlo has neither classic.trace_decay nor one-step updates to explain")
        if self.machine.env_processes:
            raise ValueError("machine.env_processes is for deep agents: a classic one takes a step at a time")
        if self.policy_to_follow and self.learns_to_act:
            raise ValueError("classic.policy is for td-prediction and mc-prediction")
        return self


class QLearningAlgorithm(ClassicAlgorithm):
    base_recipe, agent_class = "q-learning", classic.QLearning


class SarsaAlgorithm(ClassicAlgorithm):
    base_recipe, agent_class = "sarsa", classic.Sarsa


class ExpectedSarsaAlgorithm(ClassicAlgorithm):
    base_recipe, agent_class = "expected-sarsa", classic.ExpectedSarsa


class MonteCarloAlgorithm(ClassicAlgorithm):
    base_recipe, agent_class = "monte-carlo", classic.MonteCarlo


class TDPrediction(ClassicAlgorithm):
    base_recipe, agent_class, learns_to_act = "td-prediction", classic.Sarsa, False


class MonteCarloPrediction(ClassicAlgorithm):
    base_recipe, agent_class, learns_to_act = "mc-prediction", classic.MonteCarlo, False
