"""The means of making one kind of environment, and what is known of it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self, TypeAlias

from drl.core.errors import UserError
from drl.envs.ale import atari
from drl.envs.gym import Env, GymVector
from drl.envs.names import FUNCTION_PREFIX, without_checksum
from drl.envs.spaces import Spaces
from drl.envs.vector import VectorEnv
from drl.envs.wrappers.layers import layers, without_order_check
from drl.envs.wrappers.own_generators import OwnGenerators
from drl.problems.maze import Maze

EnvFunction: TypeAlias = Callable[[], Any]  # it makes a Gymnasium environment, or a vector environment

# The environments that recipes have files for, as configs/NAME/FAMILY.toml.
_OWN_FAMILIES = {
    "drl/Maze-v0": "maze",
    "drl/RobotMaze-v0": "robotmaze",
    "drl/Bicycle-v0": "bicycle",
    "CartPole-v0": "cartpole",
    "CartPole-v1": "cartpole",
    "MountainCar-v0": "mountaincar",
    "Swimmer-v4": "swimmer",
    "Swimmer-v5": "swimmer",
}


class EnvSource(ABC):
    """Makes one kind of environment, singly for playing and in batches for training."""

    name: str
    options: dict[str, Any]
    spaces: Spaces
    max_episode_steps: int
    own_limit: int | None = None  # the step limit that the environment comes with
    action_names: Sequence[str] = ()
    suggested_gamma: float | None = None
    suggested_steps: int | None = None
    protocol: atari.Protocol | None = None  # set for Atari, with or without a user's wrappers, and only for Atari
    life_loss_ends_episode = False
    has_plain_resets = False  # whether a seeded reset is known to leave nothing of earlier episodes
    has_emulators = False  # whether `vector` is far quicker than single environments
    waits_for_player = False  # whether a picture that stands still is known to stay so, while the action is held
    maze: Maze | None = None
    stack = 1  # frames in an observation
    batch_size = 0  # of a vector environment that comes as one
    lanes = 1  # a batch's rows for each environment
    frames_per_second: float  # of a video with one frame for each step

    @abstractmethod
    def single(self) -> Env: ...

    @contextmanager
    def probe(self) -> Iterator[tuple[list[Any], VectorEnv]]:
        """One to try out: its layers, from the outermost wrapper to the core, and a batch that steps it."""
        with closing(self.single()) as env:
            yield layers(env), GymVector([env], self.spaces)

    def repeatable(self) -> Env:
        """One whose seed also decides what it draws from the global generators."""
        runs_users_code = self.name.startswith(FUNCTION_PREFIX) or not self.has_plain_resets
        return OwnGenerators(self.single()) if runs_users_code else without_order_check(self.single())

    def several(self, count: int) -> list[Env]:
        with ExitStack() as opened:
            envs = [opened.enter_context(closing(self.repeatable()))]
            try:
                while len(envs) < count:
                    envs.append(opened.enter_context(closing(self.repeatable())))
            except Exception as error:
                raise UserError(
                    f"Copy {len(envs) + 1} of {self.name} could not be opened: {error!r}. "
                    f"If no more can be open at once, set num_envs to {len(envs)}."
                ) from error
            opened.pop_all()
        return envs

    @abstractmethod
    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        """Emulators run on `threads`. Other environments run in `processes`, or with none in this process."""

    @abstractmethod
    def rendering(self, max_steps: int | None = None) -> "EnvSource":
        """The same environments, with a `render` that gives RGB frames, and episodes of at most `max_steps`."""

    def require_trainable(self) -> None:  # noqa: B027 (only a user's wrappers can be at fault)
        """Refuses what would give a new run misleading scores."""

    def with_spaces(self, spaces: Spaces) -> Self:
        """The same environments, with their observations or actions read in another way."""
        source = copy.copy(self)
        source.spaces = spaces
        if spaces.actions.layout != self.spaces.actions.layout:
            source.action_names = spaces.actions.names()
        return source

    def for_run(self, spaces: Spaces, *, life_loss_ends_episode: bool, share_frames: bool) -> Self:
        """The same environments, read as a run's settings say."""
        source = self.with_spaces(spaces)
        source.life_loss_ends_episode = life_loss_ends_episode
        if not self.has_emulators and not (share_frames and source.spaces.shape == self.spaces.shape):
            source.stack = 1
        return source

    @property
    def families(self) -> list[str]:
        """Which of a recipe's files suit it, best first: one for this environment, or for its spaces."""
        if self.protocol:
            return ["atari"]
        # A function counts as the registered environment that it wraps.
        env_id = without_checksum(self.name).removeprefix(FUNCTION_PREFIX).rpartition(":")[2]
        if images := self.spaces.images:
            is_minigrid = env_id.startswith(("MiniGrid-", "BabyAI-")) and all(image.may_hold_codes for image in images)
            return ["minigrid", "image"] if is_minigrid else ["image"]
        own = "maze" if self.maze is not None and "layout" in self.options else _OWN_FAMILIES.get(env_id)
        return [*filter(None, [own]), self.spaces.actions.family or self.spaces.kind]


def shortened(limit: int, max_steps: int | None) -> int:
    if max_steps == 0:
        raise UserError("max_steps must be at least 1.")
    return min(limit, max_steps or limit)
