"""The sections of settings that several algorithms share. docs/settings.md explains each key."""

import math
from collections.abc import Sized
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from drl.config.plugins import PART_NAME
from drl.config.types import Count, Level, Number, Positive, Probability, ScheduleSetting, Section, levels, listed
from drl.envs.vector import MAX_ENVS

Finite = Annotated[Number, Field(allow_inf_nan=False)]
_Beta = Annotated[Number, Field(ge=0, lt=1)]
_OptimizerKind = Literal["adam", "adamw", "radam", "rmsprop", "rmsprop-uncentred", "sgd"]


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
    flatten: bool = True
    codes: bool = False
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
    recurrent: Literal["none", "gru", "lstm"] = "none"
    recurrent_size: Annotated[Positive, Field(le=4096)] = 64


def asks_for_memory(settings: Any) -> bool:
    """Whether settings that have not been checked yet name a recurrent layer."""
    model = settings.get("model") if isinstance(settings, dict) else None
    return isinstance(model, dict) and model.get("recurrent", "none") != "none"


class EpsilonGreedy(Section):
    epsilon: ScheduleSetting

    @model_validator(mode="after")
    def _epsilon_is_a_probability(self) -> Self:
        if max(levels("epsilon", self.epsilon)) > 1:
            raise ValueError("epsilon must stay between 0 and 1")
        return self


def _optimizer_name(kind: Any) -> Any:
    """Takes PyTorch's spelling or class for those optimisers that ours match. Its RMSprop and RAdam differ."""
    is_torchs = isinstance(kind, type) and kind.__module__.startswith("torch.optim.")
    if (name := kind.__name__ if is_torchs else kind) in ("Adam", "AdamW", "SGD"):
        return name.lower()
    if not isinstance(kind, str) or kind not in get_args(_OptimizerKind):
        raise ValueError(
            f"it should be one of {', '.join(get_args(_OptimizerKind))}. For any other optimiser, "
            "subclass the algorithm and return it from build_optimizer"
        )
    return kind


def _pair(value: Any) -> Any:
    """Lets a flag say 0.9,0.99 or (0.9, 0.99)."""
    numbers = value.strip("()[] ").split(",") if isinstance(value, str) else value
    if not isinstance(numbers, Sized) or len(numbers) != 2:
        raise ValueError("it should be two numbers, such as [0.9, 0.999]")
    return numbers


class Optimizer(Section):
    kind: Annotated[_OptimizerKind, BeforeValidator(_optimizer_name)] = "adam"
    learning_rate: ScheduleSetting
    eps: Annotated[Level, Field(gt=0)] = 1e-8
    betas: Annotated[tuple[_Beta, _Beta], BeforeValidator(_pair)] = (0.9, 0.999)
    weight_decay: Level = Field(default_factory=lambda earlier: 0.01 if earlier.get("kind") == "adamw" else 0.0)
    max_gradient_norm: Annotated[Number, Field(gt=0)] = math.inf

    @model_validator(mode="after")
    def _rate_ends_above_zero(self) -> Self:
        if levels("learning_rate", self.learning_rate)[-1] <= 0:
            raise ValueError("learning_rate must end above 0, or a run that is extended would learn nothing")
        return self

    @model_validator(mode="after")
    def _radam_starts(self) -> Self:
        """Below the range its rate stays at or near 0 for ever. Above it, float32 cannot work the rate out."""
        if self.kind == "radam" and not 0.8 <= self.betas[1] <= 0.99999:
            raise ValueError("betas must have a second number from 0.8 to 0.99999 for radam")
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
