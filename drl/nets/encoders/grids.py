"""Fixed binary features: the cell that an observation falls in, in each of several grids.

One grid gives boxes, and several shifted ones give tile coding.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from drl.core.records import Array
from drl.nets.encoders.basic import Encoder

# Cell numbers are summed in float32, which is exact below 2**24.
MAX_CELLS = 10_000_000


class Grids(Encoder):
    """Passing an edge moves a cell's number on by a fixed stride, so all cells come from one matrix product.

    Each edge is (grid, dimension of the observation, threshold, stride). `sizes` counts each grid's cells.
    """

    def __init__(self, edges: Sequence[tuple[int, int, float, int]], sizes: Sequence[int]) -> None:
        super().__init__()
        self.features = sum(sizes)
        if self.features > MAX_CELLS:
            raise ValueError(f"these grids have {self.features:.3g} cells, and the limit is {MAX_CELLS:,}")
        strides = np.zeros((len(edges), len(sizes)), np.float32)
        for row, (grid, _, _, stride) in enumerate(edges):
            strides[row, grid] = stride
        self._arrays = (
            np.array([edge[1] for edge in edges], np.int64),
            np.array([edge[2] for edge in edges], np.float32),
            strides,
            np.cumsum([0, *sizes[:-1]], dtype=np.float32),
        )
        for name, array in zip(("dimensions", "thresholds", "strides", "firsts"), self._arrays, strict=True):
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    @classmethod
    def boxes(cls, *grids: Sequence[Sequence[float]]) -> Self:
        """Each grid lists the inner edges along every dimension. The outer boxes are unbounded."""
        edges, sizes = [], []
        for number, grid in enumerate(grids):
            stride = 1
            for dimension, thresholds in enumerate(grid):
                edges += [(number, dimension, threshold, stride) for threshold in thresholds]
                stride *= len(thresholds) + 1
            sizes.append(stride)
        return cls(edges, sizes)

    @classmethod
    def tiles(cls, bounds: Sequence[tuple[float, float]], tiles: int, tilings: int) -> Self:
        """Tilings are shifted by 1, 3, 5... parts in `tilings` along successive dimensions, to avoid diagonals."""

        def edges(tiling: int, dimension: int) -> list[float]:
            low, high = bounds[dimension]
            shift = tiling * (2 * dimension + 1) % tilings / tilings
            return [low + (tile + 1 - shift) * (high - low) / tiles for tile in range(tiles)]

        if len(bounds) * math.log(tiles + 1) > math.log(MAX_CELLS):  # known before listing any edge
            raise ValueError(f"{tiles} tiles along each of {len(bounds)} dimensions are over {MAX_CELLS:,} cells")
        return cls.boxes(*([edges(tiling, d) for d in range(len(bounds))] for tiling in range(tilings)))

    @classmethod
    def joint(cls, sizes: Sequence[int]) -> Self:
        """One cell for each combination of several one-hot vectors that are laid end to end."""
        digits = [digit * math.prod(sizes[part + 1 :]) for part, size in enumerate(sizes) for digit in range(size)]
        return cls([(0, dimension, 0.5, stride) for dimension, stride in enumerate(digits)], [math.prod(sizes)])

    def forward(self, observations: Tensor) -> Tensor:
        return _cells(observations.flatten(1), *self.buffers(), cast=Tensor.float).long()

    def cells(self, observation: Array) -> list[int]:
        """The same for one observation, without the cost of a tensor."""
        return _cells(observation, *self._arrays, cast=np.float32).astype(int).tolist()


def _cells(observations: Any, dimensions: Any, thresholds: Any, strides: Any, firsts: Any, *, cast: Any) -> Any:
    return cast(observations[..., dimensions] >= thresholds) @ strides + firsts
