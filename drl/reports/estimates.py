"""The statistics of a report: arrays in, arrays out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit  # Student's t quantile, without the second that scipy.stats takes to import

from drl.core.records import Array

CONFIDENCE = 0.95
_RESAMPLES = 2000


class Estimate(NamedTuple):
    """The interval's ends are NaN where one seed gives none."""

    value: Array
    low: Array
    high: Array


def mean_over_seeds(samples: Array) -> Estimate:
    """Along the first axis, with Student's t interval. NaN marks a seed that has no value there."""
    seeds = np.isfinite(samples).sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(samples, axis=0) / seeds
        variance = np.nansum((samples - mean) ** 2, axis=0) / (seeds - 1)
        margin = stdtrit(seeds - 1, (1 + CONFIDENCE) / 2) * np.sqrt(variance / seeds)
    return Estimate(mean, mean - margin, mean + margin)


def window_means(positions: Array, values: Array, ends: Array) -> Array:
    """The mean value in each window up to one of `ends`. Empty windows are interpolated, but not extrapolated."""
    windows = np.searchsorted(ends, positions)
    counts, sums = (np.bincount(windows, weights, len(ends)) for weights in (None, values))
    if not (filled := counts > 0).any():
        return np.full(len(ends), np.nan)
    return np.interp(ends, ends[filled], sums[filled] / counts[filled], left=np.nan, right=np.nan)


def interquartile_mean(scores: Array) -> Array:
    """Of [..., game, seed]: the mean of all runs but the best and the worst quarter, rounded down."""
    ranked = np.sort(scores.reshape(*scores.shape[:-2], -1))
    runs = ranked.shape[-1]
    return ranked[..., runs // 4 : runs - runs // 4].mean(axis=-1)


def median_game(scores: Array) -> Array:
    return np.median(scores.mean(axis=-1), axis=-1)


def mean_game(scores: Array) -> Array:
    return scores.mean(axis=(-2, -1))


def stratified_bootstrap(statistic: Callable[[Array], Array], scores: Array) -> Estimate:
    """A percentile interval for [game, seed] scores. Seeds are redrawn within each game, and games never are."""
    games, seeds = scores.shape
    draws = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, games, seeds))
    redrawn = statistic(np.take_along_axis(scores[None], draws, axis=-1))
    low, high = np.quantile(redrawn, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]) if seeds > 1 else np.full(2, np.nan)
    return Estimate(statistic(scores), low, high)
