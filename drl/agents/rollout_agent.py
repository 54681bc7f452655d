"""What the rollout loop needs from an agent."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from drl.agents.metrics import Metrics
from drl.core.records import Array, Experience, State
from drl.nets import Optimizer


class RolloutAgent(ABC):
    """`assess` and `update` touch only tensors, so they may be captured. The other methods run on the host."""

    network: nn.Module

    def __init__(self, optimizer: Optimizer, metrics: tuple[str, ...]) -> None:
        self.optimizer = optimizer
        self.device = optimizer.parameters[0].device
        self._metrics = Metrics(metrics, self.device)

    @torch.no_grad()
    def assess(self, observations: Tensor, mask: Tensor) -> Tensor:
        """The network's outputs, a row for each observation. The rollout keeps them for `prepare`."""
        return self.network(observations, mask)

    @abstractmethod
    def choose(self, outputs: Array, mask: Array, step: int, rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def prepare(self, experience: Experience) -> list[Array]:
        """The columns that `update` takes, each with a row for each transition."""

    @abstractmethod
    def update(self, observations: Tensor, weights: Tensor, *columns: Tensor) -> None:
        """One gradient step on the weighted sum of the rows' losses."""

    def conclude(self, observations: Tensor) -> None:  # noqa: B027 (most agents need nothing)
        """Sees a rollout's observations, after its last update."""

    def take_metrics(self, step: int) -> dict[str, float]:
        return self._metrics.take()

    def state_dict(self) -> State:
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
