"""An action space of several discrete parts, read as a row of numbers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from drl.core.records import Array
from drl.envs.actions.base import finite_numbers
from drl.envs.observations.nesting import children, walk

Leaf: TypeAlias = Discrete | MultiDiscrete | MultiBinary


def is_discrete(space: gym.Space[Any]) -> bool:
    """Whether it holds nothing but discrete choices, and at least one."""
    found = leaves(space)
    return bool(found) and all(isinstance(leaf, Leaf) and math.prod(leaf.shape or ()) for leaf in found)


def part_sizes(space: gym.Space[Any]) -> list[int]:
    """How many choices each part of a discrete space has."""
    return [size for leaf in leaves(space) for size in sizes_of(leaf).tolist()]


def leaves(space: gym.Space[Any]) -> list[Any]:
    return [part for _, part in walk(space) if children(part) is None]


def sizes_of(leaf: Leaf) -> Array:
    """How many choices each of its parts has."""
    if isinstance(leaf, MultiBinary):
        return np.full(math.prod(leaf.shape), 2)
    return np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).astype(np.int64)


def firsts_of(leaf: Leaf) -> Array:
    """The first choice of each of its parts."""
    return 0 * sizes_of(leaf) if isinstance(leaf, MultiBinary) else np.ravel(leaf.start).astype(np.int64)


def nested(space: gym.Space[Any], values: Iterator[Any]) -> Any:
    """A value for each leaf, in the space's dicts and tuples."""
    if isinstance(space, Dict):
        return {key: nested(part, values) for key, part in space.items()}
    return tuple(nested(part, values) for part in space) if isinstance(space, Tuple) else next(values)


def flat_action(space: gym.Space[Any], action: Any) -> Array:
    if isinstance(space, Dict):
        if not isinstance(action, Mapping) or action.keys() != space.keys():
            raise ValueError("an action has the space's keys")
        return np.concatenate([flat_action(part, action[key]) for key, part in space.items()])
    if isinstance(space, Tuple):
        return np.concatenate([flat_action(*pair) for pair in zip(space, action, strict=True)])
    return finite_numbers(action).reshape(math.prod(space.shape or ()))


def mask_pieces(space: gym.Space[Any] | None, mask: Any) -> list[Array]:
    """The flat arrays that a mask is nested from, in the order of the space. It raises for what holds no numbers."""
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        return [piece for key, part in space.items() for piece in mask_pieces(part, mask[key])]
    is_listed = isinstance(mask, list | tuple) or (isinstance(mask, np.ndarray) and mask.dtype.hasobject)
    if is_listed and not all(map(np.isscalar, mask)):
        parts = space if isinstance(space, Tuple) and len(space) == len(mask) else [None] * len(mask)
        return [piece for pair in zip(parts, mask, strict=True) for piece in mask_pieces(*pair)]
    array = np.atleast_1d(finite_numbers(list(mask) if is_listed else mask))
    return [array] if array.ndim == 1 else list(array.reshape(-1, array.shape[-1]))
