"""Tensors that hold frames."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

BLOCK_BYTES = 8 * 2**20  # of frames, in each file of a checkpoint


def empty_frames(shape: tuple[int, ...], dtype: DTypeLike, device: torch.device | str) -> Tensor:
    return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device=device)


def as_words(frames: Tensor, leading_axes: int = 1) -> Tensor:
    """A view in which each frame is one row, of 64-bit words if its size allows.

    Gathers and selections cost by the element, whatever its size.
    """
    rows = frames.flatten(leading_axes)
    return rows.view(torch.int64) if rows.shape[-1] * rows.itemsize % 8 == 0 else rows
