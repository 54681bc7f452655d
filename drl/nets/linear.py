"""Values that are linear in sparse features, in plain Python.

Classic agents learn from one transition at a time. A tensor operation would cost more than their whole step.
"""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from drl.core.records import State

# The (index, value) of each feature that is not zero. A table is the case of one index, with value 1.
Features: TypeAlias = Sequence[tuple[int, float]]


class LinearValues:
    """`outputs` values for each observation: one for each action, or a single v."""

    def __init__(self, num_features: int, outputs: int, initial_weight: float = 0.0) -> None:
        self.outputs = outputs
        self.weights = array("d", [initial_weight]) * (num_features * outputs)
        self.table = np.frombuffer(self.weights).reshape(num_features, outputs)  # the same memory

    def values(self, features: Features, outputs: Sequence[int]) -> list[float]:
        weights, width = self.weights, self.outputs
        totals = []
        for output in outputs:
            total = 0.0
            for index, value in features:
                total += weights[index * width + output] * value
            totals.append(total)
        return totals

    def state_dict(self) -> State:
        return {"weights": self.table}

    def load_state_dict(self, state: State) -> None:
        self.table[:] = state["weights"]
