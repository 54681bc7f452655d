"""The losses that settings name."""

import inspect
from collections.abc import Callable

import torch

from drl.config.plugins import locate
from drl.core.errors import UserError
from drl.ops.value_losses import ValueLoss, huber_loss, squared_loss


def value_loss(name: str) -> ValueLoss:
    return {"huber": huber_loss, "squared": squared_loss}.get(name) or own_loss(name, arguments=2)


def own_loss(name: str, arguments: int) -> Callable[..., torch.Tensor]:
    loss = locate(name)
    try:
        inspect.signature(loss).bind(*range(arguments))
    except TypeError as error:
        raise UserError(
            f"Here the loss {name} must take {arguments} arguments. docs/extending.md names them."
        ) from error
    except ValueError:  # one of PyTorch's own, which has no signature to read
        pass
    result = loss(*torch.full((arguments, 2), -1.0))
    if getattr(result, "shape", None) != (2,):
        raise UserError(f"{name} must return one loss for each transition. Leave the mean to the trainer.")
    return loss
