"""Drawing a replay's rows in proportion to their errors (Schaul et al., 2016)."""

import numpy as np

from drl.core.records import Array, State

LOWEST_ERROR, HIGHEST_ERROR = 1e-4, 1e4  # errors beyond these are clamped

# A wide tree has few levels, and NumPy's cost is per level.
_BRANCHES = 32


class Priorities:
    """A tree of sums over the rows. They are integers, so no rounding can ever pick a row that has none."""

    def __init__(self, capacity: int, exponent: float = 0.5) -> None:
        self._exponent = exponent
        self._unit = 2.0**62 / (capacity * HIGHEST_ERROR**exponent)
        self._highest = int(self._unit)  # of any row so far. It starts as that of an error of 1.
        self._levels: list[Array] = []  # the rows first, and the top's few sums last
        while not self._levels or capacity > 1:
            capacity = -(-capacity // _BRANCHES)
            self._levels.append(np.zeros((capacity, _BRANCHES), np.int64))

    def admit(self, rows: Array) -> None:
        """New rows get the highest priority so far, so that each is soon learned from."""
        self._set(rows, self._highest)

    def remove(self, rows: Array) -> None:
        self._set(rows, 0)

    def update(self, rows: Array, errors: Array) -> None:
        clamped = np.fmax(np.fmin(errors.astype(float), HIGHEST_ERROR), LOWEST_ERROR)  # these two drop a NaN
        priorities = np.ceil(clamped**self._exponent * self._unit).astype(np.int64)
        self._highest = int(priorities.max(initial=self._highest))
        self._set(rows, priorities)

    def _set(self, nodes: Array, values: Array | int) -> None:
        for level in self._levels:
            level.put(nodes, values)
            nodes = nodes // _BRANCHES
            values = level.take(nodes, axis=0).sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        if not (total := self._levels[-1].sum()):
            raise ValueError("nothing to sample: no row has a priority")
        remaining, nodes, draws = rng.integers(total, size=count), np.zeros(count, np.int64), np.arange(count)
        for level in reversed(self._levels):
            children = level.take(nodes, axis=0)
            ends = children.cumsum(1)
            branches = (ends > remaining[:, None]).argmax(1)
            remaining -= ends[draws, branches] - children[draws, branches]
            nodes = nodes * _BRANCHES + branches
        return nodes

    def weights(self, rows: Array, exponent: float) -> Array:
        """Importance weights for [batch, sample] rows. The largest in each batch is 1."""
        priorities = self._levels[0].take(rows)
        return ((priorities.min(-1, keepdims=True) / priorities) ** exponent).astype(np.float32)

    def state_dict(self) -> State:
        return {"rows": self._levels[0], "highest": self._highest}

    def load_state_dict(self, state: State) -> None:
        self._highest, self._levels[0][:] = state["highest"], state["rows"]
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            level.ravel()[: len(below)] = below.sum(1)
