"""From what a user calls an environment, to the means of making it."""

import copy
import dataclasses
import difflib
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from drl.core.errors import UserError
from drl.envs import atari, names
from drl.envs.gym import Env, GymVector
from drl.envs.spaces import Spaces
from drl.envs.subprocesses import SubprocessVector
from drl.envs.vector import VectorEnv
from drl.problems.layouts import read_layout
from drl.problems.maze import Maze
from drl.problems.maze_env import MazeEnv

EnvFunction: TypeAlias = Callable[[], Env]
_Maker: TypeAlias = Callable[..., Env]  # from a step limit or None, and any further options

DEFAULT_MAX_EPISODE_STEPS = 10_000  # for environments that register no limit of their own
LONGEST_EPISODE_STEPS = 100_000_000

_TOY_TEXT_ACTIONS = {
    "FrozenLakeEnv": ["left", "down", "right", "up"],
    "CliffWalkingEnv": ["up", "right", "down", "left"],
    "BlackjackEnv": ["stick", "hit"],
    "TaxiEnv": ["south", "north", "east", "west", "pick up", "drop off"],
}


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


def find_env(
    env: str | os.PathLike[str] | EnvFunction,
    options: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
) -> EnvSource:
    """`env` is a Gymnasium id, `module:Id`, an Atari game however spelt, a maze file, or a function."""
    options = dict(options or {})
    if max_episode_steps is not None and not 1 <= max_episode_steps <= LONGEST_EPISODE_STEPS:
        raise UserError(f"max_episode_steps must be from 1 to {LONGEST_EPISODE_STEPS:,}, not {max_episode_steps}.")
    if "max_episode_steps" in options:
        raise UserError("max_episode_steps is a setting of its own. Move it out of env_options.")
    if isinstance(env, str | os.PathLike):
        name = os.fspath(env).strip()
        if found := names.atari_game(name):
            return _AtariSource(*found, options, max_episode_steps)
        if name not in gym.registry and names.is_maze_file(name):
            return _maze_source(name, options, max_episode_steps)
        return _GymSource(name, _registered(name, options), options, max_episode_steps)
    if isinstance(env, gym.Env) or not callable(env):
        raise UserError("env must be an id, or a function that makes the environment: env=lambda: MyEnv().")
    if options:
        raise UserError("env_options go with an id. Give a function its arguments yourself.")
    return _GymSource(None, lambda limit, **_: _limited(env(), limit), options, max_episode_steps)


def make_env(env: str | os.PathLike[str] | EnvFunction, *, max_episode_steps: int | None = None, **options: Any) -> Env:
    """A Gymnasium environment whose observations a policy accepts. Atari comes preprocessed and stacked."""
    return find_env(env, options, max_episode_steps).single()


class _AtariSource(EnvSource):
    def __init__(self, game: str, protocol: atari.Protocol, options: dict[str, Any], limit: int | None) -> None:
        self.options = dict(options)
        full_action_space = options.pop("full_action_space", False)
        if options or not isinstance(full_action_space, bool):
            raise UserError(
                "Atari's only env_option is full_action_space, true or false. The id chooses the protocol: "
                "ALE/Pong-v5 is sticky and PongNoFrameskip-v4 is classic."
            )
        title = atari.playable_games()[game]
        self.name = f"ALE/{title}-v5" if protocol == "sticky" else f"{title}NoFrameskip-v4"
        self.protocol, self.stack = protocol, atari.STACK
        self.max_episode_steps = limit or atari.MAX_EPISODE_STEPS
        self.frames_per_second = atari.AtariEnv.metadata["render_fps"]
        self._game = game
        self._render_mode: str | None = None
        self._options: dict[str, Any] = {
            "protocol": protocol,
            "full_action_space": full_action_space,
            "max_episode_steps": self.max_episode_steps,
        }
        with closing(atari.AtariVector(game, 1, **self._options)) as probe:
            self.spaces, self.action_names = probe.spaces, probe.action_names

    def single(self) -> Env:
        return FrameStackObservation(atari.AtariEnv(self._game, self._render_mode, **self._options), atari.STACK)

    def rendering(self, max_steps: int | None = None) -> EnvSource:
        source = copy.copy(self)
        source._render_mode = "rgb_array"
        source._options = self._options | {"max_episode_steps": _shortened(self.max_episode_steps, max_steps)}
        return source

    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        return atari.AtariVector(self._game, num_envs, threads=threads, **self._options)


