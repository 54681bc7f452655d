"""The last few frames of a batch of environments, kept on the device so that one frame crosses per step."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from drl.core.records import State
from drl.memory.frames import as_words, empty_frames


class FrameStack:
    """Joins each environment's last few frames along their first axis, oldest first.

    An episode's first frame is repeated to fill the stack. The replay and `drl.make_env` do the same.

    Args:
        num_envs: The number of environments.
        frame_shape, dtype: Of one frame, such as bytes in shape [1, 84, 84].
        depth: The frames in a stack.
        device: Where the stacks are kept.
    """

    def __init__(
        self,
        num_envs: int,
        frame_shape: Sequence[int],
        depth: int = 4,
        dtype: DTypeLike = np.uint8,
        device: torch.device | str = "cpu",
    ) -> None:
        self._frames = empty_frames((num_envs, depth, *frame_shape), dtype, device).zero_()
        self._depth = depth
        self.stacks = self._frames.flatten(1, 2)
        self._words = as_words(self._frames, 2)
        self.newest = self._frames[:, -1]

    def push(self, frames: Tensor, first: Tensor) -> Tensor:
        """Adds a frame to each stack. Returns the stacks, in a buffer that the next push overwrites.

        Frames in shape [environment, 1, 84, 84] give stacks in shape [environment, depth, 84, 84].

        Args:
            frames: In shape [environment, *frame_shape].
            first: Booleans in shape [environment], true where the frame opens an episode.
        """
        if self._depth > 1:
            self._words[:, :-1] = torch.where(first.view(-1, 1, 1), as_words(frames).unsqueeze(1), self._words[:, 1:])
        self.newest.copy_(frames)
        return self.stacks

    def state_dict(self) -> State:
        return {"frames": self._frames}

    def load_state_dict(self, state: State) -> None:
        self._frames.copy_(state["frames"])
