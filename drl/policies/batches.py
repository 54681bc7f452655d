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
from drl.envs.observations.nesting import Path, children, is_text, label, walk
from drl.envs.observations.parts import Part
from drl.envs.spaces import MASK_KEY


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
        batch = tuple(as_array(batch).T)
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


def as_array(batch: Any) -> Array:
    if isinstance(batch, Tensor):  # it may be on a GPU, need gradients, or have a type that NumPy lacks
        return (batch.float() if batch.is_floating_point() else batch).numpy(force=True)
    if (is_listed := _is_listed(batch)) and len(batch) and isinstance(batch[0], Tensor):
        return np.array(list(map(as_array, batch)))
    return np.asarray(list(batch) if is_listed else batch)


def _is_listed(batch: Any) -> bool:
    """A vector environment's info holds what it cannot stack in an array of objects."""
    return isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.dtype == object)


def _read_part(part: Part, batch: Any) -> Array:
    name, shape = label(part.path), part.space.shape or ()
    try:
        array = as_array(batch)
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


def mask_parts(described: Spaces) -> list[str]:
    """The names of the observation's parts that make up its mask, in the order of the action's own parts."""
    found = [part for part in described.parts if part.path[:1] == (MASK_KEY,)] if described.observes_mask else []
    order = [(MASK_KEY, *path) for path, _ in walk(described.actions.space)]
    places = {
        part.name: (max(place for place, path in enumerate(order) if part.path[: len(path)] == path), part.path)
        for part in found
    }
    return sorted(places, key=places.__getitem__)


def read_masks(described: Spaces, masks: Any, parts: dict[str, Array]) -> Array | None:
    """In shape [batch, action]. A mask that is part of the observation is read from there."""
    count, actions = len(next(iter(parts.values()))), described.actions
    if not count or (masks is None and not described.observes_mask):
        return None
    if masks is None:
        observed = np.concatenate(
            [described.newest_mask(parts[name]).reshape(count, -1) for name in mask_parts(described)], 1
        )
        return actions.read_masks(observed, final=True)
    is_listed = _is_listed(masks)
    given = [as_array(m) if isinstance(m, Tensor) else m for m in masks] if is_listed else as_array(masks)
    if (len(given) if is_listed or np.ndim(given) else 0) != count or np.isscalar(given[0]):
        shape = count, actions.mask_size
        raise UserError(f"Expected a mask for each observation, in shape {shape}, but got {masks!r:.100}.")
    return actions.read_masks(given)
