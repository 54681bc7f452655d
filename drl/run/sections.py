"""The sections of a run's settings, with their types and limits. docs/settings.md explains each key."""

import math
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from drl.envs.vector import MAX_ENVS
from drl.run.setting_types import Count, Level, Number, Positive, Probability, ScheduleSetting, Section, levels, listed
from drl.run.user_parts import PART_NAME

Finite = Annotated[Number, Field(allow_inf_nan=False)]


def built_in_or_own(*names: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names and not PART_NAME.fullmatch(name):
            raise ValueError(f"it should be {', '.join(map(repr, names))}, or your own as module:Name")
        return name

    return AfterValidator(check)


class Features(Section):
    kind: Literal["one-hot", "boxes", "tiles", "raw"]
    edges: list[list[Finite]] = []
    bounds: list[tuple[Finite, Finite]] = []
    scale: Annotated[Level, Field(gt=0)] = 1.0
    channels: Literal["auto", "first", "last"] = "auto"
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
    width: Annotated[Positive, Field(le=32)] = 1
    spectral_norm: bool = False
    pool: Annotated[Count, Field(le=64)] = 0
    centre_filters: bool = False
    dueling: bool = False
    layer_norm: bool = False
    conv_norm: bool = False
    activation: Literal["relu", "tanh"] = "relu"
    init: Literal["torch", "he", "orthogonal"] = "torch"


class _EpsilonGreedy(Section):
    epsilon: ScheduleSetting

    @model_validator(mode="after")
    def _epsilon_is_a_probability(self) -> Self:
        if max(levels("epsilon", self.epsilon)) > 1:
            raise ValueError("epsilon must stay between 0 and 1")
        return self


class DQN(_EpsilonGreedy):
    batch_size: Annotated[Positive, Field(le=65_536)]
    update_every_steps: Annotated[Number, Field(ge=0.001, allow_inf_nan=False)]
    warmup_steps: Count
    target_sync_steps: Positive
    target_mix: Annotated[Probability, Field(gt=0)] = 1.0
    n_step: Annotated[Positive, Field(le=1000)] = 1
    double: bool = False
    normalise_rewards: bool = False
    explore_hold_steps: Annotated[Positive, Field(le=1000)] = 1
    act_with_target: bool = False
    advantage_weight: Annotated[Probability, Field(lt=1)] = 0.0
    egocentric: bool = False
    inverse_weight: Level = 1.2
    head_gain: Annotated[Level, Field(ge=0.001, le=1000)] = 1.0
    loss: Annotated[str, built_in_or_own("huber", "squared")] = "huber"
    head: Literal["scalar", "categorical", "quantile", "implicit"] = "scalar"
    atoms: Annotated[Positive, Field(ge=2, le=512)] = 51
    value_range: Annotated[list[Finite], BeforeValidator(listed)] = []
    quantiles: Annotated[Positive, Field(ge=2, le=512)] = 32
    kappa: Level = 1.0
    noisy: bool = False
    noisy_std: Annotated[Level, Field(gt=0)] = 0.5
    munchausen: bool = False
    munchausen_weight: Probability = 0.9
    munchausen_temperature: Annotated[Level, Field(ge=1e-6)] = 0.03

    @model_validator(mode="after")
    def _switches_combine(self) -> Self:
        if self.value_range and (len(self.value_range) != 2 or self.value_range[0] >= self.value_range[1]):
            raise ValueError("value_range must be the lowest return and then the highest")
        if self.advantage_weight and self.head == "categorical":
            raise ValueError("advantage_weight must be 0 with the categorical head, which has munchausen for that")
        if self.head != "scalar" and PART_NAME.fullmatch(self.loss):
            raise ValueError(f"loss can be your own only with the scalar head. The {self.head} head has one of its own")
        return self


class PQN(_EpsilonGreedy):
    loss: Annotated[str, built_in_or_own("huber", "squared")] = "squared"


class Rollout(Section):
    steps: Annotated[Positive, Field(le=1_000_000)]
    wait_steps: Annotated[Count, Field(le=1_000_000)] = 0
    epochs: Annotated[Positive, Field(le=1000)] = 1
    minibatches: Positive = 1
    trace_decay: Probability
    normalise_rewards: bool = False


class ActorCritic(Section):
    loss: Annotated[str, built_in_or_own("policy-gradient", "clipped")] = "policy-gradient"
    clip: Annotated[Level, Field(gt=0)] = 0.2
    baseline: bool = True
    value_weight: Level = 0.5
    entropy_weight: Probability = 0.0
    initial_std: Annotated[Level, Field(gt=0)] = 1.0
    shared_encoder: bool = False
    normalise_advantages: bool = False
    normalise_observations: bool = False


class A3C(Section):
    workers: Annotated[Positive, Field(le=256)]


class Classic(_EpsilonGreedy):
    step_size: ScheduleSetting
    trace_decay: Probability = 0.0
    traces: Literal["replacing", "accumulating"] = "replacing"
    initial_value: Finite = 0.0
    policy: str = "random"

    @model_validator(mode="after")
    def _step_size_is_a_share(self) -> Self:
        step_sizes = levels("step_size", self.step_size)
        if max(step_sizes) > 1 or step_sizes[-1] <= 0:
            raise ValueError("step_size must be at most 1, and end above 0")
        return self


class Replay(Section):
    capacity: Positive
    prioritised: bool = False
    priority_exponent: Probability = 0.5
    importance_exponent: ScheduleSetting = 0.5

    @model_validator(mode="after")
    def _correction_is_at_most_full(self) -> Self:
        if max(levels("importance_exponent", self.importance_exponent)) > 1:
            raise ValueError("importance_exponent must stay between 0 and 1")
        return self


class Optimizer(Section):
    kind: Literal["adam", "radam", "rmsprop", "rmsprop-uncentred", "sgd"] = "adam"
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
    reseed_wait_steps: Count = 0
    share_frames: bool = True


class Eval(Section):
    every_steps: Count
    episodes: Annotated[Positive, Field(le=1_000_000)] = 10
    epsilon: Probability = 0.0
    sample: bool = False
    clip_steps: Annotated[Count, Field(le=10_000)] = 0

    def scores_like(self, other: Self) -> bool:
        """Whether both give a policy the same score."""
        return (self.episodes, self.epsilon, self.sample) == (other.episodes, other.epsilon, other.sample)


class Goal(Section):
    score: Annotated[Number, Field(gt=-math.inf)] = math.inf
    every_steps: Positive = 10_000
    episodes: Annotated[Positive, Field(le=10_000)] = 20


class Checkpoint(Section):
    every_steps: Count
    every_seconds: Level = 180.0


class Log(Section):
    every_steps: Positive = 1000
    episode_gap_steps: Count = 0
    updates: bool = False


class Machine(Section):
    threads: Annotated[Count, Field(le=1024)] = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    replay: Literal["auto", "device", "host"] = "auto"
    graphs: bool = True
    env_processes: Annotated[Count, Field(le=MAX_ENVS)] = 0
