"""Finding the parts inside Dict and Tuple observations, and putting them back."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium import spaces

from drl.core.errors import UserError

Path: TypeAlias = tuple[Any, ...]  # the keys and indices that lead to a part


def is_text(space: gym.Space[Any]) -> bool:
    """Gymnasium's Text, or a space of another class that holds strings, as MiniGrid's missions do."""
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "US")


def children(space: gym.Space[Any]) -> list[tuple[Any, gym.Space[Any]]] | None:
    """Of a Dict or a Tuple, with their keys. Other spaces have None."""
    if isinstance(space, spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, spaces.Tuple) else None


def walk(space: gym.Space[Any], path: Path = ()) -> Iterator[tuple[Path, gym.Space[Any]]]:
    """The space and all inside it, in the order in which Gymnasium flattens them."""
    yield path, space
    for key, child in children(space) or ():
        yield from walk(child, (*path, key))


def label(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def find(observation: Any, path: Path) -> Any:
    try:
        for key in path:
            observation = observation[key]
    except (KeyError, IndexError, TypeError):
        raise UserError(f"The observation space has {label(path)}, but the observation lacks it.") from None
    return observation


def require_length(observation: Any, path: Path, length: int) -> None:
    """Of a Tuple. A Dict may have further keys, which are ignored."""
    if len(value := find(observation, path)) > length and not isinstance(value, Mapping):
        raise UserError(f"Expected {label(path)} to have {length} parts, but it has {len(value)}.")


def nest(space: gym.Space[Any], values: Mapping[Path, Any], path: Path = ()) -> Any:
    """The parts' `values` in the space's own dicts and tuples. Text has no key in a dict, and is None in a tuple."""
    if (inside := children(space)) is None:
        return values.get(path)
    nested = {key: nest(child, values, (*path, key)) for key, child in inside}
    if isinstance(space, spaces.Tuple):
        return tuple(nested.values())
    return {key: value for key, value in nested.items() if value is not None}
