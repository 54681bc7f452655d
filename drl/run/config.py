"""Every setting of a run, with its type and limits. Recipes give the values. docs/settings.md explains them."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from drl.core import schedules
from drl.envs.vector import MAX_ENVS
from drl.run.versions import FORMAT

_COUNT = re.compile(r"(?P<number>-?\d[\d_]*(\.\d+)?(e\+?\d{1,2})?)\s*(?P<suffix>[kmb]?)")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def _count(value: Any) -> Any:
    """Reads 1000000, 1_000_000, 1,000,000, 1e6 and 1M alike."""
    if not isinstance(value, str):
        return _number(value)
    text = value.strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError("the point could mark decimals or thousands, so leave it out")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    match = _COUNT.fullmatch(text)
    if match is None or (count := Decimal(match["number"]) * _SUFFIXES[match["suffix"]]) != int(count):
        raise ValueError("it should be a whole number, such as 50000, 5e4 or 50k")
    return int(count)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _sizes(value: Any) -> Any:
    """Lets a flag say 64 or 64,64 for a list."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value


Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_count)]
Positive = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_count)]
Number = Annotated[float, BeforeValidator(_number)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Level = Annotated[Number, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _span(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?%", value):
        return value
    count = _count(value)
    if not isinstance(count, int | float) or not 1 <= count < math.inf or count % 1:
        raise ValueError("it should be a number of steps, or a share of the run such as '10%'")
    return int(count)


class Ramp(Section):
    kind: Literal["linear", "exponential"] = "linear"
    start: Level
    end: Level
    over: Annotated[int | str, BeforeValidator(_span)] = "100%"  # steps, or a share of horizon_steps


class Piecewise(Section):
    kind: Literal["piecewise"] = "piecewise"
    points: list[tuple[Count, Level]]


def _schedule_form(value: Any) -> str:
    fields = value.model_dump() if isinstance(value, Section) else value
    if not isinstance(fields, dict):
        return "<constant>"
    return "<piecewise>" if fields.get("kind") == "piecewise" or "points" in fields else "<ramp>"


ScheduleSetting = Annotated[
    Annotated[Level, Tag("<constant>")] | Annotated[Ramp, Tag("<ramp>")] | Annotated[Piecewise, Tag("<piecewise>")],
    Discriminator(_schedule_form),
]


def build_schedule(setting: ScheduleSetting, horizon_steps: int) -> schedules.Schedule:
    if isinstance(setting, Piecewise):
        return schedules.piecewise(setting.points)
    if not isinstance(setting, Ramp):
        return schedules.constant(setting)
    over = setting.over
    steps = over if isinstance(over, int) else max(1, round(float(over[:-1]) / 100 * horizon_steps))
    ramp = schedules.linear if setting.kind == "linear" else schedules.exponential
    return ramp(setting.start, setting.end, steps)


def _levels(name: str, setting: ScheduleSetting) -> list[float]:
    """The values that a schedule passes through, once it is known to build."""
    try:
        build_schedule(setting, horizon_steps=1)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    if isinstance(setting, Piecewise):
        return [value for _, value in setting.points]
    return [setting.start, setting.end] if isinstance(setting, Ramp) else [setting]


class Model(Section):
    hidden: Annotated[list[Annotated[Positive, Field(le=16_384)]], BeforeValidator(_sizes), Field(max_length=16)]
    channels: Annotated[
        list[Annotated[Positive, Field(le=1024)]], BeforeValidator(_sizes), Field(min_length=3, max_length=3)
    ] = [32, 64, 64]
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
        if max(_levels("epsilon", self.epsilon)) > 1:
            raise ValueError("epsilon must stay between 0 and 1")
        return self


class Replay(Section):
    capacity: Positive


class Optimizer(Section):
    kind: Literal["adam", "rmsprop", "sgd"] = "adam"
    learning_rate: ScheduleSetting
    eps: Annotated[Level, Field(gt=0)] = 1e-8
    max_gradient_norm: Annotated[Number, Field(gt=0)] = math.inf

    @model_validator(mode="after")
    def _rate_ends_above_zero(self) -> Self:
        if _levels("learning_rate", self.learning_rate)[-1] <= 0:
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


class Checkpoint(Section):
    every_steps: Count


class Log(Section):
    every_steps: Positive = 1000


class Machine(Section):
    threads: Annotated[Count, Field(le=1024)] = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    replay: Literal["auto", "device", "host"] = "auto"
    graphs: bool = True


class Config(Section):
    format: Literal[1] = FORMAT
    recipe: str
    description: str = ""
    algorithm: Literal["dqn"] = "dqn"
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
    model: Model
    dqn: DQN
    replay: Replay
    optimizer: Optimizer
    envs: Envs
    eval: Eval
    goal: Goal = Goal()
    checkpoint: Checkpoint
    log: Log = Log()
    machine: Machine = Machine()

    @model_validator(mode="after")
    def _groups_are_not_empty(self) -> Self:
        if self.envs.groups > self.num_envs:
            raise ValueError("envs.groups cannot be more than num_envs")
        return self

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump())

    def differences(self, other: Self) -> list[str]:
        """The settings that make `other` a different run, as 'key is ours, not theirs'."""
        ours, theirs = dotted(self.model_dump()), dotted(other.model_dump())
        keys = [key for key in ours | theirs if key.partition(".")[0] not in FREE_TO_CHANGE]
        return [f"{key} is {ours.get(key)}, not {theirs.get(key)}" for key in keys if ours.get(key) != theirs.get(key)]


# These say how long a run goes on, where, and how it is watched. A run that continues may change them.
FREE_TO_CHANGE = ("steps", "goal", "device", "machine", "eval", "checkpoint", "log", "recipe", "description")


def dotted(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
