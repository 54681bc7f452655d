"""Optimisers whose whole state is tensors that exist from the start and are only ever written in place.

That makes them safe to capture, and to share between processes. `torch.optim`'s classes create their state late, keep
their rate as a Python number, import PyTorch's compiler, and lack the 2015 paper's RMSProp. Agents take either kind.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from drl.core.records import State


class Optimizer(ABC):
    """The base of drl's optimisers, which can be captured. A step is `optimizer.step(optimizer.gradients(loss))`.

    Args:
        parameters: Those that do not require a gradient at this point are left out.
        learning_rate: Until `set_learning_rate` changes it.
        weight_decay: This multiple of each weight is added to its gradient, as in `torch.optim`.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, *, weight_decay: float = 0.0) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self._rate = torch.tensor(learning_rate, dtype=torch.float32, device=self.parameters[0].device)
        self._slots: dict[str, list[Tensor]] = {}

    def set_learning_rate(self, learning_rate: float) -> None:
        """Sets the `learning_rate` of later steps, captured ones included."""
        if learning_rate != self.learning_rate:
            self.learning_rate = learning_rate
            self._rate.fill_(learning_rate)

    def gradients(self, losses: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        """Returns each parameter's gradient of the sum of `losses`, each loss times its entry in `weights`.

        `weights` has the shape of `losses`. Each gradient has its parameter's memory layout, which fused kernels need.
        """
        backward(losses, weights, self.parameters)
        gradients = []
        for parameter in self.parameters:
            gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
        return gradients

    @abstractmethod
    def step(self, gradients: list[Tensor]) -> None:
        """Updates the parameters in place, from `gradients` in the same order."""

    def state_dict(self) -> State:
        return {name: {str(i): slot for i, slot in enumerate(slots)} for name, slots in self._slots.items()}

    def load_state_dict(self, state: State) -> None:
        for name, slots in self._slots.items():
            for i, slot in enumerate(slots):
                slot.copy_(state[name][str(i)])

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros_like(parameter) for parameter in self.parameters]

    def _with_decay(self, gradients: list[Tensor]) -> list[Tensor]:
        if not self.weight_decay:
            return gradients
        return list(torch._foreach_add(gradients, self.parameters, alpha=self.weight_decay))


class SGD(Optimizer):
    """Plain gradient descent, with no momentum. `parameters`, `learning_rate` and `weight_decay` are `Optimizer`'s."""

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        torch._foreach_sub_(self.parameters, torch._foreach_mul(self._with_decay(gradients), self._rate))


class Adam(Optimizer):
    """PyTorch's fused Adam.

    Args:
        parameters, learning_rate: As in `Optimizer`.
        eps, betas, weight_decay: As in `torch.optim.Adam`.
    """

    _decouples_decay = False

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        eps: float = 1e-8,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay=weight_decay)
        self.eps, self.betas = eps, betas
        self._slots = {"mean": self._zeros(), "mean_square": self._zeros(), "steps": [torch.zeros_like(self._rate)]}

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        slots, (beta1, beta2) = self._slots, self.betas
        rate = self._rate_at(slots["steps"][0].add_(1))
        # The public `torch.optim.adam.adam` calls these too, but slows a small network's whole run by about 5%.
        (torch._fused_adamw_ if self._decouples_decay else torch._fused_adam_)(
            self.parameters, gradients, slots["mean"], slots["mean_square"], [], slots["steps"] * len(gradients),
            lr=rate, beta1=beta1, beta2=beta2, weight_decay=self.weight_decay, eps=self.eps, amsgrad=False,
            maximize=False,
        )  # fmt: skip

    def _rate_at(self, steps: Tensor) -> Tensor:
        return self._rate


class AdamW(Adam):
    """Adam with decoupled weight decay, as in `torch.optim.AdamW`.

    Args:
        parameters, learning_rate, eps, betas: As in `Adam`.
        weight_decay: Each step shrinks the weights by the share `learning_rate * weight_decay`.
    """

    _decouples_decay = True

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        eps: float = 1e-8,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, learning_rate, eps, betas=betas, weight_decay=weight_decay)


