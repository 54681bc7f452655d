"""The kinds of value that settings take: counts, numbers and schedules, as people type them."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from drl.core import schedules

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


def listed(value: Any) -> Any:
    """Lets a flag say 64 or 64,64 for a list."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value


Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_count)]
Positive = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_count)]
Number = Annotated[float, BeforeValidator(_number)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Level = Annotated[Number, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A group of settings, such as `dqn`. It is a frozen pydantic model, whose annotated fields are the settings."""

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

    def steps(self, horizon_steps: int) -> int:
        return self.over if isinstance(self.over, int) else max(1, round(float(self.over[:-1]) / 100 * horizon_steps))


class Piecewise(Section):
    kind: Literal["piecewise"] = "piecewise"
    points: list[tuple[Count, Level]]

    def steps(self, horizon_steps: int) -> int:
        return self.points[-1][0]


def _schedule_form(value: Any) -> str:
    fields = value.model_dump() if isinstance(value, Section) else value
    if not isinstance(fields, dict):
        return "<constant>"
    return "<piecewise>" if fields.get("kind") == "piecewise" or "points" in fields else "<ramp>"


ScheduleSetting = Annotated[
    Annotated[Level, Tag("<constant>")] | Annotated[Ramp, Tag("<ramp>")] | Annotated[Piecewise, Tag("<piecewise>")],
    Discriminator(_schedule_form),
]
"""The type of a setting that takes a number or a schedule. `Algorithm.schedule` makes it a function of the steps."""


def build_schedule(setting: ScheduleSetting, horizon_steps: int) -> schedules.Schedule:
    if isinstance(setting, Piecewise):
        return schedules.piecewise(setting.points)
    if not isinstance(setting, Ramp):
        return schedules.constant(setting)
    ramp = schedules.linear if setting.kind == "linear" else schedules.exponential
    return ramp(setting.start, setting.end, setting.steps(horizon_steps))


def levels(name: str, setting: ScheduleSetting) -> list[float]:
    """The values that a schedule passes through, once it is known to build."""
    try:
        build_schedule(setting, horizon_steps=1)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    if isinstance(setting, Piecewise):
        return [value for _, value in setting.points]
    return [setting.start, setting.end] if isinstance(setting, Ramp) else [setting]


def capped(setting: ScheduleSetting, most: float) -> Any:
    """The schedule as a file would give it, in the same form, with no value above `most`."""
    if isinstance(setting, Piecewise):
        return {"kind": setting.kind, "points": [(step, min(value, most)) for step, value in setting.points]}
    if isinstance(setting, Ramp):
        return setting.model_dump() | {"start": min(setting.start, most), "end": min(setting.end, most)}
    return min(setting, most)
