"""Reading batches of observations and masks in the several forms in which users give them."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import Tensor

from drl.core.errors import UserError
from drl.core.records import Array
from drl.envs import Spaces
from drl.envs.gym import all_finite
from drl.envs.observations.nesting import Path, children, is_text, label
from drl.envs.observations.parts import Part
from drl.envs.spaces import MASK_KEY

MASK_PART = f"observation.{MASK_KEY}"


def read_parts(described: Spaces, batch: Any) -> dict[str, Array]:
    """A checked batch of each of its `parts`, by their names."""
    columns = dict(_columns(described.observation, batch, ()))
    parts = {part.name: _read_part(part, columns[part.path]) for part in described.parts}
    if len(set(lengths := list(map(len, parts.values())))) > 1:
        raise UserError(f"The parts of a batch must be equally long, not {dict(zip(parts, lengths, strict=True))}.")
    return parts


def _columns(space: gym.Space[Any], batch: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, batch
        return
    is_dict = isinstance(space, spaces.Dict)
    if not is_dict and isinstance(batch, np.ndarray | Tensor) and batch.ndim == 2 and batch.shape[1] == len(space):
        batch = tuple(_as_array(batch).T)
    by_part = isinstance(batch, Mapping) if is_dict else isinstance(batch, tuple) and len(batch) == len(space)
    for key, part in children(space) or ():
        if is_text(part):
            continue
        try:
            column = batch[key] if by_part else [row[key] for row in batch]
            if not (by_part or is_dict) and any(len(row) != len(space) for row in batch):
                raise IndexError
        except (KeyError, IndexError, TypeError):
            kind = "dict" if is_dict else "tuple"
            raise UserError(
                f"Expected a list of observations, or a {kind} of batches, for {space}. "
                f"{label((*path, key))} does not fit."
            ) from None
        yield from _columns(part, column, (*path, key))


def _as_array(batch: Any) -> Array:
    if isinstance(batch, Tensor):  # it may be on a GPU, need gradients, or have a type that NumPy lacks
        return (batch.float() if batch.is_floating_point() else batch).numpy(force=True)
    is_listed = isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.dtype == object)
    if is_listed and len(batch) and isinstance(batch[0], Tensor):
        return np.array(list(map(_as_array, batch)))
    return np.asarray(list(batch) if is_listed else batch)


def _read_part(part: Part, batch: Any) -> Array:
    name, shape = label(part.path), part.space.shape or ()
    try:
        array = _as_array(batch)
    except ValueError:
        raise UserError(f"Expected each {name} in the batch to have the shape {shape}.") from None
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise UserError(
            f"Expected a batch of {name}s, as numbers in shape {('N', *shape)}, but got {array.dtype} in shape "
            f"{array.shape}. For one observation, use act."
        )
    if not all_finite(array := part.read(array, array.shape[:1])):
        raise UserError(f"An {name} has a NaN or an infinity in it.")
    return array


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
