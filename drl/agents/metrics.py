"""What an agent measures while it learns."""

import math

import torch
from torch import Tensor

from drl.core.errors import NumericalError


class Metrics:
    """Sums that stay on the device until they are read. Name them in the order in which a NaN spreads."""

    def __init__(self, names: tuple[str, ...], device: torch.device) -> None:
        self._names = names
        self._sums = torch.zeros(len(names), dtype=torch.float32, device=device)
        self._count = torch.zeros((), dtype=torch.float32, device=device)

    def add(self, values: Tensor) -> None:
        self._sums.add_(values)
        self._count.add_(1)

    def take(self) -> dict[str, float]:
        """Means since the last call, or nothing if there was no update. This waits for the device."""
        count, sums = self._count.item(), self._sums.tolist()
        self._count.zero_()
        self._sums.zero_()
        for name, total in zip(self._names, sums, strict=True):
            if not math.isfinite(total):
                raise NumericalError(f"train/{name} is {total}; try a new run with a lower optimizer.learning_rate")
        return {name: total / count for name, total in zip(self._names, sums, strict=True) if count}
