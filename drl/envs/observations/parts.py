"""The parts of an observation: checking each against its space, and giving it the form that a network takes.

The same code serves one observation, a batch of them, and the tensors of an exported graph.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from drl.core.errors import UserError
from drl.core.records import Array, any_true
from drl.envs.observations.nesting import Path, label

Shape: TypeAlias = tuple[int, ...]

MASK_KEY = "action_mask"  # in `info`, or in a Dict observation
_INTEGERS = (int, np.integer)
_MOST_TABLED_VALUES = 256
_LARGEST_GRID_SIDE = 25  # MiniGrid's largest world, and smaller than cameras' pictures
_BRIGHTEST_PIXEL = 2**16 - 1  # a wider bound is a mere guess


class Part:
    """One array of an observation. An observation that is no Dict or Tuple is its own only part.

    Attributes:
        name: Of its input in an exported graph, such as `observation.goal`.
        read_shape: Of what `read` gives for one observation.
        shape: In which a network sees it.
        dtype: What it is stored as.
    """

    read_shape: Shape
    shape: Shape
    dtype: type[np.generic] = np.float32
    is_measurement = False  # whether its units are unknown, so that standardising helps

    def __init__(self, space: gym.Space[Any], path: Path) -> None:
        assert space.shape is not None
        self.space, self.path, self.name = space, path, ".".join(map(str, ("observation", *path)))
        self._given_shape, self._label = space.shape, label(path) if path else "an observation"

    def read(self, value: Any, batch: Shape = ()) -> Array:
        """In shape [*batch, *read_shape], and perhaps in the memory of `value`. What does not fit is refused."""
        raise NotImplementedError

    def arrange(self, array: Any, constant: Callable[[Array], Any] = np.asarray) -> Any:
        """What `read` gave, as a vector, or as an image in `shape`. For a tensor, `constant` is `torch.tensor`."""
        if len(self.shape) == 1:
            return array
        return array.reshape((*array.shape[: array.ndim - len(self.shape)], math.prod(self.shape)))

    def _reshaped(self, array: Array, batch: Shape, is_strict: bool = False) -> Array:
        """Unless it `is_strict`, axes of length 1 do not matter."""
        given, wanted = (
            [side for side in shape if is_strict or side != 1]
            for shape in (array.shape[len(batch) :], self._given_shape)
        )
        if (given == wanted or 0 in batch) and array.shape[: len(batch)] == batch:
            return array.reshape(batch + self.read_shape)
        if batch:
            raise UserError(
                f"Expected a batch of {label(self.path)}s in shape {batch + self._given_shape}, but got {array.shape}. "
                "For one observation, use act."
            )
        raise UserError(f"Expected {self._label} of shape {self._given_shape}, but got {array.shape}.")


class Numbers(Part):
    """A Box. On its own it keeps its bytes, which the network multiplies by `scale`."""

    def __init__(self, space: spaces.Box, path: Path) -> None:
        super().__init__(space, path)
        self.read_shape = self.shape = space.shape
        self.is_measurement = path[:1] != (MASK_KEY,)
        self._read_as = np.uint8 if _holds_bytes(space) else np.float32
        self.highest = space.high.max().item()
        self.scale = 1.0
        if not path:
            self._keep_bytes()

    def _keep_bytes(self) -> None:
        if self._read_as == np.uint8:
            self.dtype, self.scale, self.is_measurement = np.uint8, 1 / max(1, int(self.highest)), False

    def read(self, value: Any, batch: Shape = ()) -> Array:
        array = value if type(value) is np.ndarray and value.dtype.type is self._read_as else self._converted(value)
        return array if array.shape == batch + self.read_shape else self._reshaped(array, batch, not self.path)

    def _converted(self, value: Any) -> Array:
        try:
            if self._read_as == np.float32:
                return np.asarray(value, np.float32)
            array = np.asarray(value)
            with np.errstate(invalid="ignore"):
                converted = array.astype(np.uint8)
        except (TypeError, ValueError) as error:
            raise UserError(f"Expected {self._label} in {self.space}, but got {value!r:.100}.") from error
        if any_true(changed := converted != array):
            raise UserError(
                f"Expected {self._label} of whole numbers from 0 to 255, as {self.space} says, but it holds "
                f"{array[changed].flat[0]}. Declare the space with dtype=np.float32, or give bytes."
            )
        return converted


class Image(Numbers):
    """In shape [channels, height, width], with a stack's frames among the channels. `scale` brings it to at most 1.

    `may_hold_codes` if it is bytes, and so small that they may well say what is in each cell of a grid.
    """

    def __init__(self, space: spaces.Box, path: Path, channels_last: bool | None) -> None:
        super().__init__(space, path)
        self.is_measurement = False
        self.scale = 1 / self.highest if 1 < self.highest <= _BRIGHTEST_PIXEL else 1.0
        self._keep_bytes()
        self.channels_last = len(space.shape) > 2 and (
            has_channels_last(space.shape) if channels_last is None else channels_last
        )
        sides = space.shape[-3:-1] if self.channels_last else space.shape[-2:]
        self.shape = (space.low.size // math.prod(sides), *sides)
        self.may_hold_codes = self.dtype == np.uint8 and self.highest > 1 and max(sides) <= _LARGEST_GRID_SIDE

    def arrange(self, array: Any, constant: Callable[[Array], Any] = np.asarray) -> Any:
        planes = array.swapaxes(-1, -3).swapaxes(-1, -2) if self.channels_last else array
        return planes.reshape((*array.shape[: -len(self.read_shape)], *self.shape))


class Choices(Part):
    """Whole numbers from known ranges. `sizes` counts the values that each can take."""

    def __init__(self, space: gym.Space[Any], path: Path, firsts: Array, sizes: Array) -> None:
        super().__init__(space, path)
        self.read_shape, self.sizes = sizes.shape, sizes.ravel().tolist()
        self._firsts, self._ends = firsts, firsts + sizes
        self._scalars = range(firsts.item(), self._ends.item()) if isinstance(space, spaces.Discrete) else range(0)

    def read(self, value: Any, batch: Shape = ()) -> Array:
        if isinstance(value, _INTEGERS) and not batch and int(value) in self._scalars:  # the usual case, and quick
            return np.array([value], np.int64) if self.read_shape else cast(Array, np.int64(value))
        try:
            array = np.asarray(value)
        except ValueError:
            raise self._misfit(value) from None
        if array.dtype.kind not in "biuf":
            raise self._misfit(value)
        numbers = self._reshaped(array, batch)
        wrong = (numbers < self._firsts) | (numbers >= self._ends)
        if any_true(wrong := wrong | (numbers != np.floor(numbers)) if array.dtype.kind == "f" else wrong):
            if not batch:
                raise self._misfit(value)
            row = np.argwhere(wrong)[0, 0]
            raise UserError(f"Expected each {label(self.path)} in {self.space}, but number {row} is {array[row]}.")
        return numbers.astype(np.int64, copy=False)

    def _misfit(self, value: Any) -> UserError:
        return UserError(f"Expected {self._label} in {self.space}, but got {value!r:.100}.")


class Flags(Choices):
    """MultiBinary, as zeros and ones."""

    def __init__(self, space: spaces.MultiBinary, path: Path) -> None:
        super().__init__(space, path, np.zeros(space.shape, np.int64), np.full(space.shape, 2))
        self.shape = space.shape


class StateNumber(Choices):
    """A Discrete space on its own, counted from 0."""

    shape, dtype = (1,), np.int64

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space, (), np.ravel(space.start), np.ravel(space.n))

    def arrange(self, array: Any, constant: Callable[[Array], Any] = np.asarray) -> Any:
        return array - first if (first := self._scalars.start) else array


class OneHots(Choices):
    """Discrete or MultiDiscrete, as one-hot vectors laid end to end."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete, path: Path) -> None:
        sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec.ravel(), np.int64)
        super().__init__(space, path, np.asarray(space.start, np.int64).reshape(sizes.shape), sizes)
        self.shape = (sum(self.sizes),)
        self._columns = np.repeat(np.arange(sizes.size), sizes)
        self._values = np.concatenate(list(map(np.arange, self._firsts.ravel(), self._ends.ravel())))
        # Looking a row up takes a fifth of the time of comparing, which a classic agent's step would feel.
        self._table = (
            np.eye(len(self._scalars), dtype=np.float32) if 0 < len(self._scalars) <= _MOST_TABLED_VALUES else None
        )

    def arrange(self, array: Any, constant: Callable[[Array], Any] = np.asarray) -> Any:
        if self._table is not None:
            return constant(self._table)[array - self._scalars.start]
        return (array[..., constant(self._columns)] if self.read_shape else array[..., None]) == constant(self._values)


def has_channels_last(shape: Shape) -> bool:
    """Two equal sides are the picture's. Otherwise the shorter end is the channels. A cube has them last."""
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last < first)


def is_image(space: gym.Space[Any], path: Path) -> bool:
    if not isinstance(space, spaces.Box) or path[:1] == (MASK_KEY,):
        return False
    return len(space.shape) in (3, 4) or (len(space.shape) == 2 and _holds_bytes(space))


def part_for(space: gym.Space[Any], path: Path, channels_last: bool | None, flatten: bool) -> Part:
    """With `flatten`, an image inside a Dict or Tuple is a vector like any other."""
    match space:
        case spaces.Box() if is_image(space, path) and not (flatten and path):
            return Image(space, path, channels_last)
        case spaces.Box():
            return Numbers(space, path)
        case spaces.Discrete() if not path:
            return StateNumber(space)
        case spaces.Discrete() | spaces.MultiDiscrete():
            return OneHots(space, path)
    assert isinstance(space, spaces.MultiBinary), "the description has refused any other"
    return Flags(space, path)


def _holds_bytes(box: spaces.Box) -> bool:
    return box.dtype in (np.uint8, np.bool_)
