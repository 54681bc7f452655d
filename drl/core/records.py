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

    Attributes:
        observation: In shape [environment, *frame_shape].
        mask: The actions that are legal from here, in shape [environment, action].
        action: The action that led here, as the environment really took it.
        reward: In the environment's units, and never clipped.
        first: Whether the row opens an episode.
        terminated, truncated: As in Gymnasium.
        life_lost: Ends the learner's episode while the game goes on.
        score: The episode's sum of rewards so far.
        length: The episode's steps so far.
    """

    observation: Array
    mask: Array
    action: Array
    reward: Array
    first: Array
    terminated: Array
    truncated: Array
    life_lost: Array
    score: Array
    length: Array

    @property
    def last(self) -> Array:
        return self.terminated | self.truncated


class Transitions(NamedTuple, Generic[Column]):
    """A batch from a replay, as a named tuple. Its target is `reward + discount * value(next_observation)`.

    Attributes:
        observation, next_observation: In shape [batch, *spaces.shape], and not yet standardised.
        action: Numbers from 0, in shape [batch]. Continuous actions are in shape [batch, dimension], from -1 to 1.
        reward: In the environment's units, discounted and summed over up to n steps, in shape [batch].
        discount: γ to the power of the steps summed, or 0 after a terminal state, in shape [batch].
        mask, next_mask: The legal actions at the two observations, in shape [batch, action].
    """

    observation: Column
    action: Column
    reward: Column
    discount: Column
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
    """A rollout to learn from, as a named tuple. Each field starts with the axes [time, environment].

    A cell stands for the move from one observation to the next. All fields but `observation` are NumPy arrays.

    Attributes:
        outputs: The network's, when it acted. It has one more row of time, for where the last moves led.
        mask: The legal actions, in shape [time, environment, action].
        action: A discrete action's number from 0. A continuous action, or one of several parts, has one more axis.
        reward: In the environment's units, and clipped with `clip_rewards`.
        terminal: Nothing follows this move.
        truncated: What follows this move is not in the rollout, because of a time limit or the last row.
        valid: Whether the move is learned from. It is false for a move from one episode into the next.
        observation: A tensor on the device, in shape [time + 1, environment, *spaces.shape].
    """

    outputs: Array
    mask: Array
    action: Array
    reward: Array
    terminal: Array
    truncated: Array
    valid: Array
    observation: Any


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
