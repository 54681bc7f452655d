"""Several choices at once, taken as one choice among their combinations."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from drl.core.records import Array
from drl.envs.actions.base import Rows
from drl.envs.actions.discrete import DiscreteActions
from drl.envs.actions.multi import MultiActions

if TYPE_CHECKING:
    from torch import Tensor


class JointActions(DiscreteActions):
    """The combinations of `parts`, numbered from 0. The last part changes fastest.

    With `has_joint_masks` the environment's masks have a flag for each combination, and not for each part's choices.
    """

    def __init__(self, parts: MultiActions, has_joint_masks: bool = False) -> None:
        super().__init__(Discrete(parts.combinations))
        self.space, self.parts, self.has_joint_masks = parts.space, parts, has_joint_masks
        self._strides = parts.combinations // parts.sizes.cumprod()
        self._table = np.arange(self.count)[:, None] // self._strides % parts.sizes

    @property
    def mask_size(self) -> int:
        return self.count if self.has_joint_masks else self.parts.count

    def batch_for_env(self, actions: Array) -> Any:
        return self.parts.batch_for_env(self._table[actions])

    def for_env(self, actions: Array) -> list[Any]:
        return self.parts.for_env(self._table[actions])

    def one_for_env(self, action: int) -> Any:
        return self.parts.for_env(self._table[action : action + 1])[0]

    def for_export(self, actions: "Tensor") -> "Tensor":
        import torch

        return self.parts.for_export(torch.tensor(self._table)[actions])

    def from_env(self, action: Any) -> Array:
        return self.parts.from_env(action) @ self._strides

    def names(self) -> list[str]:
        return [" ".join(map(str, row)) for row in (self._table + self.parts.firsts).tolist()]

    @property
    def layout(self) -> Hashable:
        return "combinations", self.parts.layout

    def _is_joint(self, width: int) -> bool:
        return width == self.count != self.parts.count

    def flat_mask(self, mask: Any) -> Array:
        return self.parts.flat_mask(mask)

    def flags(self, given: Rows, constant: Callable[[Array], Any] = np.asarray) -> Rows:
        if self._is_joint(given.shape[1]):
            return given != 0
        by_part: Any = self.parts.flags(given, constant)
        return by_part[:, constant(self.parts.starts + self._table)].all(2)

    def _vetted(self, given: Array) -> tuple[Array, Array] | None:
        if self._is_joint(given.shape[1]):
            return super()._vetted(given)
        vetted = self.parts._vetted(given)
        return vetted and (self.flags(given), vetted[1])

    def read_mask(self, mask: Any, final: bool = False) -> Array:
        if mask is None or self._is_joint(len(mask := self.flat_mask(mask))):
            return super().read_mask(mask, final)
        return np.asarray(self.parts.read_mask(mask, final)[self.parts.starts + self._table].all(1))

    def __str__(self) -> str:
        return str(self.parts)
