"""Optimisers whose whole state is tensors that exist from the start and are only ever written in place.

That makes them safe to capture and to reload. `torch.optim`'s classes create their state late and replace
it on loading, spend longer in Python than a small network's step takes, and lack the 2015 paper's RMSProp.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from drl.core.records import State

_BETA2 = 0.999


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
        """Of one loss, or of a weighted sum, for this optimiser's parameters. No other tensor gets a gradient.

        Each has its parameter's memory layout, which fused kernels need.
        """
        for parameter in self.parameters:
            parameter.grad = None  # someone else's backward pass may have left one
        inputs = tuple(parameter for parameter in self.parameters if parameter.requires_grad)
        # `losses.backward(weights)` would first import SymPy to compare their shapes, which takes half a second.
        weights = torch.ones_like(losses) if weights is None else weights
        _engine_run_backward((losses,), (weights,), False, False, inputs, allow_unreachable=True, accumulate_grad=True)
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
        rate = self._rate_at(slots["steps"][0].add_(1))
        torch._fused_adam_(
            self.parameters, gradients, slots["mean"], slots["mean_square"], [], slots["steps"] * len(gradients),
            lr=rate, beta1=0.9, beta2=_BETA2, weight_decay=0.0, eps=self.eps, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _rate_at(self, steps: Tensor) -> Tensor:
        return self._rate


class RAdam(Adam):
    """Adam at a rate that starts low, while its variances rest on few samples (Liu et al., 2020).

    It stands still for the first five steps, where the paper takes steps of plain momentum.
    """

    def _rate_at(self, steps: Tensor) -> Tensor:
        most = 2 / (1 - _BETA2) - 1
        samples = most - 2 * steps / torch.expm1(-math.log(_BETA2) * steps)
        share = (samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples)
        return self._rate * (share * (steps > 5)).sqrt()


class RMSProp(Optimizer):
    """TensorFlow's, which published A2C uses. Unlike PyTorch's, it starts its mean squares at 1, and adds `eps`
    inside the square root."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, eps: float, decay: float = 0.99) -> None:
        super().__init__(parameters, learning_rate)
        self.decay = decay
        # On a CPU, a Python number would be made into a tensor again for each parameter.
        self._decay, self._eps = (
            torch.tensor(number, dtype=torch.float32, device=self._rate.device) for number in (decay, eps)
        )
        self._slots = {"mean_square": [zeros + 1 for zeros in self._zeros()]}

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        mean_square = self._slots["mean_square"]
        torch._foreach_mul_(mean_square, self._decay)
        torch._foreach_addcmul_(mean_square, gradients, gradients, 1 - self.decay)
        spread = list(torch._foreach_add(self._variances(gradients), self._eps, alpha=1))
        torch._foreach_sqrt_(spread)
        torch._foreach_div_(spread, self._rate)
        torch._foreach_addcdiv_(self.parameters, gradients, spread, -1)

    def _variances(self, gradients: list[Tensor]) -> list[Tensor]:
        return self._slots["mean_square"]


class CentredRMSProp(RMSProp):
    """The 2015 DQN paper's. It divides by the gradients' spread about their mean, and starts both at 0."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, eps: float, decay: float = 0.95) -> None:
        super().__init__(parameters, learning_rate, eps, decay)
        self._slots = {"mean": self._zeros(), "mean_square": self._zeros()}

    def _variances(self, gradients: list[Tensor]) -> list[Tensor]:
        mean = self._slots["mean"]
        torch._foreach_lerp_(mean, gradients, 1 - self.decay)
        variances = list(torch._foreach_addcmul(self._slots["mean_square"], mean, mean, -1))
        torch._foreach_clamp_min_(variances, 0.0)  # rounding can take one below zero
        return variances


def clip_gradients(gradients: list[Tensor], max_norm: float) -> Tensor:
    """Shrinks them in place if their joint norm is over the limit. Returns the norm that they had."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if max_norm < math.inf:
        torch._foreach_mul_(gradients, (max_norm / norm).clamp(max=1))
    return norm
