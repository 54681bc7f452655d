"""The settings that a sweep varies, as people give them: lists of values, and ranges to search."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce, wraps
from itertools import product
from operator import getitem
from typing import Any, TypeAlias

from drl.config.overrides import from_assignments, read_count
from drl.config.plugins import name_of
from drl.core.errors import UserError
from drl.core.spelling import option

Point: TypeAlias = dict[str, Any]  # a value for each varied key
Variations: TypeAlias = Iterable[str] | Mapping[str, Any]

_RANGE = re.compile(r"(?P<low>[-+\d._eEkKmM]+?)\.\.(?P<high>[-+\d._eEkKmM]+)(?P<log>:log)?")
_OWN_OPTIONS = {"env": "env", "seed": "seeds", "out": "out"}


@dataclass(frozen=True)
class Range:
    """Of whole numbers, if both ends are."""

    low: float
    high: float
    log: bool


Space: TypeAlias = dict[str, list[Any] | Range]


def read_space(variations: Variations) -> Space:
    """From `["key=a,b", "other=1..9"]`, or `{"key": ["a", "b"], "other": "1..9"}`."""
    if isinstance(variations, Mapping):
        pairs = list(variations.items())
    else:
        parts = (text.partition("=") for text in ([variations] if isinstance(variations, str) else variations))
        pairs = [(key.strip(), values) for key, _, values in parts]
    space: Space = {}
    for key, values in pairs:
        if key in space:
            raise UserError(f"{key} is varied twice. Give all its values at once, as {key}=A,B.")
        if not key or not isinstance(values, Iterable) or not list(values):
            raise UserError(f"{key or 'A setting'} needs values to try, as in dqn.n_step=1,3,5.")
        space[key] = _read_values(key, values.strip()) if isinstance(values, str) else _named_apart(values)
    refuse_own_options(space)
    return space


def _named_apart(values: Iterable[Any]) -> list[Any]:
    """Runs know a network or loss by its name, which closures from one function share. Later ones get a number."""
    namesakes: dict[str, list[Any]] = {}
    apart = []
    for value in values:
        if callable(value):
            others = namesakes.setdefault(name_of(value), [])
            others += [] if value in others else [value]
            if position := others.index(value):
                value = _renamed(value, f"{value.__name__}_{position + 1}")
        apart.append(value)
    return apart


def _renamed(part: Any, name: str) -> Any:
    if isinstance(part, type):
        return type(name, (part,), {"__module__": part.__module__})

    @wraps(part)
    def loss(*arguments: Any) -> Any:
        return part(*arguments)

    loss.__name__ = name
    return loss


def refuse_own_options(keys: Collection[str]) -> None:
    if "recipe" in keys or "extends" in keys:
        raise UserError("A sweep has one recipe. Run a sweep for each, and compare them with drl report.")
    if key := next((key for key in keys if key in _OWN_OPTIONS), None):
        raise UserError(f"A sweep sets each run's {key} itself. Use {option(_OWN_OPTIONS[key])}.")


def _read_values(key: str, text: str) -> list[Any] | Range:
    if ".." not in text or "/" in text:
        return [_read_value(key, item) for item in _split_outside_brackets(text)]
    if match := _RANGE.fullmatch(text):
        ends = (_read_value(key, match[end]) for end in ("low", "high"))
        low, high = (read_count(key, end) if isinstance(end, str) else end for end in ends)
        log = bool(match["log"])
        if isinstance(low, int | float) and isinstance(high, int | float) and low < high and (low > 0 or not log):
            return Range(low, high, log)
    raise UserError(f"{key}={text} is not a range. Write LOW..HIGH, or LOW..HIGH:log with LOW above 0.")


def _read_value(key: str, text: str) -> Any:
    """As --set would."""
    return reduce(getitem, key.split("."), from_assignments(f"{key}={text}")[0])


def _split_outside_brackets(text: str) -> list[str]:
    items, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return items


def grid_points(space: Space) -> list[Point]:
    """Every combination. With nothing to vary there is one, which changes nothing."""
    lists = [values for values in space.values() if isinstance(values, list)]
    if len(lists) < len(space):
        raise UserError(
            f"{option('grid')} takes lists of values, as in dqn.n_step=1,3,5. For a range, use {option('search')}."
        )
    return [dict(zip(space, values, strict=True)) for values in product(*lists)]


def edge_points(space: Space) -> list[Point]:
    """Each listed value and each end of a range at least once, so that a search's mistakes show at its start."""
    edges = {key: own if isinstance(own, list) else [own.low, own.high] for key, own in space.items()}
    first = {key: values[0] for key, values in edges.items()}
    return [first, *(first | {key: value} for key, values in edges.items() for value in values[1:])]


def describe(point: Point) -> str:
    return " ".join(f"{key}={name_of(value) if callable(value) else value}" for key, value in point.items())
