"""Deep Q-learning. With a linear or tabular network it is Q-learning with replay."""

import math

import torch
from torch import Tensor, nn

from drl.agents.metrics import Metrics
from drl.core.records import State, Transitions
from drl.nets import Optimizer, TargetNetwork
from drl.nets.optimizers import clip_gradients
from drl.ops.masks import masked
from drl.ops.value_losses import ValueLoss, huber_loss, q_learning_target, value_of


class DQN:
    """`act` and `update` touch only tensors, so the caller may capture them as graphs."""

    def __init__(
        self,
        network: nn.Module,
        optimizer: Optimizer,
        *,
        batch_size: int = 32,
        loss: ValueLoss = huber_loss,
        double: bool = False,
        target_mix: float = 1.0,
        max_gradient_norm: float = math.inf,
    ) -> None:
        self.network = network
        self.target = TargetNetwork(network, target_mix)
        self.optimizer = optimizer
        self.batch_size = batch_size
        self.device = optimizer.parameters[0].device
        self._loss = loss
        self._loss_weights = torch.full((batch_size,), 1 / batch_size, dtype=torch.float32, device=self.device)
        self._double = double
        self._max_gradient_norm = max_gradient_norm
        self._metrics = Metrics(("q", "loss", "gradient_norm"), self.device)

    @torch.no_grad()
    def act(self, observations: Tensor, mask: Tensor) -> Tensor:
        """The best legal action for each observation."""
        return masked(self.network(observations), mask).argmax(1)

    def update(self, batch: Transitions[Tensor]) -> None:
        """One gradient step for every `batch_size` transitions. They share one pass of the target network."""
        with torch.no_grad():
            next_q = self.target(batch.next_observation)
            choosing_q = self.network(batch.next_observation) if self._double else next_q
            targets = q_learning_target(batch.reward, batch.discount, next_q, batch.next_mask, choosing_q)

        for start in range(0, len(targets), self.batch_size):
            rows = slice(start, start + self.batch_size)
            q = value_of(self.network(batch.observation[rows]), batch.action[rows])
            losses = self._loss(q, targets[rows])
            gradients = self.optimizer.gradients(losses, self._loss_weights)
            measured = rows.stop >= len(targets)  # the last step alone is enough for a chart
            if measured or self._max_gradient_norm < math.inf:
                norm = clip_gradients(gradients, self._max_gradient_norm)
            if measured:
                self._metrics.add(torch.stack([q.detach().mean(), losses.detach().mean(), norm]))
            self.optimizer.step(gradients)

    def take_metrics(self) -> dict[str, float]:
        return self._metrics.take()

    def state_dict(self) -> State:
        return {
            "network": self.network.state_dict(),
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state["network"])
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
