"""Settings as people give them: reading flags, merging layers, and explaining mistakes."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias

import tomli_w
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from drl.core.errors import UserError
from drl.core.spelling import option
from drl.run.config import CONFIGS, Config
from drl.run.setting_types import Count, Piecewise, Ramp, Section

Settings: TypeAlias = dict[str, Any]


def from_assignments(assignments: Iterable[str] | Mapping[str, Any]) -> list[Settings]:
    """One layer of settings for each `section.key=value`, or for each item of a mapping."""
    if isinstance(assignments, str):
        assignments = [assignments]
    pairs = assignments.items() if isinstance(assignments, Mapping) else map(_split_assignment, assignments)
    return [reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value) for key, value in pairs]


def _split_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not key or not equals:
        raise UserError(f"{option('set')} takes section.key=value, not {assignment!r}.")
    try:
        # Python's False, left as text, would reach an environment as a true value.
        return key, tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")["value"]
    except tomllib.TOMLDecodeError:
        # TOML has no ".5", and a shell has usually removed the quotes from a word.
        return key, float(text) if re.fullmatch(r"-?\.\d+|-?\d+\.", text) else text


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, key by key. A schedule of another form replaces the earlier one whole."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = merged.get(key)
            if isinstance(value, Mapping) and isinstance(earlier, dict) and not _changes_form(earlier, value):
                value = merge(earlier, value)
            merged[key] = value
    return merged


def _changes_form(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    return ("points" in later and "start" in earlier) or ("start" in later and "points" in earlier)


def read_count(name: str, value: Any) -> int:
    try:
        return TypeAdapter(Count).validate_python(value)
    except ValidationError as error:
        raise UserError(_explain(error.errors()[0] | {"loc": (name,)})) from None


def family_of(settings: Settings) -> type[Config]:
    algorithm = settings.get("algorithm", "dqn")
    if not isinstance(algorithm, str) or algorithm not in CONFIGS:
        raise UserError(f"algorithm cannot be {algorithm!r}: it should be one of {', '.join(CONFIGS)}.")
    return CONFIGS[algorithm]


def validate(settings: Settings) -> Config:
    family = family_of(settings)
    try:
        # As they will come back from a file, so that a run equals itself: a tuple returns as a list.
        options = json.loads(json.dumps(settings.get("env_options", {})))
        config = family.model_validate(settings | {"env_options": options})
        tomli_w.dumps(config.env_options)  # the one section that may hold what TOML cannot
    except ValidationError as error:
        # A misspelt key also leaves the right one missing. The spelling is the cause, so it goes first.
        first = min(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        raise UserError(_explain(first, settings.get("algorithm", "dqn"))) from None
    except TypeError as error:
        raise UserError(f"env_options must be numbers, text or lists: {error}. Use a function as env.") from None
    return config


def _explain(error: ErrorDetails, algorithm: str = "dqn") -> str:
    parts = [str(part) for part in error["loc"]]
    key = ".".join(part for part in parts if not part.startswith("<"))
    if error["type"] == "extra_forbidden":
        if "<piecewise>" in parts:
            return f"{key} does not apply to a piecewise schedule. Set its points, or a start and an end."
        if key in ("out", "extends") or any(key in family.model_fields for family in CONFIGS.values()):
            return f"{key} does not apply here, to {algorithm}."
        return f"There is no setting {key!r}. Did you mean {_nearest_key(key, CONFIGS[algorithm])}?"
    if error["type"] == "missing":
        return f"The setting {key} is missing."
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] in ("model_type", "dict_type"):
        reason = f"it is a section, so write {key}.KEY=VALUE"
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return f"{key}.{reason}." if key else f"{reason}."
    return f"{key} cannot be {error['input']!r}: {reason}."


def known_keys(family: type[Config]) -> list[str]:
    keys = ["extends", "out"]
    for name, field in family.model_fields.items():
        section = field.annotation
        is_section = isinstance(section, type) and issubclass(section, Section)
        keys += [f"{name}.{key}" for key in section.model_fields] if is_section and section else [name]
    return keys


def _nearest_key(key: str, family: type[Config]) -> str:
    keys = [*known_keys(family), *family.model_fields]
    schedules = [
        known for known in keys if known.endswith((".epsilon", ".learning_rate", ".step_size", ".importance_exponent"))
    ]
    keys += [f"{schedule}.{field}" for schedule in schedules for field in Ramp.model_fields | Piecewise.model_fields]
    key = key.replace("-", "_").lower()
    usual_name = {"lr": "learning_rate", "alpha": "step_size", "lambda": "trace_decay", "gae_lambda": "trace_decay"}
    key = usual_name.get(key.rpartition(".")[2], key)

    def likeness(known: str) -> tuple[float, float]:
        """The right name in the wrong section is as common as a slip in the name."""
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        name = difflib.SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return max(whole, name), whole

    return max(keys, key=likeness)
