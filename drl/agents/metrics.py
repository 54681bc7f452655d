"""What an agent measures while it learns."""

import json
import math

import numpy as np
import torch
from torch import Tensor

from drl.core.errors import NumericalError, UserError
from drl.core.records import Array, State

LOGGED = "logged:"  # before the names that `add_mean` was given, which keeps them apart from the built-in ones
_MOST_METRICS = 256


class Metrics:
    """Sums that stay on the device until they are read. Give `names` in the order in which a NaN spreads."""

    def __init__(self, names: tuple[str, ...], device: torch.device) -> None:
        self._rows = {name: row for row, name in enumerate(names)}
        # All the room exists from the start, so that a first call runs the same operators as later ones.
        self._sums = torch.zeros(_MOST_METRICS, dtype=torch.float32, device=device)
        self._counts = torch.zeros_like(self._sums)
        self._named_rows = slice(len(names))

    def add(self, values: Tensor) -> None:
        """One value for each of `names`."""
        self._sums[self._named_rows].add_(values)
        self._counts[self._named_rows].add_(1)

    def add_mean(self, name: str, values: Tensor | Array | float) -> None:
        if LOGGED + name not in self._rows and len(self._rows) == _MOST_METRICS:
            raise UserError(f"An agent can log {_MOST_METRICS} different names, and {name!r} is one more.")
        row = self._rows.setdefault(LOGGED + name, len(self._rows))
        mean = values.detach().float().mean() if isinstance(values, Tensor) else float(np.mean(values))
        self._sums[row].add_(mean)
        self._counts[row].add_(1)

    def take(self) -> dict[str, float]:
        """Means since the last call, of the names that had a value. This waits for the device."""
        sums, counts = self._sums.tolist(), self._counts.tolist()
        self._sums.zero_()
        self._counts.zero_()
        for name, row in self._rows.items():
            # A user's number, such as the mean of an empty selection, may be NaN in a sound run.
            if not math.isfinite(total := sums[row]) and not name.startswith(LOGGED):
                raise NumericalError(f"train/{name} is {total}; try a new run with a lower optimizer.learning_rate")
        return {name: sums[row] / counts[row] for name, row in self._rows.items() if counts[row]}

    def state_dict(self) -> State:
        return {"rows": json.dumps(self._rows), "sums": self._sums.clone(), "counts": self._counts.clone()}

    def load_state_dict(self, state: State) -> None:
        self._rows = json.loads(state["rows"])
        self._sums.copy_(state["sums"])
        self._counts.copy_(state["counts"])
