"""A lagging copy of a network, to bootstrap from."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from drl.core.records import State
from drl.nets.modes import Modes

Network = TypeVar("Network", bound=nn.Module)


class TargetNetwork(Generic[Network]):
    """A lagging copy of a network, in evaluation mode. Calling it runs the copy.

    Args:
        online: The network to follow.
        mix: The share of the way that each `sync` moves the copy. 1 is a hard copy, and less is Polyak averaging.
            Buffers, such as batch normalisation's statistics, are always copied whole.
    """

    def __init__(self, online: Network, mix: float = 1.0) -> None:
        if not 0 < mix <= 1:
            raise ValueError(f"mix must be above 0 and at most 1, not {mix}")
        self.online = online
        self.network = copy.deepcopy(online).requires_grad_(False)
        self.modes = Modes(self.network)
        self.mix = mix

    def __call__(self, observations: Tensor) -> Tensor:
        with self.modes.acting():
            return self.network(observations)

    @torch.no_grad()
    def sync(self) -> None:
        """Moves the copy towards the online network. It writes in place, so captured graphs see the new weights."""
        ours: list[Tensor] = list(self.network.parameters())
        theirs: list[Tensor] = list(self.online.parameters())
        if self.mix == 1:
            torch._foreach_copy_(ours, theirs)
        else:
            torch._foreach_lerp_(ours, theirs, self.mix)
        for our_buffer, their_buffer in zip(self.network.buffers(), self.online.buffers(), strict=True):
            our_buffer.copy_(their_buffer)

    def state_dict(self) -> State:
        return self.network.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state)
