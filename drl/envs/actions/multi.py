"""Several choices at once: MultiDiscrete, MultiBinary, and tuples and dicts of discrete spaces."""

import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary, MultiDiscrete, Tuple

from drl.core.errors import UserError
from drl.core.records import Array, any_true
from drl.envs.actions import nesting
from drl.envs.actions.base import NOT_FLAGS, Actions, Rows

if TYPE_CHECKING:
    from torch import Tensor

    from drl.ops.distributions import Distribution

_EITHER = 2  # in Gymnasium's mask for MultiBinary, where 0 and 1 force that value


class MultiActions(Actions):
    """A row with one number for each part, counted from 0. A policy draws the parts independently.

    A mask has the flags of each part's choices, laid end to end. A binary part has two: off, and on.
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        self.space, self._leaves = space, nesting.leaves(space)
        by_leaf = list(map(nesting.sizes_of, self._leaves))
        self.sizes, self.firsts = np.concatenate(by_leaf), np.concatenate(list(map(nesting.firsts_of, self._leaves)))
        self.shape, self.count = self.sizes.shape, int(self.sizes.sum())
        self.combinations = math.prod(self.sizes.tolist())
        self.starts = self.sizes.cumsum() - self.sizes  # of each part's flags
        self._leaf_ends = np.cumsum(list(map(len, by_leaf))).tolist()
        self._is_nested = isinstance(space, Dict | Tuple)

        # For each flag: its part and its choice; and in Gymnasium's form, its column and the number that forbids it.
        self._parts = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self._choices = np.arange(self.count) - self.starts[self._parts]
        is_binary = np.repeat([isinstance(leaf, MultiBinary) for leaf in self._leaves], list(map(sum, by_leaf)))
        self._columns = np.cumsum(~(is_binary & (self._choices == 1))) - 1
        self._forbidding = (is_binary & (self._choices == 0)).astype(np.int64)
        self._largest = np.where(is_binary, _EITHER, 1)
        self.gymnasium_size = int(self._columns[-1]) + 1

    def distribution(self) -> "Distribution":
        from drl.ops.distributions import MultiCategorical

        return MultiCategorical(self.sizes.tolist())

    def _by_leaf(self, actions: Array) -> list[Array]:
        rows, spans = actions + self.firsts, zip([0, *self._leaf_ends], self._leaf_ends, self._leaves, strict=False)
        return [rows[:, start:end].astype(leaf.dtype).reshape(-1, *leaf.shape) for start, end, leaf in spans]

    def batch_for_env(self, actions: Array) -> Any:
        return nesting.nested(self.space, iter(self._by_leaf(actions)))

    def for_env(self, actions: Array) -> list[Any]:
        if not self._is_nested:
            return list(self._by_leaf(actions)[0])
        return [nesting.nested(self.space, iter(row)) for row in zip(*self._by_leaf(actions), strict=True)]

    def for_export(self, actions: "Tensor") -> "Tensor":
        import torch

        return (actions + torch.tensor(self.firsts)).reshape(-1, *self.space.shape or self.shape)

    def from_env(self, action: Any) -> Array:
        numbers = nesting.flat_action(self.space, action) - self.firsts
        if any_true(numbers % 1):
            raise ValueError("an action holds whole numbers")
        return self.checked(numbers.astype(np.int64)[None])

    def checked(self, actions: Array) -> Array:
        if actions.dtype.kind not in "iu" or any_true((actions < 0) | (actions >= self.sizes)):
            raise ValueError(f"actions must be integers from 0 to {self.sizes - 1}, not {actions}")
        return actions.astype(np.int64)

    def random(self, masks: Array, rng: np.random.Generator) -> Array:
        return self._first_best(masks + rng.random(masks.shape))

    def made_legal(self, actions: Array, masks: Array) -> Array:
        return np.where(np.take_along_axis(masks, self.starts + actions, 1), actions, self._first_best(masks))

    def _first_best(self, scores: Array) -> Array:
        is_best = scores == np.maximum.reduceat(scores, self.starts, 1)[:, self._parts]
        return np.minimum.reduceat(np.where(is_best, self._choices, self.count), self.starts, 1)

    def names(self) -> list[str]:
        return [f"part {part}: {self.firsts[part] + n}" for part, n in zip(self._parts, self._choices, strict=True)]

    def places(self, action: Array) -> list[int]:
        return (self.starts + action).tolist()

    @property
    def layout(self) -> Hashable:
        return "parts", tuple(self.sizes.tolist()), tuple(self.firsts.tolist())

    def with_one_more(self) -> gym.Space[Any]:
        return MultiDiscrete([*self.sizes, 1])

    def flags(self, given: Rows, constant: Callable[[Array], Any] = np.asarray) -> Rows:
        if given.shape[1] == self.count:
            return given != 0
        return given[:, constant(self._columns)] != constant(self._forbidding)

    def _vetted(self, given: Array) -> tuple[Array, Array] | None:
        if given.shape[1] not in (self.count, self.gymnasium_size):
            return None
        if given.shape[1] == self.count:
            is_flag = (given == 0) | (given == 1)
        else:  # True could as well mean "may be on" as Gymnasium's "must be on"
            numbers = given[:, self._columns]
            is_flag = ((numbers == 0) | (numbers == 1) | (numbers == self._largest)) & (given.dtype != bool)
        legal = self.flags(given)
        return legal, is_flag.all(1) & np.logical_or.reduceat(legal, self.starts, 1).all(1)

    def flat_mask(self, mask: Any) -> Array:
        if type(mask) is np.ndarray and mask.ndim == 1 and mask.dtype.kind in "biuf":
            return mask
        try:
            flat = np.concatenate(pieces := nesting.mask_pieces(self.space, mask))
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{self._expected_mask} It is not {mask!r:.100}.") from None
        lengths = list(map(len, pieces))
        if len(flat) == self.count and not np.isin(np.cumsum(lengths), self.starts + self.sizes).all():
            raise UserError(f"{self._expected_mask} This one's arrays have the lengths {lengths!s:.100}.")
        return flat

    def read_mask(self, mask: Any, final: bool = False) -> Array:
        if mask is None:
            return np.ones(self.count, bool)
        given = self.flat_mask(mask)
        if (vetted := self._vetted(given[None])) is None:
            if len(given) == self.combinations:
                return self.read_mask(self._by_parts(given), final)
            raise UserError(
                f"{self._expected_mask} This one has {len(given)}. "
                "A wrapper that changes the actions must give a mask of its own."
            )
        legal, is_sound = vetted[0][0], vetted[1][0]
        if is_sound:
            return legal
        if (has_choice := np.logical_or.reduceat(legal, self.starts)).all() or given.min() < 0:
            raise UserError(self.binary_advice if len(given) < self.count else f"{NOT_FLAGS}, not {mask!r:.100}.")
        if not final:
            raise UserError(
                f"The action mask allows no choice in part {has_choice.argmin()} of {self.space}, counting from 0. "
                "End the episode there, or allow one."
            )
        return legal | ~has_choice[self._parts]

    def _by_parts(self, joint: Array) -> Array:
        """A mask of the combinations, where that says no more than masks of the parts can."""
        table, axes = joint.reshape(self.sizes), range(len(self.sizes))
        parts = [table.max(tuple(other for other in axes if other != axis)) for axis in axes]
        if any_true(joint != (joint != 0)):
            raise UserError(f"{NOT_FLAGS}, not {joint!r:.100}.")
        if math.prod(map(np.count_nonzero, parts)) != np.count_nonzero(joint):
            raise UserError(
                f"This mask forbids combinations of {self.space}, but the policy chooses each part on its own. "
                "Train a new one in an environment that gives such a mask from its reset on."
            )
        return np.concatenate(parts)

    @property
    def _expected_mask(self) -> str:
        return f"A mask for {self.space} has {self.count} flags: one for each choice of each part, in that order."

    @property
    def binary_advice(self) -> str:
        return (
            f"A mask of {self.gymnasium_size} numbers for {self.space} is read as in Gymnasium: 0 forces off, 1 forces "
            "on, and 2 allows either. If your flags say what may be switched on, give 2 * flags."
        )

    def __str__(self) -> str:
        return f"actions in {self.space}"
