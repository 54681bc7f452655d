"""Discounted sums of rewards."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from drl.core.records import Array


def n_step_return(rewards: Array, terminal: Array, first: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Sums windows of shape [n, batch], which hold the n rows that follow each starting state.

    A `terminal` row ends its sum, and nothing is bootstrapped. A `first` row belongs to another episode, so
    the sum ends before it and does bootstrap: that is what a time limit looks like.

    Returns the sums, the discounts for the bootstrapped values, and the number of rows in each sum.
    """
    blocked = first.copy()
    blocked[1:] |= terminal[:-1]
    included = ~np.logical_or.accumulate(blocked)
    steps = included.sum(0)
    powers = gamma ** np.arange(len(rewards) + 1)
    sums = (powers[:-1, None] * (rewards * included)).sum(0)
    discounts = powers[steps] * ~(terminal & included).any(0)
    return sums.astype(np.float32), discounts.astype(np.float32), steps


def discounted_returns(rewards: Sequence[float], gamma: float, beyond: float) -> list[float]:
    """The return from each step of one episode. `beyond` is the value of the state after the last."""
    backwards = accumulate(reversed(rewards), lambda later, reward: reward + gamma * later, initial=beyond)
    return list(backwards)[:0:-1]
