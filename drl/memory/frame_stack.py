"""The last few frames of a batch of environments, kept on the device so that one frame crosses per step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drl.core.records import State


class FrameStack:
    """Joins `depth` frames along their first axis, oldest first.

    An episode's first frame is repeated to fill the stack. The replay and `drl.make_env` do the same.
    """

    def __init__(
        self,
        num_envs: int,
        frame_shape: Sequence[int],
        depth: int = 4,
        dtype: torch.dtype = torch.uint8,
        device: torch.device | str = "cpu",
    ) -> None:
        self._frames = torch.zeros(num_envs, depth, *frame_shape, dtype=dtype, device=device)
        self._depth = depth
        self._stacks = self._frames.flatten(1, 2)
        self._flag_shape = (num_envs,) + (1,) * (self._frames.ndim - 1)
        self.newest = self._frames[:, -1]

    def push(self, frames: Tensor, first: Tensor) -> Tensor:
        """Returns the stacks, in a buffer that the next push overwrites."""
        if self._depth > 1:
            older = torch.where(first.view(self._flag_shape), frames.unsqueeze(1), self._frames[:, 1:])
            self._frames[:, :-1] = older
        self.newest.copy_(frames)
        return self._stacks

    def state_dict(self) -> State:
        return {"frames": self._frames}

    def load_state_dict(self, state: State) -> None:
        self._frames.copy_(state["frames"])
