"""Reading an observation as its space describes it, and refusing one that the space does not describe."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from drl.core.errors import UserError
from drl.core.records import Array, any_true


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are the picture's. Otherwise the shorter end is the channels. A cube has them last."""
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last < first)


def read_array(value: Any, space: gym.Space[Any], name: str = "an observation") -> Array:
    """As bytes if the space holds bytes or flags, and otherwise as float32."""
    holds_bytes = space.dtype is not None and space.dtype.char in "B?"
    try:
        array = np.asarray(value) if holds_bytes else np.asarray(value, np.float32)
        if not holds_bytes or array.dtype == np.uint8:
            return array
        with np.errstate(invalid="ignore"):
            converted = array.astype(np.uint8)
    except (TypeError, ValueError) as error:
        raise UserError(f"Expected {name} in {space}, but got {value!r:.100}.") from error
    if any_true(changed := converted != array):
        raise UserError(
            f"Expected {name} of whole numbers from 0 to 255, as {space} says, but it holds {array[changed].flat[0]}. "
            "Declare the space with dtype=np.float32, or give bytes."
        )
    return converted


def read_state(value: Any, first: int, count: int, name: str = "an observation") -> int:
    """The number of a Discrete space's value, counted from 0."""
    number: Any = value
    if type(value) is not int:
        array = np.asarray(value)
        number = array.item() if array.size == 1 and array.dtype.kind in "biuf" else None
    if number is None or not 0 <= number - first < count or number % 1:
        raise UserError(f"Expected {name} in {spaces.Discrete(count, start=first)}, but got {value!r:.100}.")
    return int(number) - first


def flattener(space: gym.Space[Any], name: str = "observation") -> Callable[[Any], Array]:
    """Gives what `gymnasium.spaces.flatten` does, as float32. That would let a bad value set another part's bit."""
    if isinstance(space, spaces.Discrete):
        return partial(_one_hot, int(space.start), int(space.n), name)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return partial(_flat_array, space, name)
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return partial(_joined, [(key, flattener(part, f"{name}[{key!r}]")) for key, part in parts], name)


def _joined(parts: list[tuple[Any, Callable[[Any], Array]]], name: str, value: Any) -> Array:
    arrays = []
    for key, flatten in parts:
        try:
            part = value[key]
        except (KeyError, IndexError, TypeError):
            raise UserError(f"The observation space has {name}[{key!r}], but the observation lacks it.") from None
        arrays.append(flatten(part))
    if len(value) > len(parts) and not isinstance(value, Mapping):
        raise UserError(f"Expected {name} to have {len(parts)} parts, but it has {len(value)}.")
    return np.concatenate(arrays)


def _one_hot(first: int, count: int, name: str, value: Any) -> Array:
    one_hot = np.zeros(count, np.float32)
    one_hot[read_state(value, first, count, name)] = 1
    return one_hot


def _flat_array(space: gym.Space[Any], name: str, value: Any) -> Array:
    array = read_array(value, space, name)
    assert space.shape is not None
    if array.shape != space.shape and array.squeeze().shape != tuple(side for side in space.shape if side != 1):
        raise UserError(f"Expected {name} of shape {space.shape}, but got {array.shape}.")
    numbers = array.ravel().astype(np.float32, copy=False)
    if isinstance(space, spaces.Box):
        return numbers
    sizes, starts = (space.nvec.ravel(), space.start.ravel()) if isinstance(space, spaces.MultiDiscrete) else (2, 0)
    states = numbers - starts
    if any_true((states < 0) | (states >= sizes) | (states != np.floor(states))):
        raise UserError(f"Expected {name} in {space}, but got {value!r:.100}.")
    if isinstance(space, spaces.MultiBinary):
        return numbers
    ends = np.cumsum(sizes, dtype=np.int64)
    one_hot = np.zeros(ends[-1], np.float32)
    one_hot[ends - sizes + states.astype(np.int64)] = 1
    return one_hot
