"""Discounted sums of rewards."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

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


def discounted_sums(terms: Iterable[Any], factors: Iterable[Any], total: Any) -> list[Any]:
    """Each term plus its factor times the sum before it, which is `total` at first. Of numbers, or of arrays."""
    return [total := term + factor * total for term, factor in zip(terms, factors, strict=False)]


def discounted_returns(rewards: Sequence[float], gamma: float, beyond: float) -> list[float]:
    """The return from each step of one episode. `beyond` is the value of the state after the last."""
    return discounted_sums(reversed(rewards), repeat(gamma), beyond)[::-1]


def lambda_returns(
    rewards: Array, next_values: Array, terminal: Array, cut: Array, gamma: float, trace_decay: float
) -> Array:
    """For moves in shape [time, batch]. Less the values they are GAE, and over max Q they are Q(λ)'s targets.

    Nothing is bootstrapped after a `terminal` move. After one that is `cut`, as the last must be, the value is.
    """
    discounts = gamma * ~terminal
    traced = discounts * (trace_decay * ~cut)
    terms = rewards + (discounts - traced) * next_values
    return np.array(discounted_sums(terms[::-1], traced[::-1], 0.0)[::-1], np.float32)