class _GymSource(EnvSource):
    def __init__(self, name: str | None, make: _Maker, options: dict[str, Any], limit: int | None) -> None:
        self._make, self.options = make, options
        with closing(make(None)) as probe:
            self.spaces = Spaces(probe.observation_space, probe.action_space)
            self.name = name or names.function_name(probe, make)
            self.maze = probe.unwrapped.maze if isinstance(probe.unwrapped, MazeEnv) else None
            self.action_names = _action_names(probe, self.spaces)
            self.suggested_gamma = getattr(probe.unwrapped, "suggested_gamma", None)
            self.suggested_steps = getattr(probe.unwrapped, "suggested_steps", None)
            self.frames_per_second = probe.metadata.get("render_fps") or 30
            # An id can be asked to render. A function's environments must come that way.
            modes = probe.metadata.get("render_modes", ()) if name else [probe.render_mode]
            self._renders = "rgb_array" in modes
            self.max_episode_steps = limit or _own_limit(probe) or DEFAULT_MAX_EPISODE_STEPS

    def single(self) -> Env:
        return self._make(self.max_episode_steps)

    def rendering(self, max_steps: int | None = None) -> EnvSource:
        if not self._renders:
            raise UserError(f'{self.name} cannot be filmed: it does not render with render_mode="rgb_array".')
        if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            os.environ.setdefault("MUJOCO_GL", "egl")  # its default opens a window, and aborts if it cannot
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        source = copy.copy(self)
        source._make = partial(self._make, render_mode="rgb_array")
        source.max_episode_steps = _shortened(self.max_episode_steps, max_steps)
        return source

    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        if processes:
            return SubprocessVector(self.single, num_envs, self.spaces, processes)
        return GymVector([self.single() for _ in range(num_envs)])


def _maze_source(name: str, options: dict[str, Any], limit: int | None) -> EnvSource:
    """The layout becomes an option, so that a run and its policy never need the file again."""
    file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    if "layout" not in options:
        options["layout"] = read_layout(file)
    saved_name = file.name if file.name.lower().endswith(names.MAZE_SUFFIXES) else f"{file.name}.maze"
    return _GymSource(saved_name, _registered("drl/Maze-v0", options), options, limit)


def _registered(name: str, options: dict[str, Any]) -> _Maker:
    if name.startswith(names.FUNCTION_PREFIX):
        raise UserError("This run's environment came from a Python function. Pass it again from Python, as env=.")
    if (module := names.module_of(name)) is not None:
        names.import_user_module(module)
    env_id = name.rpartition(":")[2]
    if env_id not in gym.registry:
        known = {key.lower(): key for key in [*atari.playable_games(), *gym.registry]}
        nearest = difflib.get_close_matches(env_id.lower(), known, 1)
        advice = f"Did you mean {known[nearest[0]]}?" if nearest else "For one of your own, write module:Id."
        raise UserError(f"There is no environment or file called {env_id!r}. {advice}")

    spec = gym.spec(env_id)  # it travels with `make` to worker processes, whose registries may not have it
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        spec = dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]

    def make(limit: int | None, **further: Any) -> Env:
        try:
            return gym.make(spec, max_episode_steps=limit, **options | further)
        except UserError:
            raise
        except (gym.error.Error, ImportError) as error:
            raise UserError(f"Cannot make {env_id}: {error}") from error
        except (TypeError, ValueError, KeyError) as error:
            if not options:
                raise
            reason = str(error).partition(" was raised from")[0]  # Gymnasium appends every option's value
            raise UserError(f"{env_id} does not accept these env_options: {reason}") from error

    return make


def _shortened(limit: int, max_steps: int | None) -> int:
    if max_steps == 0:
        raise UserError("max_steps must be at least 1.")
    return min(limit, max_steps or limit)


def _limited(env: Env, limit: int | None) -> Env:
    if not isinstance(env, gym.Env):
        raise UserError(f"The environment function returned a {type(env).__name__}, not a Gymnasium Env.")
    return TimeLimit(env, limit) if limit else env


def _own_limit(env: Env) -> int | None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, TimeLimit):
            return env._max_episode_steps
        env = env.env
    return getattr(env, "suggested_max_episode_steps", None)


def _action_names(env: Env, spaces: Spaces) -> Sequence[str]:
    numbers = [str(spaces.first_action + action) for action in range(spaces.num_actions)]
    return getattr(env.unwrapped, "action_names", _TOY_TEXT_ACTIONS.get(type(env.unwrapped).__name__, numbers))
