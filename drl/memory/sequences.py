"""A rollout's minibatches for a recurrent network, which learns from each environment's steps in order."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drl.core.records import Array
from drl.runtime import ranks


class Sequences(NamedTuple):
    """One minibatch. The last three fields are those of `drl.nets.Memory`."""

    rows: Array  # the numbers of its valid transitions, counted along each row of the rollout in turn
    weights: Array
    state: Array
    grid: Array
    places: Array


def draw_sequences(
    valid: Array, states: Array, steps: int, epochs: int, minibatches: int, padded: bool, rng: np.random.Generator
) -> Iterator[Sequences]:
    """Each environment's `steps` steps are one sequence, unless there are more minibatches than environments.

    `valid` is [time, environment], and `states` holds what the network remembered as it came to each of those cells.
    A cell that is not valid is the end of an episode. `padded` minibatches are filled up with rows of weight 0.
    """
    num_envs = valid.shape[1]
    length = math.ceil(steps / math.ceil(minibatches / num_envs))
    numbers = np.full((math.ceil(len(valid) / length) * length, num_envs), -1)
    numbers[: len(valid)][valid] = np.arange(np.count_nonzero(valid))
    sequences = np.hstack(np.split(numbers, len(numbers) // length))
    starts = states[: len(valid) : length].reshape(sequences.shape[1], -1)
    used = np.flatnonzero((sequences >= 0).any(0))
    parts = min(minibatches, len(used))
    width = math.ceil(num_envs * math.ceil(steps / length) / minibatches)
    widest = max(ranks.team.gather(math.ceil(len(used) / parts)))  # NCCL needs all ranks to capture the same calls
    while width < widest:  # a rollout that waits for its episodes is longer
        width += math.ceil(width / 4)
    for _ in range(epochs):
        order = rng.permutation(used) if parts > 1 else used
        for part in range(parts):
            chosen = order[part::parts]
            state, grid = np.zeros((width, starts.shape[1]), np.float32), np.full((length, width), -1)
            state[: len(chosen)], grid[:, : len(chosen)] = starts[chosen], sequences[:, chosen]
            count = len(filled := np.flatnonzero(grid >= 0))
            size = grid.size if padded else max(2, count)  # batch normalisation refuses a single row
            places, weights = np.full(size, filled[0]), np.zeros(size, np.float32)
            places[:count], weights[:count] = filled, 1 / count
            rows = grid.flat[places]
            grid.fill(size)
            grid.flat[filled] = np.arange(count)
            yield Sequences(rows, weights, state, grid, places)
