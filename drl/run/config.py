"""The settings of each kind of run, and which of them go together. Recipes give the values."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, get_args

import tomli_w
from pydantic import AfterValidator, Field, model_validator

from drl.core.schedules import Schedule
from drl.core.spelling import option
from drl.envs.vector import MAX_ENVS
from drl.run import sections
from drl.run.setting_types import (
    Count,
    Piecewise,
    Positive,
    Probability,
    Ramp,
    ScheduleSetting,
    Section,
    build_schedule,
)
from drl.run.versions import FORMAT


class Config(Section):
    """What every algorithm has."""

    # Each format only added settings, whose defaults are what the earlier formats meant.
    format: Annotated[Literal[1, 2, 3], AfterValidator(lambda version: FORMAT)] = FORMAT
    recipe: str
    description: str = ""
    algorithm: str
    env: str
    protocol: Literal["sticky", "classic", "custom", "none"]
    max_episode_steps: Positive
    steps: Positive
    horizon_steps: Positive
    seed: Count = 0
    gamma: Probability = 0.99
    clip_rewards: bool = Field(default_factory=lambda earlier: earlier.get("protocol") != "none")
    life_loss_ends_episode: bool = Field(default_factory=lambda earlier: earlier.get("protocol") == "classic")
    num_envs: Annotated[Positive, Field(le=MAX_ENVS)]
    network: str
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    sized_for: Literal["cpu", "cuda"]
    env_options: dict[str, Any] = {}
    features: sections.Features
    eval: sections.Eval
    goal: sections.Goal = sections.Goal()
    checkpoint: sections.Checkpoint
    log: sections.Log = sections.Log()
    machine: sections.Machine = sections.Machine()

    @property
    def predicts(self) -> bool:
        """Whether it learns v for a given policy, and not a policy of its own."""
        return self.algorithm.endswith("-prediction")

    def schedule(self, setting: ScheduleSetting) -> Schedule:
        return build_schedule(setting, self.horizon_steps)

    @property
    def depends_on_horizon(self) -> bool:
        """Whether any setting is a share of `horizon_steps`."""
        values = dotted(self.model_dump(exclude={"env_options", *FREE_TO_CHANGE})).values()
        return any(isinstance(value, str) and re.fullmatch(r"[\d.]+%", value) for value in values)

    def schedule_ends(self) -> dict[str, int]:
        """The step from which each schedule holds its last value."""
        sections_ = ((name, section) for name, section in self if isinstance(section, Section))
        settings = {f"{name}.{key}": value for name, section in sections_ for key, value in section}
        return {
            key: value.steps(self.horizon_steps)
            for key, value in settings.items()
            if isinstance(value, Ramp | Piecewise)
        }

    @model_validator(mode="after")
    def _evaluation_applies(self) -> Self:
        if self.eval.sample and not isinstance(self, ActorCriticConfig):
            raise ValueError("eval.sample is for policy gradients. Q agents have eval.epsilon")
        return self

    @model_validator(mode="after")
    def _has_lives_to_lose(self) -> Self:
        if self.life_loss_ends_episode and (self.protocol == "none" or isinstance(self, ClassicConfig)):
            raise ValueError("life_loss_ends_episode is for deep agents on Atari")
        return self

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump())

    def differences(self, other: Self, among: Collection[str] | None = None) -> list[str]:
        """The settings that make `other` a different run, as 'key is ours, not theirs'."""
        ours, theirs = dotted(self.model_dump()), dotted(other.model_dump())
        keys = [key for key in ours | theirs if key.partition(".")[0] not in FREE_TO_CHANGE]
        changed = [key for key in keys if ours.get(key) != theirs.get(key) and (among is None or key in among)]
        if "env_options.layout" in changed:
            return ["maze is laid out differently"]
        return [f"{key} is {ours.get(key)}, not {theirs.get(key)}" for key in changed]


class DeepConfig(Config):
    """What every algorithm that trains a network by gradient descent has."""

    network: Annotated[str, sections.built_in_or_own("tabular", "linear", "mlp", "cnn", "impala")]
    model: sections.Model
    optimizer: sections.Optimizer
    envs: sections.Envs

    @property
    def has_own_network(self) -> bool:
        return ":" in self.network

    @property
    def convolves(self) -> bool:
        return self.network in ("cnn", "impala")

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.envs.groups > self.num_envs:
            raise ValueError("envs.groups cannot be more than num_envs")
        if self.log.updates:
            raise ValueError(
                "log.updates, which explains each update, is for one-step classic agents, such as q-learning"
            )
        if self.network != "impala" and (self.model.width > 1 or self.model.spectral_norm or self.model.pool):
            raise ValueError(f"model.width, model.spectral_norm and model.pool are for {option('network', 'impala')}")
        return self


class DQNConfig(DeepConfig):
    algorithm: Literal["dqn"] = "dqn"
    dqn: sections.DQN
    replay: sections.Replay

    @property
    def is_egocentric(self) -> bool:
        return self.dqn.egocentric and self.network == "cnn"

    @model_validator(mode="after")
    def _head_has_features(self) -> Self:
        if self.dqn.head == "implicit" and (self.network in ("tabular", "linear") or not self.model.hidden):
            raise ValueError(
                f"dqn.head=implicit needs hidden layers, which this {self.network} network lacks. "
                f"Use {option('network', 'mlp')}, or dqn.head=quantile"
            )
        return self


class RolloutConfig(DeepConfig):
    rollout: sections.Rollout

    @property
    def longest_wait(self) -> int:
        return min(self.rollout.wait_steps, self.max_episode_steps)


class PQNConfig(RolloutConfig):
    algorithm: Literal["pqn"]
    pqn: sections.PQN


class ActorCriticConfig(RolloutConfig):
    algorithm: Literal["reinforce", "a2c", "ppo"]
    actor_critic: sections.ActorCritic

    @model_validator(mode="after")
    def _has_what_it_uses(self) -> Self:
        if self.model.dueling:
            raise ValueError("model.dueling is for Q agents")
        if not self.actor_critic.baseline and not (self.rollout.trace_decay == 1 and self.rollout.wait_steps):
            raise ValueError("actor_critic.baseline can be false only with whole returns, as in reinforce")
        return self


class A3CConfig(ActorCriticConfig):
    algorithm: Literal["a3c"]  # type: ignore[assignment]
    device: Literal["auto", "cpu"] = "cpu"  # its workers share the host's memory
    a3c: sections.A3C

    @model_validator(mode="after")
    def _workers_have_envs(self) -> Self:
        if self.a3c.workers > self.num_envs:
            raise ValueError("a3c.workers cannot be more than num_envs")
        if self.envs.groups > 1 or self.machine.env_processes:
            raise ValueError("a3c shares out its environments by a3c.workers, not envs.groups or machine.env_processes")
        return self


class ClassicConfig(Config):
    algorithm: Literal["q-learning", "sarsa", "expected-sarsa", "monte-carlo", "td-prediction", "mc-prediction"]
    network: Literal["tabular", "linear"]
    device: Literal["auto", "cpu"] = "auto"
    life_loss_ends_episode: bool = False
    classic: sections.Classic

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.algorithm in ("monte-carlo", "mc-prediction") and (self.classic.trace_decay or self.log.updates):
            raise ValueError("Monte Carlo has neither classic.trace_decay nor one-step updates to explain")
        if self.machine.env_processes:
            raise ValueError("machine.env_processes is for deep agents: a classic one takes a step at a time")
        if self.classic.policy != "random" and not self.predicts:
            raise ValueError("classic.policy is for td-prediction and mc-prediction")
        return self


CONFIGS: dict[str, type[Config]] = {
    algorithm: family
    for family in (DQNConfig, PQNConfig, ActorCriticConfig, A3CConfig, ClassicConfig)
    for algorithm in get_args(family.model_fields["algorithm"].annotation)
}

# These say how long a run goes on, where, and how it is watched. A run that continues may change them.
FREE_TO_CHANGE = ("steps", "goal", "device", "machine", "eval", "checkpoint", "log", "recipe", "description")


def dotted(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
