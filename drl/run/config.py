"""Every setting of a run, with its type and limits. Recipes give the values. docs/settings.md explains them."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

import tomli_w
from pydantic import BeforeValidator, Field, model_validator

from drl.envs.vector import MAX_ENVS
from drl.run.setting_types import Count, Level, Number, Positive, Probability, ScheduleSetting, Section, levels, listed
from drl.run.versions import FORMAT

Finite = Annotated[Number, Field(allow_inf_nan=False)]


class Features(Section):
    kind: Literal["one-hot", "boxes", "tiles", "raw"]
    edges: list[list[Finite]] = []
    bounds: list[tuple[Finite, Finite]] = []
    tiles: Annotated[Positive, Field(le=1000)] = 8
    tilings: Annotated[Positive, Field(le=256)] = 8

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name, ranges in (("edges", self.edges), ("bounds", self.bounds)):
            if any(high <= low for numbers in ranges for low, high in pairwise(numbers)):
                raise ValueError(f"{name} must rise along each dimension")
        return self


class Model(Section):
    hidden: Annotated[list[Annotated[Positive, Field(le=16_384)]], BeforeValidator(listed), Field(max_length=16)]
    channels: Annotated[
        list[Annotated[Positive, Field(le=1024)]], BeforeValidator(listed), Field(min_length=3, max_length=3)
    ] = [32, 64, 64]
    centre_filters: bool = False
    dueling: bool = False
    layer_norm: bool = False
    init: Literal["torch", "he"] = "torch"


class DQN(Section):
    batch_size: Annotated[Positive, Field(le=65_536)]
    update_every_steps: Annotated[Number, Field(ge=0.001, allow_inf_nan=False)]
    warmup_steps: Count
    target_sync_steps: Positive
    target_mix: Annotated[Probability, Field(gt=0)] = 1.0
    n_step: Annotated[Positive, Field(le=1000)] = 1
    double: bool = False
    loss: Literal["huber", "squared"] = "huber"
    epsilon: ScheduleSetting

    @model_validator(mode="after")
    def _epsilon_is_a_probability(self) -> Self:
        _require_probability(self.epsilon)
        return self


class Classic(Section):
    step_size: ScheduleSetting
    epsilon: ScheduleSetting
    trace_decay: Probability = 0.0
    traces: Literal["replacing", "accumulating"] = "replacing"
    initial_value: Finite = 0.0
    policy: str = "random"

    @model_validator(mode="after")
    def _schedules_are_shares(self) -> Self:
        step_sizes = levels("step_size", self.step_size)
        if max(step_sizes) > 1 or step_sizes[-1] <= 0:
            raise ValueError("step_size must be at most 1, and end above 0")
        _require_probability(self.epsilon)
        return self


def _require_probability(epsilon: ScheduleSetting) -> None:
    if max(levels("epsilon", epsilon)) > 1:
        raise ValueError("epsilon must stay between 0 and 1")


class Replay(Section):
    capacity: Positive


class Optimizer(Section):
    kind: Literal["adam", "rmsprop", "sgd"] = "adam"
    learning_rate: ScheduleSetting
    eps: Annotated[Level, Field(gt=0)] = 1e-8
    max_gradient_norm: Annotated[Number, Field(gt=0)] = math.inf

    @model_validator(mode="after")
    def _rate_ends_above_zero(self) -> Self:
        if levels("learning_rate", self.learning_rate)[-1] <= 0:
            raise ValueError("learning_rate must end above 0, or a run that is extended would learn nothing")
        return self


class Envs(Section):
    groups: Annotated[Positive, Field(le=16)]
    reseed_steps: Count = 0


class Eval(Section):
    every_steps: Count
    episodes: Annotated[Positive, Field(le=1_000_000)] = 10
    epsilon: Probability = 0.0


class Goal(Section):
    score: Annotated[Number, Field(gt=-math.inf)] = math.inf
    every_steps: Positive = 10_000
    episodes: Annotated[Positive, Field(le=10_000)] = 20


class Checkpoint(Section):
    every_steps: Count


class Log(Section):
    every_steps: Positive = 1000
    episode_gap_steps: Count = 0
    updates: bool = False


class Machine(Section):
    threads: Annotated[Count, Field(le=1024)] = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    replay: Literal["auto", "device", "host"] = "auto"
    graphs: bool = True


class Config(Section):
    """What every algorithm has."""

    format: Literal[1] = FORMAT
    recipe: str
    description: str = ""
    algorithm: str
    env: str
    protocol: Literal["sticky", "classic", "none"]
    max_episode_steps: Positive
    steps: Positive
    horizon_steps: Positive
    seed: Count = 0
    gamma: Probability = 0.99
    num_envs: Annotated[Positive, Field(le=MAX_ENVS)]
    network: Literal["tabular", "linear", "mlp", "cnn"]
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    sized_for: Literal["cpu", "cuda"]
    env_options: dict[str, Any] = {}
    features: Features
    eval: Eval
    goal: Goal = Goal()
    checkpoint: Checkpoint
    log: Log = Log()
    machine: Machine = Machine()

    @property
    def predicts(self) -> bool:
        """Whether it learns v for a given policy, and not a policy of its own."""
        return self.algorithm.endswith("-prediction")

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump())

    def differences(self, other: Self) -> list[str]:
        """The settings that make `other` a different run, as 'key is ours, not theirs'."""
        ours, theirs = dotted(self.model_dump()), dotted(other.model_dump())
        keys = [key for key in ours | theirs if key.partition(".")[0] not in FREE_TO_CHANGE]
        changed = [key for key in keys if ours.get(key) != theirs.get(key)]
        if "env_options.layout" in changed:
            return ["maze is laid out differently"]
        return [f"{key} is {ours.get(key)}, not {theirs.get(key)}" for key in changed]


class DQNConfig(Config):
    algorithm: Literal["dqn"] = "dqn"
    model: Model
    dqn: DQN
    replay: Replay
    optimizer: Optimizer
    envs: Envs

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.envs.groups > self.num_envs:
            raise ValueError("envs.groups cannot be more than num_envs")
        if self.log.updates:
            raise ValueError("--explain is for one-step classic agents, such as q-learning")
        return self


class ClassicConfig(Config):
    algorithm: Literal["q-learning", "sarsa", "expected-sarsa", "monte-carlo", "td-prediction", "mc-prediction"]
    network: Literal["tabular", "linear"]
    device: Literal["auto", "cpu"] = "auto"
    classic: Classic

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.algorithm in ("monte-carlo", "mc-prediction") and (self.classic.trace_decay or self.log.updates):
            raise ValueError("Monte Carlo has neither classic.trace_decay nor one-step updates to explain")
        if self.classic.policy != "random" and not self.predicts:
            raise ValueError("classic.policy is for td-prediction and mc-prediction")
        return self


CONFIGS: dict[str, type[Config]] = {
    algorithm: family
    for family in (DQNConfig, ClassicConfig)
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
