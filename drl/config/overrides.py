"""Settings as people give them: reading flags, and merging layers."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from drl.config.types import Count, Section
from drl.core.errors import UserError
from drl.core.spelling import option

Settings: TypeAlias = dict[str, Any]
SectionType = TypeVar("SectionType", bound=Section)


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
    return _read(Count, name, value)


def read_flag(name: str, value: Any) -> bool:
    return _read(bool, name, value)


def read_section(kind: type[SectionType], name: str, values: Settings) -> SectionType:
    return _read(kind, name, values)


def _read(kind: Any, name: str, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UserError(explain_value(error.errors()[0] | {"loc": (name, *error.errors()[0]["loc"])})) from None


def key_of(error: ErrorDetails) -> str:
    """Without the tags that name a schedule's form."""
    return ".".join(part for part in map(str, error["loc"]) if not part.startswith("<"))


def explain_value(error: ErrorDetails) -> str:
    key = key_of(error)
    if error["type"] == "missing":
        return f"The setting {key} is missing."
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] in ("model_type", "dict_type"):
        reason = f"it is a section, so write {key}.KEY=VALUE"
    if callable(error["input"]) and "<constant>" in error["loc"]:
        return f"{key} cannot be a function. Give a number, or a schedule such as {{'start': 0.001, 'end': 0.0001}}."
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return f"{key}.{reason}." if key else f"{reason}."
    return f"{key} cannot be {error['input']!r}: {reason}."
