"""An environment's spaces, and the arrays that stand for its observations inside the trainers."""

from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from drl.core.errors import UserError
from drl.core.records import Array
from drl.envs.actions import UNBOUNDED, read_actions
from drl.envs.observations import flattener, has_channels_last, read_array, read_state

MAX_STATES = 10_000_000
MAX_ACTIONS = 100_000
MASK_KEY = "action_mask"  # in `info`, or in a Dict observation


def has_mask_key(observation: gym.Space[Any]) -> bool:
    return isinstance(observation, spaces.Dict) and MASK_KEY in observation.spaces


class Spaces:
    """Observations come in three kinds:

    - discrete: a state's number, counted from 0, in shape [1];
    - image: [channels, height, width], from a 3-D box, a 2-D box of bytes, or a 4-D stack of images;
    - vector: everything else, flattened, with discrete parts one-hot.

    Bytes stay bytes, and the network multiplies them by `scale`. Other numbers become float32.
    `actions` is the action space's `Actions`. `num_actions` counts discrete choices, or continuous dimensions.
    `channels_last` says how the environment lays out an image, where its shape should not decide.
    """

    kind: Literal["discrete", "image", "vector"]
    shape: tuple[int, ...]
    dtype: type[np.generic]

    def __init__(self, observation: gym.Space[Any], action: gym.Space[Any], channels_last: bool | None = None) -> None:
        self.observation, self.actions = observation, read_actions(action)
        self.num_actions, self.read_mask = self.actions.count, self.actions.read_mask
        self._description: dict[str, Any] = {"observation": _describe(observation), "action": _describe(action)}
        if isinstance(action, spaces.Box):  # its bounds are part of the policy, so each is kept
            self._description["action"] |= {"low": action.low.tolist(), "high": action.high.tolist()}
        self.discrete_sizes = _discrete_sizes(observation)  # empty unless every part is discrete
        self.scale, self.channels_last = 1.0, False
        self.kind, self.dtype = "vector", np.float32
        self._flatten = flattener(observation)
        self.observes_mask = has_mask_key(observation) and self.actions.takes_masks

        if isinstance(observation, spaces.Discrete):
            self.kind, self.shape, self.dtype = "discrete", (1,), np.int64
        else:
            self.shape = (spaces.flatdim(observation),)
        if isinstance(observation, spaces.Box):
            self._read_box(observation, channels_last)

        if self.num_actions > MAX_ACTIONS or spaces.flatdim(observation) > MAX_STATES:
            raise UserError(
                f"This environment is too large: the limits are {MAX_ACTIONS:,} actions, "
                f"and {MAX_STATES:,} states or numbers in an observation."
            )

    def _read_box(self, box: spaces.Box, channels_last: bool | None) -> None:
        if box.dtype in (np.uint8, np.bool_):
            self.dtype, self.scale = np.uint8, 1 / max(1, int(box.high.max()))
        if len(box.shape) == 2 and self.dtype == np.uint8:
            self.kind, self.shape = "image", (1, *box.shape)
        elif len(box.shape) in (3, 4):
            image = box.shape[-3:]
            self.channels_last = has_channels_last(image) if channels_last is None else channels_last
            self._description["channels_last"] = self.channels_last
            height, width = image[:2] if self.channels_last else image[1:]
            self.kind, self.shape = "image", (box.low.size // (height * width), height, width)

    def suggested_scale(self) -> float:
        """For pixels that are not stored as bytes. A wider bound than theirs may be a mere guess."""
        if self.kind != "image" or self.dtype == np.uint8:
            return 1.0
        brightest = self._description["observation"]["high"]
        return 1 / brightest if 1 < brightest <= 255 else 1.0

    def frame_shape(self, stack: int) -> tuple[int, ...]:
        """Of one of the `stack` frames that make up an observation."""
        return (self.shape[0] // stack, *self.shape[1:])

    def finite_bounds(self) -> list[tuple[float, float]]:
        """The range of each number of a vector, or nothing if any is unbounded."""
        box = spaces.flatten_space(self.observation)
        assert isinstance(box, spaces.Box)
        bounds = np.stack([box.low, box.high], axis=1).astype(float)
        return [(low, high) for low, high in bounds.tolist()] if (np.abs(bounds) < UNBOUNDED).all() else []

    def encode(self, observation: Any) -> Array:
        """One observation as the environment gives it, in `shape` and `dtype`. It may share that one's memory."""
        space = self.observation
        if isinstance(space, spaces.Box):
            is_ready = type(observation) is np.ndarray and observation.dtype.type is self.dtype
            array: Array = observation if is_ready else read_array(observation, space)
            if array.shape != space.shape:
                raise UserError(f"Expected an observation of shape {space.shape}, but got {array.shape}.")
            if array.shape == self.shape and not self.channels_last:
                return array
            return (np.moveaxis(array, -1, -3) if self.channels_last else array).reshape(self.shape)
        if isinstance(space, spaces.Discrete):
            return np.array([read_state(observation, int(space.start), int(space.n))], np.int64)
        return self._flatten(observation)

    def matches(self, other: Self) -> bool:
        """Whether a network made for one fits the other. The bounds of observations do not matter."""
        if self.kind == "image" and self.observation.shape == other.observation.shape:
            other = other.with_channels_last(self.channels_last)
        fields = ("kind", "shape", "dtype")
        same_states = self.kind != "discrete" or self.observation == other.observation
        same_actions = self._description["action"] == other._description["action"]
        return same_states and same_actions and all(getattr(self, field) == getattr(other, field) for field in fields)

    def with_channels_last(self, channels_last: bool) -> Self:
        return type(self)(self.observation, self.actions.space, channels_last)

    def __str__(self) -> str:
        observations = self.observation if self.kind == "discrete" else f"{self.kind}s of shape {self.shape}"
        return f"{observations} and {self.actions}"

    def to_json(self) -> dict[str, Any]:
        return self._description

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Self:
        shape = description["observation"].get("shape", ())
        shorter_end_is_last = len(shape) >= 3 and shape[-1] < shape[-3]  # the rule of formats 1 and 2
        channels_last = description.get("channels_last", shorter_end_is_last)
        return cls(_rebuild(description["observation"]), _rebuild(description["action"]), channels_last)


def _discrete_sizes(space: gym.Space[Any]) -> list[int]:
    match space:
        case spaces.Discrete():
            return [int(space.n)]
        case spaces.MultiDiscrete():
            return space.nvec.ravel().tolist()
        case spaces.Tuple() | spaces.Dict():
            parts = [_discrete_sizes(part) for part in (space.values() if isinstance(space, spaces.Dict) else space)]
            return [size for part in parts for size in part] if all(parts) else []
    return []


def _describe(space: gym.Space[Any]) -> dict[str, Any]:
    match space:
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.Box():
            bounds = {"low": space.low.min().item(), "high": space.high.max().item()}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": [int(size) for size in space.shape]}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [_describe(part) for part in space.spaces]}
        case spaces.Dict():
            return {
                "type": "Dict",
                "parts": [[np.asarray(key).item(), _describe(part)] for key, part in space.spaces.items()],
            }
    raise UserError(
        f"{type(space).__name__} observations are not supported. Wrap the environment so that it gives "
        "Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
    )


def _rebuild(described: dict[str, Any]) -> gym.Space[Any]:
    match described["type"]:
        case "Discrete":
            return spaces.Discrete(described["n"], start=described["start"])
        case "Box":
            low, high = (np.full(described["shape"], described[end], described["dtype"]) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=low.dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(described["nvec"], start=described["start"])
        case "MultiBinary":
            return spaces.MultiBinary(described["shape"])
        case "Tuple":
            return spaces.Tuple(_rebuild(part) for part in described["parts"])
        case _:
            return spaces.Dict([(key, _rebuild(part)) for key, part in described["parts"]])
