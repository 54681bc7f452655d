"""The settings that every run has. Recipes give the values."""

import os
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field

from drl.config import sections
from drl.config.plugins import OPTION_TABLES
from drl.config.types import (
    Count,
    Piecewise,
    Positive,
    Probability,
    Ramp,
    ScheduleSetting,
    Section,
    build_schedule,
)
from drl.config.versions import FORMAT
from drl.core.schedules import Schedule
from drl.envs.vector import MAX_BATCH


def device_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]{0,2}))?", name):
        raise ValueError("it should be auto, cpu, cuda, a numbered GPU such as cuda:1, or mps")
    return name


class Config(Section):
    """What every algorithm has."""

    # Each format only added settings, whose defaults are what the earlier formats meant.
    format: Annotated[Literal[1, 2, 3], AfterValidator(lambda version: FORMAT)] = FORMAT
    recipe: str
    description: str = ""
    algorithm: str = "dqn"
    env: str
    protocol: Literal["sticky", "classic", "custom", "none"]
    max_episode_steps: Positive
    steps: Positive
    horizon_steps: Positive
    seed: Count = 0
    gamma: Probability = 0.99
    clip_rewards: bool = Field(default_factory=lambda earlier: earlier.get("protocol") != "none")
    life_loss_ends_episode: bool = Field(default_factory=lambda earlier: earlier.get("protocol") == "classic")
    num_envs: Annotated[Positive, Field(le=MAX_BATCH)]
    network: str
    init_from: Annotated[str, BeforeValidator(lambda at: os.fspath(at) if isinstance(at, os.PathLike) else at)] = ""
    init_checksum: str = ""  # of the weights that were there, which say which run this is wherever the file goes
    ranks: Positive = 1  # the processes that torchrun started
    device: Annotated[str, AfterValidator(device_name)] = "auto"
    sized_for: Literal["cpu", "cuda"]
    env_options: dict[str, Any] = {}
    eval_env: str = ""  # none: evaluations are in `env`
    eval_env_options: dict[str, Any] = {}
    features: sections.Features
    eval: sections.Eval
    goal: sections.Goal = sections.Goal()
    checkpoint: sections.Checkpoint
    log: sections.Log = sections.Log()
    machine: sections.Machine = sections.Machine()

    @property
    def device_type(self) -> str:
        """`device` without a GPU's number."""
        return self.device.partition(":")[0]

    @property
    def scored_env(self) -> str:
        """The environment that the run's scores are of."""
        return self.eval_env or self.env

    def schedule(self, setting: ScheduleSetting) -> Schedule:
        """Returns a `setting` that is a number or a schedule, as a function of the environment steps so far."""
        return build_schedule(setting, self.horizon_steps)

    @property
    def depends_on_horizon(self) -> bool:
        """Whether any setting is a share of `horizon_steps`."""
        values = dotted(self.model_dump(exclude={*OPTION_TABLES, *FREE_TO_CHANGE})).values()
        return any(isinstance(value, str) and re.fullmatch(r"[\d.]+%", value) for value in values)

    def schedule_ends(self) -> dict[str, int]:
        """The step from which each schedule holds its last value."""
        sections_ = ((name, section) for name, section in self if isinstance(section, Section))
        settings = dict(self) | {f"{name}.{key}": value for name, section in sections_ for key, value in section}
        return {
            key: value.steps(self.horizon_steps)
            for key, value in settings.items()
            if isinstance(value, Ramp | Piecewise)
        }

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))  # TOML has no None

    def differences(self, other: Self, among: Collection[str] | None = None) -> list[str]:
        """The settings that make `other` a different run, as 'key is ours, not theirs'."""
        ours, theirs = dotted(self.model_dump()), dotted(other.model_dump())
        keys = [key for key in ours | theirs if key.partition(".")[0] not in FREE_TO_CHANGE]
        if self.init_checksum != other.init_checksum and (among is None or "init_from" in among):
            if self.init_from == other.init_from:
                return [f"init_from, {self.init_from}, held other weights"]
            return [f"init_from is {self.init_from or 'none'}, not {other.init_from or 'none'}"]
        keys = [key for key in keys if key not in ("init_from", "init_checksum")]
        changed = [key for key in keys if ours.get(key) != theirs.get(key) and (among is None or key in among)]
        if "env_options.layout" in changed:
            return ["maze is laid out differently"]
        if "eval_env" in changed:
            return [f"eval_env is {self.eval_env or 'none'}, not {other.eval_env or 'none'}"]
        if "eval_env_options.layout" in changed:
            return ["eval_env is laid out differently"]
        return [f"{key} is {ours.get(key)}, not {theirs.get(key)}" for key in changed]


# These say how long a run goes on, where, and how it is watched. A run that continues may change them.
FREE_TO_CHANGE = ("steps", "goal", "device", "machine", "eval", "checkpoint", "log", "recipe", "description")


def dotted(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
