"""The data that the parts hand to each other."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# What `state_dict` returns: nested dicts whose leaves are tensors, arrays, blocks or JSON values.
State: TypeAlias = dict[str, Any]

# Is told how many steps of some work are done, and how many there are in all.
Progress: TypeAlias = Callable[[int, int], None]

Column = TypeVar("Column")


class TimeStep(NamedTuple):
    """What a batch of environments shows after one action each. Every field has a row for each environment.

    An episode's final observation has a row of its own. The next row is `first`: it opens a new episode,
    is no transition, and is neither learned from nor counted as a step.
    """

    observation: Array
    mask: Array  # the actions that are legal from here
    action: Array  # the action that led here, as the environment really took it
    reward: Array  # never clipped
    first: Array
    terminated: Array
    truncated: Array
    life_lost: Array  # ends the learner's episode while the game goes on
    score: Array  # the episode's sum of rewards so far
    length: Array  # the episode's steps so far

    @property
    def last(self) -> Array:
        return self.terminated | self.truncated


class Transitions(NamedTuple, Generic[Column]):
    """A batch to learn from. Its target is `reward + discount * value(next_observation)`."""

    observation: Column
    action: Column
    reward: Column  # discounted and summed over up to n steps
    discount: Column  # γ to the power of the steps summed, or 0 after a terminal state
    next_observation: Column
    next_mask: Column
    mask: Column


class Rows(NamedTuple):
    """Stands for `table[indices].reshape(shape)`, so that the rows can be copied once, to where they are needed."""

    table: Array
    indices: Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype

    def gather(self, out: Array | None = None) -> Array:
        out = np.empty(self.shape, self.dtype) if out is None else out
        # In its default mode, `take` would gather into a buffer of its own first.
        self.table.take(self.indices, 0, out.reshape(-1, *self.table.shape[1:]), mode="clip")
        return out


class Experience(NamedTuple):
    """A rollout to learn from. Each field is [time, environment], with a cell for each move from a row to the next."""

    outputs: Array  # the network's, when it acted. One more row, for where the last moves led.
    mask: Array
    action: Array
    reward: Array
    terminal: Array  # nothing follows this move
    truncated: Array  # what follows it is not in the rollout: a time limit, or the last row
    valid: Array  # whether it is a transition at all, and is to be learned from
    observation: Any  # a tensor on the device, with one more row like `outputs`


class Episode(NamedTuple):
    """A whole episode of training.

    Attributes:
        ended_at_step: The run's count of steps at the episode's last one.
        score: In the environment's own units, and never clipped.
        length: In steps.
        info: A copy of the last step's `info`, with its numbers, text, arrays and containers of those.
    """

    ended_at_step: int
    score: float
    length: int
    info: dict[Any, Any]


class Block(NamedTuple):
    """A piece of a large state, read on demand so that saving and loading never hold a second copy.

    The contents change only when `revision` does, which lets a checkpoint skip what it has already written.
    """

    revision: int
    read: Callable[[], dict[str, Array]]


def any_true(flags: Array) -> bool:
    """`flags.any()`, at a fifth of its cost on the tiny arrays of a training loop."""
    return bool(np.count_nonzero(flags))
