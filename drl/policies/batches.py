"""Batches of observations and masks: reading them as users give them, and encoding them for a network."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from drl.core.errors import UserError
from drl.core.records import Array
from drl.envs import Spaces
from drl.envs.gym import all_finite
from drl.envs.observations import read_array
from drl.envs.spaces import MASK_KEY

MASK_PART = f"observation.{MASK_KEY}"


def observation_parts(space: gym.Space[Any], name: str = "observation") -> Iterator[tuple[str, gym.Space[Any]]]:
    """The arrays of an observation, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from observation_parts(part, f"{name}.{key}")
    else:
        yield name, space


def encode_parts(described: Spaces, parts: list[Tensor], keep_bytes: bool = True) -> Tensor:
    """`Spaces.encode` for a batch of each part, in operators that an exported graph can hold."""
    space, shape = described.observation, (-1, *described.shape)
    if isinstance(space, spaces.Discrete):
        return (parts[0] - int(space.start)).reshape(shape)
    if not isinstance(space, spaces.Box):
        return torch.cat(list(map(_flatten, dict(observation_parts(space)).values(), parts)), 1)
    array = parts[0].movedim(-1, -3) if described.channels_last else parts[0]
    return array.reshape(shape).to(torch.uint8 if keep_bytes and described.dtype == np.uint8 else torch.float32)


def _flatten(space: gym.Space[Any], batch: Tensor) -> Tensor:
    rows = batch.reshape(batch.shape[0], math.prod(batch.shape[1:]))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows.float()
    return one_hot(rows.long(), *_ranges(space))


def one_hot(numbers: Tensor, firsts: Array, sizes: Array) -> Tensor:
    """Each column of [batch, column] counts from its first value. Their one-hot vectors are laid end to end."""
    columns = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate([first + np.arange(size) for first, size in zip(firsts, sizes, strict=True)])
    return (numbers[:, torch.tensor(columns)] == torch.tensor(values)).float()


def _ranges(space: gym.Space[Any]) -> tuple[Array, Array]:
    """The first value of each of a discrete space's numbers, and how many values it has."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.start), np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return np.array([0]), np.array([2])


def read_parts(space: gym.Space[Any], batch: Any) -> dict[str, Array]:
    """A checked batch of each of `observation_parts`."""
    parts = dict(_columns(space, batch, "observation"))
    if len(set(lengths := list(map(len, parts.values())))) > 1:
        raise UserError(f"The parts of a batch must be equally long, not {dict(zip(parts, lengths, strict=True))}.")
    return parts


def _columns(space: gym.Space[Any], batch: Any, name: str) -> Iterator[tuple[str, Array]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield name, _read_part(space, batch, name)
        return
    is_dict = isinstance(space, spaces.Dict)
    if not is_dict and isinstance(batch, np.ndarray | Tensor) and batch.ndim == 2 and batch.shape[1] == len(space):
        batch = tuple(_as_array(batch).T)
    by_part = isinstance(batch, Mapping) if is_dict else isinstance(batch, tuple) and len(batch) == len(space)
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        try:
            column = batch[key] if by_part else [row[key] for row in batch]
            if not (by_part or is_dict or key) and any(len(row) != len(space) for row in batch):
                raise IndexError
        except (KeyError, IndexError, TypeError):
            kind = "dict" if is_dict else "tuple"
            raise UserError(
                f"Expected a list of observations, or a {kind} of batches, for {space}. {name}[{key!r}] does not fit."
            ) from None
        yield from _columns(part, column, f"{name}.{key}")


def _as_array(batch: Any) -> Array:
    if isinstance(batch, Tensor):  # it may be on a GPU, need gradients, or have a type that NumPy lacks
        return (batch.float() if batch.is_floating_point() else batch).numpy(force=True)
    is_listed = isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.dtype == object)
    if is_listed and len(batch) and isinstance(batch[0], Tensor):
        return np.array(list(map(_as_array, batch)))
    return np.asarray(list(batch) if is_listed else batch)


def _read_part(space: gym.Space[Any], batch: Any, name: str) -> Array:
    assert space.shape is not None
    try:
        array = _as_array(batch)
    except ValueError:
        raise UserError(f"Expected each {name} in the batch to have the shape {space.shape}.") from None
    # As for one observation, only a Box that stands alone is strict about axes of length 1.
    is_strict = name == "observation" and isinstance(space, spaces.Box)
    given, wanted = ([side for side in shape if is_strict or side != 1] for shape in (array.shape[1:], space.shape))
    if array.ndim == 0 or array.dtype.kind not in "biuf" or (given != wanted and len(array)):
        raise UserError(
            f"Expected a batch of {name}s, as numbers in shape {('N', *space.shape)}, but got {array.dtype} in shape "
            f"{array.shape}. For one observation, use act."
        )
    array = array.reshape(len(array), *space.shape)
    if isinstance(space, spaces.Box):
        if not all_finite(array := read_array(array, space, name)):
            raise UserError(f"An {name} has a NaN or an infinity in it.")
        return array
    firsts, sizes = _ranges(space)
    states = array.reshape(len(array), math.prod(space.shape)) - firsts
    if (wrong := ((states < 0) | (states >= sizes) | (states != np.floor(states))).any(1)).any():
        raise UserError(f"Expected each {name} in {space}, but number {wrong.argmax()} is {array[wrong.argmax()]}.")
    return array.astype(np.int64, copy=False)


def read_masks(described: Spaces, masks: Any, parts: dict[str, Array]) -> Array | None:
    """In shape [batch, action]. A mask that is part of the observation is read from there."""
    shape = len(next(iter(parts.values()))), described.num_actions
    if masks is None:
        if not described.observes_mask:
            return None
        masks = parts[MASK_PART].reshape(shape)
        masks = np.where(masks.any(1, keepdims=True), masks, 1)  # a final state may allow no action
    if isinstance(masks, list | tuple):
        masks = [described.read_mask(None) if mask is None else mask for mask in masks]
    try:
        given = _as_array(masks)
    except ValueError:
        raise UserError(f"Each action mask is one flat list of {described.num_actions} flags.") from None
    if given.shape != shape and shape[0]:
        raise UserError(f"Expected a mask for each observation, in shape {shape}, but got {given.shape}.")
    legal = given.astype(bool).reshape(shape)
    if (wrong := (given.reshape(shape) != legal).any(1) | ~legal.any(1)).any():
        described.read_mask(given[wrong.argmax()])  # says what is wrong with it
    return legal
