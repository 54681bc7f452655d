"""Optimisers whose whole state is tensors that exist from the start and are only ever written in place.

That makes them safe to capture and to reload. `torch.optim`'s classes create their state late and replace
it on loading, spend longer in Python than a small network's step takes, and lack the 2015 paper's RMSProp.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from drl.core.records import State


class Optimizer(ABC):
    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.learning_rate = learning_rate
        self._rate = torch.tensor(learning_rate, dtype=torch.float32, device=self.parameters[0].device)
        self._slots: dict[str, list[Tensor]] = {}

    def set_learning_rate(self, learning_rate: float) -> None:
        if learning_rate != self.learning_rate:
            self.learning_rate = learning_rate
            self._rate.fill_(learning_rate)

    def gradients(self, losses: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        """Of one loss, or of a weighted sum. Each has its parameter's memory layout, which fused kernels need."""
        losses.backward(weights)
        gradients = []
        for parameter in self.parameters:
            gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
        return gradients

    @abstractmethod
    def step(self, gradients: list[Tensor]) -> None: ...

    def state_dict(self) -> State:
        return {name: {str(i): slot for i, slot in enumerate(slots)} for name, slots in self._slots.items()}

    def load_state_dict(self, state: State) -> None:
        for name, slots in self._slots.items():
            for i, slot in enumerate(slots):
                slot.copy_(state[name][str(i)])

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros_like(parameter) for parameter in self.parameters]


class SGD(Optimizer):
    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        torch._foreach_sub_(self.parameters, torch._foreach_mul(gradients, self._rate))


class Adam(Optimizer):
    """PyTorch's fused Adam kernel."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, eps: float = 1e-8) -> None:
        super().__init__(parameters, learning_rate)
        self.eps = eps
        self._slots = {"mean": self._zeros(), "mean_square": self._zeros(), "steps": [torch.zeros_like(self._rate)]}

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        slots = self._slots
        slots["steps"][0].add_(1)
        torch._fused_adam_(
            self.parameters, gradients, slots["mean"], slots["mean_square"], [], slots["steps"] * len(gradients),
            lr=self._rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=self.eps, amsgrad=False, maximize=False,
        )  # fmt: skip


class CentredRMSProp(Optimizer):
    """The 2015 DQN paper's optimiser. Unlike PyTorch's, it adds `eps` inside the square root."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, eps: float, decay: float = 0.95) -> None:
        super().__init__(parameters, learning_rate)
        self.eps = eps
        self.decay = decay
        self._slots = {"mean": self._zeros(), "mean_square": self._zeros()}

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        mean, mean_square = self._slots["mean"], self._slots["mean_square"]
        torch._foreach_lerp_(mean, gradients, 1 - self.decay)
        torch._foreach_mul_(mean_square, self.decay)
        torch._foreach_addcmul_(mean_square, gradients, gradients, 1 - self.decay)
        spread = torch._foreach_addcmul(mean_square, mean, mean, -1)
        torch._foreach_clamp_min_(spread, 0.0)  # rounding can take a variance below zero
        torch._foreach_add_(spread, self.eps)
        torch._foreach_sqrt_(spread)
        torch._foreach_div_(spread, self._rate)
        torch._foreach_addcdiv_(self.parameters, gradients, spread, -1)
