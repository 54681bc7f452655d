"""The sections of settings that several algorithms share. docs/settings.md explains each key."""

import math
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from drl.config.plugins import PART_NAME
from drl.config.types import Count, Level, Number, Positive, Probability, ScheduleSetting, Section, levels, listed
from drl.envs.vector import MAX_ENVS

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


class EpsilonGreedy(Section):
    epsilon: ScheduleSetting

    @model_validator(mode="after")
    def _epsilon_is_a_probability(self) -> Self:
        if max(levels("epsilon", self.epsilon)) > 1:
            raise ValueError("epsilon must stay between 0 and 1")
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
    episodes: Annotated[Count, Field(le=1_000_000)] = 10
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
    keep_every_steps: Count = 0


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
