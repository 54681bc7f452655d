"""What the rollout loop needs from an agent."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from drl.agents.metrics import Metrics
from drl.core.records import Array, Experience, State
from drl.nets import ActorCriticNetwork, Optimizer, QNetwork
from drl.nets.attributes import attribute_state, load_attribute_state
from drl.nets.modes import Modes
from drl.nets.moments import reward_scale
from drl.ops.returns import discounted_sums


class RolloutAgent(ABC):
    """`assess` and `update` touch only tensors, so they may be captured. The other methods run on the host."""

    def __init__(
        self,
        network: ActorCriticNetwork | QNetwork,
        optimizer: Optimizer,
        gamma: float,
        trace_decay: float,
        metrics: tuple[str, ...],
    ) -> None:
        self.network, self.optimizer = network, optimizer
        self._modes = Modes(network)
        self.device = optimizer.parameters[0].device
        self._metrics = Metrics(metrics, self.device)
        self._gamma, self._trace_decay = gamma, trace_decay
        self._sums_so_far: Array = np.zeros(1)  # of each environment's discounted rewards

    @torch.no_grad()
    def assess(self, observations: Tensor, mask: Tensor) -> Tensor:
        """The network's outputs, a row for each observation. The rollout keeps them for `prepare`."""
        with self._modes.acting():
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

    def _observe_rewards(self, experience: Experience) -> None:
        """Teaches the network's normaliser how large discounted sums are. Sums of the past need no estimate."""
        if self.network.reward_sums is None:
            return
        kept = self._gamma * experience.real
        kept[1:] *= ~experience.terminal[:-1]
        sums = np.array(discounted_sums(experience.reward, kept, self._sums_so_far))
        self._sums_so_far = sums[-1] * ~experience.terminal[-1]
        self.network.reward_sums.observe(torch.from_numpy(sums[experience.real].astype(np.float32)).to(self.device))

    def take_metrics(self, step: int) -> dict[str, float]:
        scale = reward_scale(self.network)
        return {name: mean * (scale if name in ("q", "value") else 1) for name, mean in self._metrics.take().items()}

    def state_dict(self) -> State:
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "sums_so_far": self._sums_so_far,
            "attributes": attribute_state(self.network),
        }

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._sums_so_far = state["sums_so_far"]
        load_attribute_state(self.network, state.get("attributes", {}))
