"""The latest steps of a batch of environments, kept until they have been learned from."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from drl.core.records import Array, Block, Experience, State, TimeStep
from drl.memory.frames import BLOCK_BYTES, as_words, empty_frames


class Rollout:
    """A rollout buffer in shape [time, environment]. Its last row is bootstrapped from, and opens the next rollout.

    Args:
        steps: It is full after so many steps of each environment.
        num_envs: The number of environments.
        observation_shape, dtype: Of one observation, as the network takes it.
        wait_steps: Once full, it waits so many steps at most for the episodes under way to end, so that returns can be
            whole. Episodes that begin meanwhile are left out, since keeping those that end would favour short ones.
        clip_rewards: Stores rewards clipped to ±1.
        device: Where the observations are kept.
    """

    def __init__(
        self,
        steps: int,
        num_envs: int,
        observation_shape: Sequence[int],
        dtype: DTypeLike,
        *,
        wait_steps: int = 0,
        clip_rewards: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        self.steps, self.num_envs = steps, num_envs
        self.row = 0  # the one being written
        self._last_row = steps + wait_steps
        self._clip_rewards = clip_rewards
        self._observations = empty_frames((self._last_row + 1, num_envs, *observation_shape), dtype, device)
        self._words = as_words(self._observations.flatten(0, 1))
        self._columns: dict[str, Array] = {}
        self._rows_per_block = max(1, BLOCK_BYTES // self._observations[0].nbytes)
        self._revision = 0

    @staticmethod
    def bytes_per_step(observation_shape: Sequence[int], dtype: DTypeLike, num_actions: int) -> int:
        """An upper bound: an action takes a mask, itself and two outputs at most, and `prepare` copies them."""
        return math.prod(observation_shape) * np.dtype(dtype).itemsize + 2 * 13 * num_actions + 64

    def observe(self, envs: slice, step: TimeStep, observations: Tensor) -> None:
        """Starts these environments' part of the row."""
        if self._observations.is_cpu:  # NumPy's copy is quicker when small, and leaves the other cores alone
            self._observations.numpy()[self.row, envs] = observations.numpy()
        else:
            self._observations[self.row, envs] = observations
        reward = step.reward.clip(-1, 1) if self._clip_rewards else step.reward
        terminal = step.terminated | step.life_lost
        self.write(envs, mask=step.mask, reward=reward, terminal=terminal, truncated=step.truncated, first=step.first)

    def write(self, envs: slice, **values: Array) -> None:
        """Adds the network's `outputs` and the chosen `action` to the row, and a recurrent network's `state`."""
        for name, value in values.items():
            self._column(name, value.shape[1:], value.dtype)[self.row, envs] = value
        self._revision += 1

    def _column(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if name not in self._columns:
            self._columns[name] = np.zeros((self._last_row + 1, self.num_envs, *shape), dtype)
        return self._columns[name]

    @property
    def may_fill(self) -> bool:
        """Whether the row being written could be the last."""
        return self.row >= self.steps

    @property
    def full(self) -> bool:
        return self.row == self._last_row or (self.may_fill and bool(self._boundaries().any(0).all()))

    def _boundaries(self) -> Array:
        """From row `steps` on: where no episode is under way."""
        rows, columns = slice(self.steps, self.row + 1), self._columns
        return columns["terminal"][rows] | columns["truncated"][rows] | columns["first"][rows]

    def experience(self) -> Experience:
        row, columns = self.row, self._columns
        valid = ~columns["first"][1 : row + 1]
        if row > self.steps:
            valid[self.steps :] &= ~np.logical_or.accumulate(self._boundaries()[:-1])
        truncated = np.ones_like(valid)
        truncated[:-1] = columns["first"][2 : row + 1]
        leaving = (columns[name][:row] for name in ("mask", "action"))
        arriving = (columns[name][1 : row + 1] for name in ("reward", "terminal"))
        outputs, observations = columns["outputs"][: row + 1], self._observations[: row + 1]
        return Experience(outputs, *leaving, *arriving, truncated, valid, observations)  # type: ignore[call-arg]

    @property
    def states(self) -> Array:
        """What a recurrent network remembered as it came to each cell."""
        return self._columns["state"]

    def gather(self, cells: Tensor) -> Tensor:
        """The observations in those cells, which are numbered along each row in turn. It may be captured."""
        return self._words.index_select(0, cells).view(self._observations.dtype).view(-1, *self._observations.shape[2:])

    @property
    def observations(self) -> Tensor:
        return self._observations[: self.row].flatten(0, 1)

    def restart(self) -> None:
        self._observations[0] = self._observations[self.row]
        for column in self._columns.values():
            column[0] = column[self.row]
        self.row = 0

    def state_dict(self) -> State:
        """Of the whole rows. It refers to the live contents: save or load it before writing more."""
        blocks = {}
        for start in range(0, self.row, self._rows_per_block):
            rows = slice(start, min(start + self._rows_per_block, self.row))
            blocks[str(start)] = Block(self._revision, partial(self._read, rows))
        return {"row": self.row, "revision": self._revision, "blocks": blocks}

    def load_state_dict(self, state: State) -> None:
        self.row, self._revision = state["row"], state["revision"]
        for start, block in state["blocks"].items():
            arrays = block.read()
            observations = arrays.pop("observations")
            rows = slice(int(start), int(start) + len(observations))
            self._observations[rows] = torch.from_numpy(observations)
            for name, array in arrays.items():
                self._column(name, array.shape[2:], array.dtype)[rows] = array

    def _read(self, rows: slice) -> dict[str, Array]:
        columns = {name: column[rows] for name, column in self._columns.items()}
        return {"observations": self._observations[rows].numpy(force=True), **columns}
