"""An environment's spaces, and the arrays that stand for its observations inside the trainers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from drl.core.errors import UserError
from drl.core.packing import Packing
from drl.core.records import Array
from drl.envs.actions import MAX_ACTIONS, UNBOUNDED, Actions, JointActions, MultiActions, read_actions
from drl.envs.actions.nesting import is_discrete, part_sizes
from drl.envs.observations.descriptions import describe, rebuild
from drl.envs.observations.nesting import children, find, is_text, label, nest, require_length, walk
from drl.envs.observations.parts import MASK_KEY as MASK_KEY
from drl.envs.observations.parts import Image, Numbers, OneHots, Part, Shape, StateNumber, is_image, part_for

MAX_STATES = 10_000_000


def has_mask_key(observation: gym.Space[Any]) -> bool:
    return isinstance(observation, spaces.Dict) and MASK_KEY in observation.spaces


def has_stacked_masks(observation: gym.Space[Any], action: gym.Space[Any]) -> bool:
    """Whether the mask key holds a row for each of the last few steps, as FrameStackObservation leaves it."""
    shape = observation[MASK_KEY].shape if isinstance(observation, spaces.Dict) and has_mask_key(observation) else None
    if shape is None or len(shape) != 2 or not is_discrete(action):
        return False
    sizes = part_sizes(action)
    return shape[1] in (sum(sizes), math.prod(sizes))  # a flag for each choice, or for each combination


def newest_mask(masks: Any, is_stacked: bool) -> Any:
    """From the mask key of one observation or of a batch."""
    return (masks if hasattr(masks, "shape") else np.asarray(masks))[..., -1, :] if is_stacked else masks


class Spaces:
    """An environment's spaces as a network sees them. Observations come in four kinds:

    - discrete: a state's number, counted from 0, in shape [1];
    - image: [channels, height, width], from a 3-D box, a 2-D box of bytes, or a 4-D stack of images;
    - parts: a Dict or Tuple with an image in it, packed into one row of bytes, which `split` takes apart;
    - vector: everything else, flattened, with discrete parts one-hot.

    Bytes stay bytes, and the network multiplies them by `scale`. Other numbers become float32. Text is left out.

    Args:
        observation: The environment's observation space.
        action: Its action space, or the `Actions` that stand for it.
        channels_last: How it lays out its images, where their shapes should not decide.
        flatten: Whether a Dict or Tuple is one vector. By default it is, unless it has an image.

    Attributes:
        shape: Of one encoded observation.
        shapes: Of what `split` gives for one observation, in the space's own dicts and tuples.
        actions: The action space's `Actions`.
        num_actions: Counts discrete choices, or continuous dimensions.
    """

    kind: Literal["discrete", "image", "parts", "vector"]
    shape: Shape
    dtype: type[np.generic]

    def __init__(
        self,
        observation: gym.Space[Any],
        action: gym.Space[Any] | Actions,
        channels_last: bool | None = None,
        flatten: bool | None = None,
    ) -> None:
        self.observation, self.actions = observation, read_actions(action)
        self.num_actions, self.read_mask = self.actions.count, self.actions.read_mask
        self.observes_mask = has_mask_key(observation) and self.actions.takes_masks
        action = self.actions.space
        self.newest_mask = partial(newest_mask, is_stacked=has_stacked_masks(observation, action))
        self._description: dict[str, Any] = {"observation": describe(observation), "action": describe(action)}
        if isinstance(self.actions, JointActions):
            self._description["joint_actions"] = {"has_joint_masks": self.actions.has_joint_masks}
        if isinstance(action, spaces.Box):  # its bounds are part of the policy, so each is kept
            self._description["action"] |= {"low": action.low.tolist(), "high": action.high.tolist()}

        everything = list(walk(observation))
        self.text_parts = [label(path) for path, space in everything if is_text(space)]
        self._tuples = [(path, len(space)) for path, space in everything if isinstance(space, spaces.Tuple)]
        arrays = [(path, space) for path, space in everything if children(space) is None and not is_text(space)]
        if not arrays:
            raise UserError(
                "Empty or Text observations have no numbers to learn from. Wrap the environment to give some."
            )
        if self.num_actions > MAX_ACTIONS or sum(spaces.flatdim(space) for _, space in arrays) > MAX_STATES:
            raise UserError(
                f"This environment is too large: the limits are {MAX_ACTIONS:,} actions, "
                f"and {MAX_STATES:,} states or numbers in an observation."
            )
        self.is_nested = children(observation) is not None
        if flatten is None:
            flatten = not any(is_image(space, path) for path, space in arrays)
        self.flatten = flatten or not self.is_nested
        self._lay_out([part_for(space, path, channels_last, self.flatten) for path, space in arrays], channels_last)

    def _lay_out(self, parts: list[Part], channels_last: bool | None) -> None:
        if not self.flatten:  # what is standardised comes first in a row, and images come last
            parts.sort(key=lambda part: (not part.is_measurement, isinstance(part, Image), part.dtype == np.uint8))
        self.parts, self.images = parts, [part for part in parts if isinstance(part, Image)]
        self.shapes = nest(self.observation, {part.path: part.shape for part in parts})
        whole = None if self.is_nested else parts[0]
        self._whole = whole if isinstance(whole, Numbers | StateNumber) else None  # needs no joining or conversion
        self.scale = whole.scale if isinstance(whole, Numbers) and whole.dtype == np.uint8 else 1.0
        self.packing: Packing | None = None
        self.channels_last: bool | None = False
        self.discrete_sizes: list[int] = []  # empty unless every part is discrete
        if not self.flatten:
            self.packing = Packing(*([p.shape for p in parts if p.dtype == dtype] for dtype in (np.float32, np.uint8)))
            self.kind, self.shape, self.dtype = "parts", (self.packing.size,), np.uint8
            self.channels_last = channels_last
            self._description |= {"flatten": False, "channels_last": channels_last}
        elif isinstance(whole, Image):
            self.kind, self.shape, self.dtype = "image", whole.shape, whole.dtype
            self.channels_last = self._description["channels_last"] = whole.channels_last
        else:
            self.kind = "discrete" if isinstance(whole, StateNumber) else "vector"
            self.shape, self.dtype = (size_of(parts),), parts[0].dtype
            sizes = [part.sizes if isinstance(part, OneHots | StateNumber) else [] for part in parts]
            self.discrete_sizes = [size for each in sizes for size in each] if all(sizes) else []

    def suggested_scale(self) -> float:
        """For a lone image whose pixels are not stored as bytes. A wider bound than theirs may be a mere guess."""
        has_float_pixels = self.kind == "image" and self.dtype != np.uint8 and self.images[0].highest <= 255
        return self.images[0].scale if has_float_pixels else 1.0

    def frame_shape(self, stack: int) -> Shape:
        """Of one of the `stack` frames that make up an observation."""
        return (self.shape[0] // stack, *self.shape[1:])

    def finite_bounds(self) -> list[tuple[float, float]]:
        """The range of each number of a vector, or nothing if any is unbounded."""
        box = spaces.flatten_space(spaces.Tuple(part.space for part in self.parts))
        assert isinstance(box, spaces.Box)
        bounds = np.stack([box.low, box.high], axis=1).astype(float)
        return [(low, high) for low, high in bounds.tolist()] if (np.abs(bounds) < UNBOUNDED).all() else []

    def encode(self, observation: Any, batch: Shape = ()) -> Array:
        """An observation as the environment gives it, in `shape` and `dtype`. It may share that one's memory.

        With a `batch` of (N,) it takes and gives N of them, as Gymnasium's vector environments stack them.
        """
        if (whole := self._whole) is not None:
            return whole.arrange(whole.read(observation, batch))
        arranged = [part.arrange(part.read(find(observation, part.path), batch)) for part in self.parts]
        for path, length in self._tuples:
            require_length(observation, path, length)
        return self.join(arranged, batch)

    def join(self, arranged: Sequence[Array], batch: Shape = ()) -> Array:
        """The rest of `encode`, for what each of `parts` has read and arranged."""
        if self.packing:
            return self.packing.pack(arranged, batch)
        return arranged[0] if self._whole else np.concatenate(arranged, -1, dtype=np.float32)

    def split(self, observations: Any) -> Any:
        """Takes packed `observations` in shape [batch, byte] apart, into the space's own dicts and tuples.

        Each part is a view in shape [batch, *its entry in `shapes`]. Images of bytes are bytes, and the rest is
        float32. Observations of the other three kinds pass through unchanged.
        """
        if self.packing is None:
            return observations
        views = zip(self.parts, self.packing.views(observations), strict=True)
        return nest(self.observation, {part.path: view for part, view in views})

    def floats(self, encoded: Array) -> Array:
        """Those of the numbers that may not be finite."""
        return self.packing.sections(encoded)[0] if self.packing else encoded

    def matches(self, other: Self) -> bool:
        """Whether a network made for one fits the other. The bounds of observations do not matter."""
        if self.observation.shape == other.observation.shape:
            other = other.read_as(self.channels_last, self.flatten)
        same_states = self.kind != "discrete" or self.observation == other.observation
        same_actions = self._description["action"] == other._description["action"]
        return same_states and same_actions and self._layout() == other._layout()

    def _layout(self) -> tuple[Any, ...]:
        parts = [(part.name, part.shape, part.dtype) for part in self.parts] if self.packing else []
        return self.kind, self.shape, self.dtype, parts

    def read_as(self, channels_last: bool | None = None, flatten: bool | None = None) -> Self:
        """The same spaces, with those arguments changed that are not None."""
        wanted = (
            self.channels_last if channels_last is None else channels_last,
            self.flatten if flatten is None else flatten,
        )
        if wanted == (self.channels_last, self.flatten):
            return self
        return type(self)(self.observation, self.actions, *wanted)

    def with_actions(self, action: gym.Space[Any] | Actions) -> Self:
        return type(self)(self.observation, action, self.channels_last, self.flatten)

    def __str__(self) -> str:
        if self.packing:
            return f"parts of shapes {self.shapes} and {self.actions}"
        observations = self.observation if self.kind == "discrete" else f"{self.kind}s of shape {self.shape}"
        return f"{observations} and {self.actions}"

    def to_json(self) -> dict[str, Any]:
        return self._description

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Self:
        """What a description leaves out is read as in formats 1 and 2."""
        shape = description["observation"].get("shape", ())
        shorter_end_is_last = len(shape) >= 3 and shape[-1] < shape[-3]
        reading = description.get("channels_last", shorter_end_is_last), description.get("flatten", True)
        space, joint = rebuild(description["action"]), description.get("joint_actions")
        actions = space if joint is None else JointActions(MultiActions(space), **joint)
        return cls(rebuild(description["observation"]), actions, *reading)


def size_of(parts: Sequence[Part]) -> int:
    """How many numbers they give a network."""
    return sum(math.prod(part.shape) for part in parts)
