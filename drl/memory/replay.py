"""A replay buffer that stores each frame once, and builds stacks and n-step returns when it is sampled."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from drl.core.records import Array, Block, Rows, State, TimeStep, Transitions, any_true
from drl.memory.frames import BLOCK_BYTES, as_words, empty_frames
from drl.memory.priorities import Priorities
from drl.ops.returns import n_step_return

_MAX_REDRAWS = 100


class Replay:
    """A replay buffer that stores each frame once, and builds frame stacks and n-step returns when it is sampled.

    It is a ring of rows, one for each observation. The environments add theirs in a fixed order, all at once or a
    group at a time, so an environment's next row is always `num_envs` further on.

    Args:
        capacity: In rows, over all environments. It is rounded down to a multiple of `num_envs`.
        frame_shape, dtype: Of what one step gives, such as bytes in shape [1, 84, 84].
        num_actions: The width of an action mask.
        action_shape, action_dtype: Of one stored action. Whole numbers are sampled as int64.
        num_envs: The number of environments.
        stack: The frames in an observation, joined along their first axis.
        n_step: The most rewards that a transition sums.
        gamma: The discount factor for each step.
        clip_rewards: Stores rewards clipped to ±1.
        priorities: A `Priorities` of the same capacity, for prioritised replay. By default sampling is uniform.
        device: Where the frames live. The few bytes that go with each stay on the host, where drawing a batch is cheap
            and overlaps with the emulators. So `sample_indices` and `describe` run on the host, and `gather` here.
        rng: Draws the samples.
    """

    def __init__(
        self,
        capacity: int,
        frame_shape: Sequence[int],
        dtype: DTypeLike,
        num_actions: int,
        *,
        action_shape: Sequence[int] = (),
        action_dtype: DTypeLike = np.int32,
        num_envs: int = 1,
        stack: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        clip_rewards: bool = False,
        priorities: Priorities | None = None,
        device: torch.device | str = "cpu",
        rng: np.random.Generator | None = None,
    ) -> None:
        if capacity < (smallest := self.smallest_capacity(num_envs, stack, n_step)):
            raise ValueError(f"a capacity of {capacity} is too small: these settings need {smallest}")
        self.capacity = capacity - capacity % num_envs
        self.device = torch.device(device)
        self.written = 0
        self.priorities = priorities
        self._ranked = range(0)  # the starts that have priorities, numbered as they were written
        self._num_envs, self._stack, self._n_step = num_envs, stack, n_step
        self._gamma, self._clip_rewards = gamma, clip_rewards
        self.rng = rng or np.random.default_rng()
        self._ahead = np.arange(1, n_step + 1)[:, None] * num_envs
        self._next_age = np.minimum(np.arange(1, stack + 2), stack).astype(np.int16)
        self._behind = np.arange(stack - 1, -1, -1)

        self._frames = empty_frames((self.capacity, *frame_shape), dtype, device)
        self._host_frames = self._frames.numpy() if self._frames.is_cpu else None
        self._stack_shape = (-1, stack * frame_shape[0], *frame_shape[1:])
        self._words = as_words(self._frames)
        self._columns = _columns(self.capacity, num_actions, action_shape, action_dtype)
        self._sampled_action_dtype = action_dtype if np.issubdtype(action_dtype, np.floating) else np.int64
        self.row_bytes = self.bytes_per_step(frame_shape, dtype, num_actions, action_shape, action_dtype)
        self._rows_per_block = max(1, BLOCK_BYTES // self.row_bytes)

    @staticmethod
    def smallest_capacity(num_envs: int, stack: int, n_step: int) -> int:
        """Room for a stack, the rows summed after it, and one to spare: of two rows, one starts a transition."""
        return num_envs * (stack + n_step + 1)

    @staticmethod
    def bytes_per_step(
        frame_shape: Sequence[int],
        dtype: DTypeLike,
        num_actions: int,
        action_shape: Sequence[int] = (),
        action_dtype: DTypeLike = np.int32,
    ) -> int:
        columns = _columns(1, num_actions, action_shape, action_dtype).values()
        return math.prod(frame_shape) * np.dtype(dtype).itemsize + sum(column.nbytes for column in columns)

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    @property
    def ready(self) -> bool:
        """Whether there is anything to sample yet."""
        return self.written >= (self._n_step + 2) * self._num_envs

    def add(self, step: TimeStep, frames: Tensor | None = None) -> tuple[Array, Array]:
        """Stores the next environments' rows. Returns the rewards and the terminal flags as they were stored.

        Args:
            step: A `TimeStep` of all the environments, or of the next group of them.
            frames: The step's observations, if those are on a GPU already.
        """
        start, count = self.written % self.capacity, len(step.first)
        if start % self._num_envs + count > self._num_envs:
            raise ValueError(f"each of the {self._num_envs} environments must add one row before any adds two")
        rows, columns = slice(start, start + count), self._columns
        previous = (start - self._num_envs) % self.capacity
        if self._host_frames is not None:  # NumPy's copy uses one thread, and leaves the other cores to the emulators
            self._host_frames[rows] = step.observation
        else:
            self._frames[rows] = torch.from_numpy(step.observation) if frames is None else frames
        columns["mask"][rows] = step.mask
        columns["action"][rows] = step.action
        columns["reward"][rows] = step.reward.clip(-1, 1) if self._clip_rewards else step.reward
        columns["terminal"][rows] = step.terminated | step.life_lost
        if self.written >= self._num_envs:  # the very first rows have nothing before them, and keep age 0
            columns["age"][rows] = self._next_age.take(columns["age"][previous : previous + count])
            columns["age"][rows][step.first] = 0
        self.written += count
        return columns["reward"][rows], columns["terminal"][rows]

    def sample(self, count: int) -> Transitions[Tensor]:
        """Returns `count` random `Transitions`, as tensors on the replay's device."""
        return self.gather(
            Transitions(*(torch.from_numpy(x).to(self.device) for x in self.describe(self.sample_indices(count))))
        )

    def describe(self, starts: Array) -> Transitions[Array]:
        """The transitions from those rows, with the row numbers of each stack in place of its frames."""
        columns, starts = self._columns, starts % self.capacity
        window = (starts + self._ahead) % self.capacity
        first = columns["age"][window] == 0
        reward, discount, steps = n_step_return(
            columns["reward"][window], columns["terminal"][window], first, self._gamma
        )
        ends = (starts + steps * self._num_envs) % self.capacity
        action = columns["action"].take(window[0], axis=0).astype(self._sampled_action_dtype)
        masks = columns["mask"].take(ends, axis=0), columns["mask"].take(starts, axis=0)
        return Transitions(self._stack_rows(starts), action, reward, discount, self._stack_rows(ends), *masks)

    def previous_actions(self, starts: Array) -> Array:
        """The actions that led to those rows. At the start of an episode it is the one that was ignored."""
        return self._columns["action"][starts % self.capacity].astype(self._sampled_action_dtype)

    def gather(self, drawn: Transitions[Tensor]) -> Transitions[Tensor]:
        """Swaps row numbers for frames. It may be captured, and must run before the next `add`."""

        def stacks(rows: Tensor) -> Tensor:
            return self._words.index_select(0, rows).view(self._frames.dtype).view(self._stack_shape)

        return drawn._replace(observation=stacks(drawn.observation), next_observation=stacks(drawn.next_observation))

    def on_host(self, drawn: Transitions[Array]) -> Transitions[Array | Rows]:
        """`gather`, for a replay in host memory that feeds a GPU. The frames are copied when they are staged."""
        frames, shape = self._frames.numpy(), (len(drawn.action), *self._stack_shape[1:])
        return Transitions[Array | Rows](*drawn)._replace(
            observation=Rows(frames, drawn.observation, shape),
            next_observation=Rows(frames, drawn.next_observation, shape),
        )

    def sample_indices(self, count: int) -> Array:
        """Rows that start transitions, numbered as they were written: uniformly, or by their priorities."""
        if not self.ready:
            raise ValueError(f"too little to sample: add {self._n_step + 2} rows for each environment first")
        overwritten = self.written - self.capacity
        oldest = overwritten + (self._stack - 1) * self._num_envs if overwritten > 0 else 0
        newest = self.written - self._n_step * self._num_envs
        if self.priorities:
            self._rank(self.priorities, range(oldest, newest))
            return oldest + (self.priorities.draw(count, self.rng) - oldest) % self.capacity
        starts = self.rng.integers(oldest, newest, count)
        for _ in range(_MAX_REDRAWS):  # as a rule at most every other row is final, so this soon ends
            if not any_true(final := self._is_final(starts)):
                return starts
            starts[final] = self.rng.integers(oldest, newest, np.count_nonzero(final))
        # Nearly all members of a vector environment are idle, as they wait for a reset.
        if not len(usable := oldest + np.flatnonzero(~self._is_final(np.arange(oldest, newest)))):
            raise ValueError("nothing to sample: every row is marked as the first of an episode")
        return self.rng.choice(usable, count)

    def reprioritise(self, starts: Array, errors: Array) -> None:
        """Those that have left the replay since they were chosen are passed over."""
        assert self.priorities is not None
        kept = starts >= self._ranked.start
        self.priorities.update(starts[kept] % self.capacity, errors[kept])

    def _rank(self, priorities: Priorities, usable: range) -> None:
        ranked, self._ranked = self._ranked, usable
        if len(gone := np.arange(ranked.start, min(ranked.stop, usable.start))):
            priorities.remove(gone % self.capacity)
        if len(new := np.arange(max(ranked.stop, usable.start), usable.stop)):
            priorities.admit(new[~self._is_final(new)] % self.capacity)

    def _is_final(self, rows: Array) -> Array:
        """An episode's final observation starts no transition."""
        return self._columns["age"][(rows + self._num_envs) % self.capacity] == 0

    def _stack_rows(self, rows: Array) -> Array:
        if self._stack == 1:
            return rows
        steps_back = np.minimum(self._behind, self._columns["age"][rows][:, None])
        return ((rows[:, None] - steps_back * self._num_envs) % self.capacity).ravel()

    def state_dict(self) -> State:
        """Like a module's, it refers to the live contents: save or load it before adding more."""
        blocks = {}
        cursor = self.written % self.capacity
        for start in range(0, len(self), self._rows_per_block):
            stop = min(start + self._rows_per_block, len(self))
            rows_added_since = 0 if start < cursor <= stop else (cursor - stop) % self.capacity
            blocks[str(start)] = Block(self.written - rows_added_since, partial(self._read, slice(start, stop)))
        state = {"written": self.written, "rng": self.rng.bit_generator.state, "blocks": blocks}
        if self.priorities:
            state |= {"priorities": self.priorities.state_dict(), "ranked": [self._ranked.start, self._ranked.stop]}
        return state

    def load_state_dict(self, state: State) -> None:
        self.written = state["written"]
        self.rng.bit_generator.state = state["rng"]
        if self.priorities:
            self.priorities.load_state_dict(state["priorities"])
            self._ranked = range(*state["ranked"])
        for start, block in state["blocks"].items():
            arrays = block.read()
            rows = slice(int(start), int(start) + len(arrays["frames"]))
            self._frames[rows] = torch.from_numpy(arrays["frames"])
            for name, column in self._columns.items():
                column[rows] = arrays[name]

    def _read(self, rows: slice) -> dict[str, Array]:
        columns = {name: column[rows] for name, column in self._columns.items()}
        return {"frames": self._frames[rows].numpy(force=True), **columns}


def _columns(rows: int, num_actions: int, action_shape: Sequence[int], action_dtype: DTypeLike) -> dict[str, Array]:
    return {
        "mask": np.zeros((rows, num_actions), bool),
        # The next three describe the step that led to the row.
        "action": np.zeros((rows, *action_shape), action_dtype),
        "reward": np.zeros(rows, np.float32),
        "terminal": np.zeros(rows, bool),
        # Steps since the episode began, counted no further than the stack's depth.
        "age": np.zeros(rows, np.int16),
    }
