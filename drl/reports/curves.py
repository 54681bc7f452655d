"""A group's learning curve: each seed's training scores in even windows, then their mean over seeds."""

from dataclasses import dataclass

import numpy as np

from drl.core.records import Array
from drl.reports.estimates import Estimate, mean_over_seeds, window_means
from drl.reports.groups import Group

AXES = ("steps", "seconds")
_WINDOWS = 50


@dataclass(frozen=True)
class Curve:
    group: Group
    axis: str
    positions: Array  # where each window ends
    by_seed: Array  # [seed, window], NaN before a seed's first episode and after its last
    mean: Estimate

    @property
    def seeds(self) -> Array:
        return np.isfinite(self.by_seed).sum(axis=0)


def learning_curve(group: Group, axis: str) -> Curve:
    episodes = [(getattr(run, axis), run.returns) for run in group.runs]
    furthest = max(positions.max(initial=0) for positions, _ in episodes)
    ends = np.linspace(0, furthest, _WINDOWS + 1)[1:]
    by_seed = np.array([window_means(positions, returns, ends) for positions, returns in episodes])
    return Curve(group, axis, ends, by_seed, mean_over_seeds(by_seed))
