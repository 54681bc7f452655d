"""Taking one member's share out of a vector environment's observations and infos, and finding its masks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from drl.core.errors import UserError
from drl.core.records import Array
from drl.envs.batches.batch import Batch
from drl.envs.spaces import MASK_KEY, Spaces, has_mask_key, has_stacked_masks, newest_mask

_METHOD = "action_masks"


def member_of(batch: Any, index: int) -> Any:
    """Of observations or masks, which are stacked inside their dicts and tuples."""
    if isinstance(batch, Mapping):
        return {key: member_of(part, index) for key, part in batch.items()}
    is_by_part = isinstance(batch, tuple) and not isinstance(batch[0], str)
    return tuple(member_of(part, index) for part in batch) if is_by_part else batch[index]


def info_of(infos: Any, index: int, size: int) -> dict[Any, Any]:
    """`infos["_key"]` says which members have `key`. What is not stacked belongs to all of them."""
    if isinstance(infos, list):
        return infos[index]
    own = {}
    for key, values in infos.items():
        is_presence = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_presence or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            own[key] = info_of(values, index, size)
        elif key == "final_obs":
            own[key] = member_of(values, index)
        else:
            is_stacked = len(values) == size if isinstance(values, list) else np.shape(values)[:1] == (size,)
            own[key] = values[index] if is_stacked else values
    return own


class MaskReader:
    """Each member's mask comes from its info, or else from its observation or an `action_masks` method."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._observed = has_mask_key(batch.vector.single_observation_space)
        self._is_stacked = has_stacked_masks(batch.vector.single_observation_space, batch.vector.single_action_space)
        self._method: Callable[[Array], Any] | None = None
        if batch.has_wrapper_attr(_METHOD):
            self._method = lambda _: _result(batch.get_wrapper_attr(_METHOD))
        elif batch.members_have(_METHOD):
            self._method = self._ask_members

    def _ask_members(self, finished: Array) -> Any:
        if not self._batch.members:
            return list(self._batch.core.call(_METHOD))
        # A method that is written for acting may well fail on a finished game.
        members = zip(self._batch.members, finished.tolist(), strict=True)
        return [None if is_finished else _result(env.get_wrapper_attr(_METHOD)) for env, is_finished in members]

    def given(self, observations: Any, infos: Any, finished: Array) -> Any:
        """An array or a list with each member's mask, as the environment gives it. None if there are no masks."""
        size = self._batch.size
        if isinstance(infos, list):
            listed = [info.get(MASK_KEY) for info in infos]
        elif MASK_KEY not in infos:
            return self._otherwise(observations, finished)
        elif np.all(present := infos.get(f"_{MASK_KEY}", True)):
            return self._by_member(infos[MASK_KEY])
        else:
            listed = [member_of(infos[MASK_KEY], index) if present[index] else None for index in range(size)]
        if all(mask is not None for mask in listed) or (others := self._otherwise(observations, finished)) is None:
            return listed
        return [other if mask is None else mask for mask, other in zip(listed, others, strict=True)]

    def _otherwise(self, observations: Any, finished: Array) -> Any:
        if self._observed:
            return self._by_member(newest_mask(observations[MASK_KEY], self._is_stacked))
        return None if self._method is None else self._by_member(self._method(finished))

    def _by_member(self, masks: Any) -> Any:
        size = self._batch.size
        try:
            is_by_part = isinstance(masks, tuple) and getattr(masks[0], "ndim", 0) > 1 and len(masks[0]) == size
            if is_by_part or isinstance(masks, Mapping):
                return [member_of(masks, index) for index in range(size)]
            if len(masks) == size:
                return masks if isinstance(masks, list | tuple) else np.asarray(masks)
        except (IndexError, TypeError, ValueError):
            pass
        raise UserError(f"{self._batch.name} must give a mask for each of its {size} members, not {masks!r:.100}.")

    def read(self, spaces: Spaces, observations: Any, infos: Any, finished: Array, final: Array) -> Array:
        """In shape [member, action]. The games that are `finished` have terminated, and `final` states have ended."""
        if not spaces.actions.takes_masks or (given := self.given(observations, infos, finished)) is None:
            return np.ones((self._batch.size, spaces.num_actions), bool)
        return spaces.actions.read_masks(given, final)


def _result(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute
