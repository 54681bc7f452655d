"""What every kind of action space tells the rest of drl."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np

from drl.core.errors import UserError
from drl.core.records import Array, any_true

if TYPE_CHECKING:  # they need PyTorch, which `drl list` does not wait for
    from torch import Tensor

    from drl.ops.distributions import Distribution

Rows = TypeVar("Rows", Array, "Tensor")

NOT_FLAGS = "An action mask holds True or 1 for a legal action and False or 0 for the rest"


class Actions(ABC):
    """An action space. It owns the distribution that a policy draws from, the masks, and how actions are stored.

    Attributes:
        space: Gymnasium's.
        count: The flags in a mask. There is one for each discrete choice, or each continuous dimension.
        shape: Of one action inside the trainers.
        dtype: Of actions, as networks give and take them.
        stored_dtype: Of actions in a replay or a checkpoint.
        takes_masks: Whether an environment can forbid some of them.
        family: The recipe file that suits these actions, whatever the observations are.
    """

    space: gym.Space[Any]
    count: int
    shape: tuple[int, ...]
    dtype: ClassVar[type[np.generic]] = np.int64
    stored_dtype: ClassVar[type[np.generic]] = np.int32
    takes_masks: ClassVar[bool] = True
    family: ClassVar[str | None] = None

    @abstractmethod
    def distribution(self) -> "Distribution":
        """What a policy gradient draws these actions from."""

    @abstractmethod
    def batch_for_env(self, actions: Array) -> Any:
        """A batch, as a Gymnasium vector environment takes it."""

    @abstractmethod
    def for_env(self, actions: Array) -> list[Any]:
        """Each action of a batch, as one environment takes it."""

    @abstractmethod
    def for_export(self, actions: "Tensor") -> "Tensor":
        """`batch_for_env` as one tensor, in operators that an exported graph can hold."""

    @abstractmethod
    def from_env(self, action: Any) -> Array:
        """The inverse of `for_env`, as a batch of one. It raises `ValueError` or `TypeError` for what does not fit."""

    @abstractmethod
    def checked(self, actions: Array) -> Array:
        """A copy of a batch in `dtype`. It raises if an action is not in the space."""

    @abstractmethod
    def random(self, masks: Array, rng: np.random.Generator) -> Array:
        """A random legal action for each row of `masks`."""

    @abstractmethod
    def made_legal(self, actions: Array, masks: Array) -> Array:
        """With the first legal choice in place of each that `masks` forbids."""

    @abstractmethod
    def names(self) -> list[str]:
        """One for each flag of a mask."""

    @abstractmethod
    def places(self, action: Array) -> list[int]:
        """The flags of a mask that stand for one action's choices."""

    @property
    @abstractmethod
    def layout(self) -> Hashable:
        """Equal for two spaces in which a network's outputs can mean the same."""

    @abstractmethod
    def with_one_more(self) -> gym.Space[Any]:
        """A space of this kind with a larger `count`. It shows which of a network's layers depend on the actions."""

    @property
    def mask_size(self) -> int:
        """The flags in a mask as the environment gives it."""
        return self.count

    def flat_mask(self, mask: Any) -> Array:
        """The numbers of a mask in any of its forms, in one array."""
        try:
            return np.asarray(mask)
        except ValueError as error:
            raise UserError(f"An action mask is one flat list of {self.count} flags, not {mask!r:.100}.") from error

    def flags(self, given: Rows, constant: Callable[[Array], Any] = np.asarray) -> Rows:
        """A batch of flat masks as booleans, unchecked. For tensors, `constant` makes a tensor of an array."""
        return given != 0

    def _vetted(self, given: Array) -> tuple[Array, Array] | None:
        """`flags`, and which of the masks are sound. None if they have another length."""
        if given.shape[1] != self.count:
            return None
        legal = given != 0
        return legal, (given == legal).all(1) & legal.any(1)

    def read_masks(self, masks: Any, final: Array | bool = False) -> Array:
        """`read_mask` for each of a batch, in shape [batch, count]."""
        is_table = isinstance(masks, np.ndarray) and masks.ndim == 2 and masks.dtype.kind in "biuf"
        vetted = self._vetted(masks) if is_table else None
        legal, is_sound = vetted or (np.ones((len(masks), self.count), bool), np.zeros(len(masks), bool))
        for row in np.flatnonzero(~is_sound):
            legal[row] = self.read_mask(masks[row], final if isinstance(final, bool) else final[row])
        return legal

    def read_mask(self, mask: Any, final: bool = False) -> Array:
        """An environment's action mask as `count` booleans.

        `None` allows every action. So does a mask that allows none, if it is of an episode's `final` state.
        """
        if mask is None:
            return np.ones(self.count, bool)
        given = mask if type(mask) is np.ndarray else self.flat_mask(mask)
        legal = given.astype(bool)
        if final and not np.count_nonzero(legal):
            return np.ones(self.count, bool)
        if legal.shape != (self.count,):
            raise UserError(
                f"Expected an action mask of shape ({self.count},), but got {legal.shape}. "
                "A wrapper that changes the actions must give a mask of its own."
            )
        if given.tobytes() != legal.tobytes() and any_true(given != legal):  # the first test is the quicker
            raise UserError(f"{NOT_FLAGS}, not {mask!r:.100}.")
        if not np.count_nonzero(legal):
            raise UserError("The action mask allows no action. End the episode there, or allow one.")
        return legal


def finite_numbers(given: Any) -> Array:
    """From numbers, an array or a tensor."""
    numbers = np.asarray(given.numpy(force=True) if hasattr(given, "requires_grad") else given)
    if numbers.dtype.kind not in "biuf" or not np.isfinite(numbers).all():
        raise ValueError("an action holds finite numbers")
    return numbers
