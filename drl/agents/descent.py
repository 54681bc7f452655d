"""Gradient steps and learning rates, alike for drl's optimisers and for those of `torch.optim`."""

import inspect
import math
import statistics
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from drl.core.errors import UserError
from drl.nets import Optimizer
from drl.nets.optimizers import backward, clip_gradients
from drl.runtime import ranks

AnyOptimizer: TypeAlias = Optimizer | torch.optim.Optimizer
# Gives losses, their weights in the same shape, and then any other tensors that its caller wants back.
Objective: TypeAlias = Callable[[], tuple[Tensor, ...]]

_SHARE = "schedule_share"  # in a parameter group: its rate, as a multiple of the agent's schedule


def parameters_of(optimizer: AnyOptimizer) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        return optimizer.parameters
    return [parameter for group in _groups(optimizer) for parameter in group["params"]]


def _groups(optimizer: object) -> list[dict[str, Any]]:
    if isinstance(optimizer, torch.optim.Optimizer):
        return optimizer.param_groups
    raise UserError(
        "An agent needs an optimiser from drl.nets or torch.optim that is already built, such as "
        f"torch.optim.AdamW(network.parameters(), 1e-4), not {optimizer!r}."
    )


def descend(
    optimizer: AnyOptimizer, objective: Objective, max_norm: float = math.inf, measure: bool = True
) -> tuple[Tensor, ...]:
    """Takes one gradient step. Returns the objective's other tensors, as they were before the step.

    Under torchrun, the gradients are averaged over the ranks. So every rank must call this equally often.

    Args:
        optimizer: From `drl.nets` or `torch.optim`.
        objective: A function of no arguments. It returns losses, their weights in the same shape, and then any other
            tensors. An optimiser that needs a closure, as L-BFGS does, calls it again.
        max_norm: Larger gradients are scaled down to this norm.
        measure: Also returns the gradients' norm before clipping, as the last tensor.
    """
    losses, weights, *others = objective()
    gradients = _gradients(optimizer, losses, weights)
    norm = [clip_gradients(gradients, max_norm)] if measure or max_norm < math.inf else []

    if isinstance(optimizer, Optimizer):
        optimizer.step(gradients)
    elif _needs_closure(optimizer):

        def closure() -> float:
            losses, weights, *_ = objective()
            clip_gradients(_gradients(optimizer, losses, weights), max_norm)
            return statistics.fmean(ranks.team.gather((losses.detach() * weights).sum().item()))

        optimizer.step(closure)
    else:
        optimizer.step()
    return (*others, *norm[:measure])


def _gradients(optimizer: AnyOptimizer, losses: Tensor, weights: Tensor) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        gradients = optimizer.gradients(losses, weights)
    else:
        gradients = _fill_grads(optimizer, losses, weights)
    ranks.team.average(gradients)
    return gradients


def _fill_grads(optimizer: torch.optim.Optimizer, losses: Tensor, weights: Tensor) -> list[Tensor]:
    """Returns the gradients' values. A parameter that the losses did not use has none, so the optimiser skips it."""
    backward(losses, weights, parameters := parameters_of(optimizer))
    ranks.team.match_gradients(parameters)
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    if not gradients:
        raise UserError("The loss depends on none of the optimiser's parameters. Build it from this agent's network.")
    return gradients


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def learning_rates(optimizer: AnyOptimizer) -> list[float]:
    """One for each parameter group."""
    if isinstance(optimizer, Optimizer):
        return [optimizer.learning_rate]
    return [float(group["lr"]) for group in _groups(optimizer) if group.get("lr") is not None]


def tie_to_schedule(optimizer: AnyOptimizer, first_rate: float) -> None:
    """Groups at `first_rate`, or else the fastest, will get the schedule's rate. The others keep their ratio to it."""
    if isinstance(optimizer, torch.optim.Optimizer) and (rates := learning_rates(optimizer)):
        reference = first_rate if first_rate in rates else max(rates)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group.setdefault(_SHARE, rate / reference if reference else 1.0)


def set_learning_rate(optimizer: AnyOptimizer, rate: float) -> None:
    """PyTorch's optimisers need `tie_to_schedule` first. A group that an `lr_scheduler` has marked is left to it."""
    if isinstance(optimizer, Optimizer):
        optimizer.set_learning_rate(rate)
        return
    for group in optimizer.param_groups:
        if _SHARE in group and "initial_lr" not in group:
            group["lr"] = rate * group[_SHARE]
