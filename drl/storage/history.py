"""A run's curves, read back from its TensorBoard files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from drl.core.errors import UserError
from drl.core.records import Array
from drl.storage.events import read_curve, read_tags


class UnknownTag(UserError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class History(Mapping[str, tuple[Array, Array]]):
    """For each tag, the steps and the values: two arrays in shape [points]. Values have float32's precision."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, tag: str) -> tuple[Array, Array]:
        if not (points := isinstance(tag, str) and read_curve(self._folder, tag)):
            known = f"It has {', '.join(tags)}." if (tags := list(self)) else "It has no curves."
            raise UnknownTag(f"The run in {self._folder} has no curve {tag!r}. {known}")
        steps, values = zip(*points, strict=True)
        # By way of the shortest text, a logged 0.3 comes back as 0.3 and not as 0.30000001.
        return np.array(steps), np.array(values, np.float32).astype(str).astype(float)

    def __iter__(self) -> Iterator[str]:
        return iter(read_tags(self._folder))

    def __len__(self) -> int:
        return len(read_tags(self._folder))

    def __repr__(self) -> str:
        return f"History({', '.join(self)})"
