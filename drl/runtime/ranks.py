"""The processes that share one run, as the code that learns sees them.

That code always asks `ranks.team`. Outside the turns of a run that torchrun started, the team is this process alone,
and gives back what it was given.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from drl.core.records import Array

_Value = TypeVar("_Value")
Minibatch: TypeAlias = tuple[Array, ...]  # rows, their weights, which are 0 for padding, and anything else

RELAYED = "Rank 0 raised this error, and sent it to the other ranks."  # a note on their copies


class Launch(NamedTuple):
    """This process's place among all those that torchrun started, and among those on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def launch() -> Launch:
    """Other launchers set RANK too, also for jobs that have nothing to do with each other."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Launch()
    return Launch(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


class Team:
    """Every rank must make the same calls in the same order. Each gets the same result, to the last bit."""

    size = 1

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's value, in the order of the ranks. It is for the host, and cannot be captured."""
        return [value]

    def join(self, rows: Array) -> Array:
        """The rows of all ranks, in one array."""
        return np.concatenate(self.gather(rows))

    def match_minibatches(self, minibatches: Iterator[Minibatch]) -> Iterator[Minibatch]:
        """The same number on every rank, weighted so that the mean gradient is that of the joined minibatches."""
        return minibatches

    def match_gradients(self, parameters: list[Tensor]) -> None:
        """Gives a `grad` of zeros to each parameter that only other ranks' losses have used."""

    def average(self, gradients: list[Tensor]) -> None:
        """Replaces each by its mean over the ranks. It may be captured."""

    def pool(self, count: int, mean: Tensor, variance: Tensor) -> tuple[int | Tensor, Tensor, Tensor]:
        """From the moments of each rank's `count` samples, those of all the samples. It may be captured."""
        return count, mean, variance


team = Team()


@contextmanager
def learning_with(others: Team) -> Iterator[None]:
    """Makes them the `team` for a while. Evaluations and callbacks run on one rank, and so outside this."""
    global team
    before, team = team, others
    try:
        yield
    finally:
        team = before
