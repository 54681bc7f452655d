"""Moving frames eight bytes at a time. Gathers and selections cost by the element, whatever its size."""

import torch
from torch import Tensor


def as_words(frames: Tensor, leading_axes: int = 1) -> Tensor:
    """A view in which each frame is one row of 64-bit words, or of its own elements if its size is not a multiple."""
    rows = frames.flatten(leading_axes)
    return rows.view(torch.int64) if rows.shape[-1] * rows.itemsize % 8 == 0 else rows
