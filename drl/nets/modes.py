"""When a network is in PyTorch's training mode: for its gradient steps, and at no other time."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Modes:
    """Leaves a network in evaluation mode, which is how evaluation, saving and export then find it.

    A layer that its author put in evaluation mode stays there, and an overridden `train` method has its way.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        # A network that is in evaluation mode as a whole, like a loaded policy's, says nothing about its layers.
        self._frozen = [layer for layer in network.modules() if network.training and not layer.training]
        network.eval()

    @contextmanager
    def acting(self) -> Iterator[None]:
        """For actions and targets during training: no dropout and no change to any statistics.

        Only the outermost module is in training mode. That flag selects the precision that training uses.
        """
        self._network.training = True
        try:
            yield
        finally:
            self._network.training = False

    @contextmanager
    def learning(self) -> Iterator[None]:
        """For gradient steps. The backward pass belongs inside too, since checkpointed layers run again in it."""
        self._network.train()
        for layer in self._frozen:
            layer.training = False
        try:
            yield
        finally:
            self._network.eval()


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Afterwards each layer is in the mode that it had."""
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
