"""The means of making one kind of environment, and what is known of it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from drl.core.errors import UserError
from drl.envs import atari
from drl.envs.gym import Env
from drl.envs.spaces import Spaces
from drl.envs.vector import VectorEnv
from drl.problems.maze import Maze

EnvFunction: TypeAlias = Callable[[], Env]


class EnvSource(ABC):
    """Makes one kind of environment, singly for playing and in batches for training."""

    name: str
    options: dict[str, Any]
    spaces: Spaces
    max_episode_steps: int
    action_names: Sequence[str] = ()
    suggested_gamma: float | None = None
    suggested_steps: int | None = None
    protocol: atari.Protocol | None = None  # set for Atari, and only for Atari
    has_emulators = False  # whether `vector` is far quicker than single environments
    waits_for_player = False  # whether a picture that stands still is known to stay so, while the action is held
    maze: Maze | None = None
    stack = 1  # frames in an observation
    frames_per_second: float  # of a video with one frame for each step

    @abstractmethod
    def single(self) -> Env: ...

    @abstractmethod
    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        """Emulators run on `threads`. Other environments run in `processes`, or with none in this process."""

    @abstractmethod
    def rendering(self, max_steps: int | None = None) -> "EnvSource":
        """The same environments, with a `render` that gives RGB frames, and episodes of at most `max_steps`."""

    @property
    def families(self) -> list[str]:
        """Which of a recipe's files suit it, best first: one for this environment, or for its spaces."""
        if self.protocol:
            return ["atari"]
        own_name = "maze" if "layout" in self.options else re.sub(r".*[:/]|-v\d+.*", "", self.name).lower()
        if self.spaces.kind == "image":
            return ["image"]
        return [own_name, "continuous" if self.spaces.continuous else self.spaces.kind]


def shortened(limit: int, max_steps: int | None) -> int:
    if max_steps == 0:
        raise UserError("max_steps must be at least 1.")
    return min(limit, max_steps or limit)
