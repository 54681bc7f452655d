"""An observation of several parts as one row of bytes, which is stored, captured and saved like any other array."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from drl.core.errors import UserError
from drl.core.records import Array

Rows = TypeVar("Rows", bound=Any)  # NumPy arrays or tensors, in shape [..., size]

_WORD_BYTES = 8  # rows are gathered as 64-bit words, which also keeps the floats of every row aligned


class Packing:
    """The float32 parts end to end, then the parts that are bytes, then zeros up to a whole word.

    ONNX cannot read bytes as floats. So a row may also be all floats: one for each number, with no padding.
    """

    def __init__(self, float_shapes: Sequence[tuple[int, ...]], byte_shapes: Sequence[tuple[int, ...]]) -> None:
        self._float_count, byte_count = (sum(map(math.prod, shapes)) for shapes in (float_shapes, byte_shapes))
        self._number_count = self._float_count + byte_count
        self.size = math.ceil((4 * self._float_count + byte_count) / _WORD_BYTES) * _WORD_BYTES
        self._places = [
            (section, slice(end - math.prod(shape), end), shape)
            for section, shapes in enumerate((float_shapes, byte_shapes))
            for shape, end in zip(shapes, accumulate(map(math.prod, shapes)), strict=True)
        ]

    def pack(self, parts: Sequence[Array], batch: tuple[int, ...] = ()) -> Array:
        rows = np.zeros((*batch, self.size), np.uint8)
        for view, part in zip(self.views(rows), parts, strict=True):
            view[...] = part.reshape(view.shape)
        return rows

    def views(self, rows: Rows) -> list[Rows]:
        """Each part, in shape [..., *its shape]. They share the memory of `rows`."""
        sections, batch = self.sections(rows), rows.shape[:-1]
        return [sections[section][..., span].reshape((*batch, *shape)) for section, span, shape in self._places]

    def sections(self, rows: Rows) -> tuple[Rows, Rows]:
        """The floats, and all that follows them."""
        is_packed = rows.dtype.itemsize == 1
        if rows.shape[-1] != (self.size if is_packed else self._number_count):
            raise UserError(
                "An observation of several parts is a row of bytes, on which arithmetic means nothing. "
                "spaces.split(observations) gives its parts."
            )
        if not is_packed:
            return rows[..., : self._float_count], rows[..., self._float_count :]
        return rows[..., : 4 * self._float_count].view(_float32(rows)), rows[..., 4 * self._float_count :]


def _float32(rows: Any) -> Any:
    if isinstance(rows, np.ndarray):
        return np.float32
    import torch  # here, since `drl list` does not wait for PyTorch

    return torch.float32