class RAdam(Adam):
    """Adam at a rate that starts low, while its variances rest on few samples (Liu et al., 2020).

    It stands still for the first five steps or so, where the paper takes steps of plain momentum.

    Args:
        parameters, learning_rate, eps, betas, weight_decay: As in `Adam`.
    """

    def _rate_at(self, steps: Tensor) -> Tensor:
        most = 2 / (1 - self.betas[1]) - 1
        samples = most - 2 * steps / torch.expm1(-math.log(self.betas[1]) * steps)
        share = (samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples)
        return self._rate * (share * (samples > 5)).sqrt()


class RMSProp(Optimizer):
    """TensorFlow's RMSProp, which published A2C uses. Unlike PyTorch's, it starts its mean squares at 1.

    Args:
        parameters, learning_rate, weight_decay: As in `Optimizer`.
        eps: Added inside the square root. PyTorch adds it outside.
        decay: Of the running mean of squared gradients, at each step.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        eps: float,
        decay: float = 0.99,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay=weight_decay)
        self.decay = decay
        # On a CPU, a Python number would be made into a tensor again for each parameter.
        self._decay, self._eps = (
            torch.tensor(number, dtype=torch.float32, device=self._rate.device) for number in (decay, eps)
        )
        self._slots = {"mean_square": [zeros + 1 for zeros in self._zeros()]}

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        gradients, mean_square = self._with_decay(gradients), self._slots["mean_square"]
        torch._foreach_mul_(mean_square, self._decay)
        torch._foreach_addcmul_(mean_square, gradients, gradients, 1 - self.decay)
        divisors = list(torch._foreach_add(self._variances(gradients), self._eps, alpha=1))
        torch._foreach_sqrt_(divisors)
        torch._foreach_div_(divisors, self._rate)
        torch._foreach_addcdiv_(self.parameters, gradients, divisors, -1)

    def _variances(self, gradients: list[Tensor]) -> list[Tensor]:
        return self._slots["mean_square"]


class CentredRMSProp(RMSProp):
    """The 2015 DQN paper's RMSProp. It divides by the gradients' standard deviation, and starts both moments at 0.

    Args:
        parameters, learning_rate, eps, decay, weight_decay: As in `RMSProp`.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        eps: float,
        decay: float = 0.95,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, learning_rate, eps, decay, weight_decay=weight_decay)
        self._slots = {"mean": self._zeros(), "mean_square": self._zeros()}

    def _variances(self, gradients: list[Tensor]) -> list[Tensor]:
        mean = self._slots["mean"]
        torch._foreach_lerp_(mean, gradients, 1 - self.decay)
        variances = list(torch._foreach_addcmul(self._slots["mean_square"], mean, mean, -1))
        torch._foreach_clamp_min_(variances, 0.0)  # rounding can take one below zero
        return variances


def backward(losses: Tensor, weights: Tensor | None, parameters: Sequence[Tensor]) -> None:
    """Replaces each parameter's `grad` by that of the losses' weighted sum. No other tensor gets a gradient."""
    if weights is not None and weights.shape != losses.shape:  # broadcasting would give wrong gradients silently
        raise ValueError(f"the losses must be in shape {tuple(weights.shape)}, unreduced, not {tuple(losses.shape)}")
    for parameter in parameters:
        parameter.grad = None  # someone else's backward pass may have left one
    # `losses.backward(weights)` would first import SymPy to compare their shapes, which takes half a second.
    if weights is None:
        total = losses.sum()
    else:  # a dot product is one step of the backward pass, and a weighted sum is two
        total = losses.dot(weights) if losses.ndim == 1 and losses.dtype == weights.dtype else (losses * weights).sum()
    total.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])


def clip_gradients(gradients: list[Tensor], max_norm: float) -> Tensor:
    """Shrinks the gradients in place if their joint norm is over the limit. Returns the norm that they had."""
    # With the public `get_total_norm` as well as the public `backward`, small eager runs take over 5% longer.
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if max_norm < math.inf:
        torch._foreach_mul_(gradients, (max_norm / norm).clamp(max=1))
    return norm
