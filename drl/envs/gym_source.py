"""A Gymnasium id, a maze file or a function, as a source of environments."""

import copy
import dataclasses
import difflib
import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from drl.core.errors import UserError
from drl.envs import names
from drl.envs.actions import MultiActions, suited_to_mask
from drl.envs.ale import atari, wrapped
from drl.envs.gym import SAME_OBJECT, Env, GymVector
from drl.envs.source import EnvSource, shortened
from drl.envs.spaces import MASK_KEY, Spaces
from drl.envs.subprocesses import SubprocessVector
from drl.envs.vector import VectorEnv
from drl.envs.wrappers.conventions import conventional
from drl.envs.wrappers.layers import has_plain_resets
from drl.envs.wrappers.normalisers import refuse_normalisers
from drl.problems.layouts import read_layout
from drl.problems.maze_env import MazeEnv

_Maker: TypeAlias = Callable[..., Env]  # from a step limit or None, and any further options

DEFAULT_MAX_EPISODE_STEPS = 10_000  # for environments that register no limit of their own

_TOY_TEXT_ACTIONS = {
    "FrozenLakeEnv": ["left", "down", "right", "up"],
    "CliffWalkingEnv": ["up", "right", "down", "left"],
    "BlackjackEnv": ["stick", "hit"],
    "TaxiEnv": ["south", "north", "east", "west", "pick up", "drop off"],
}


class GymSource(EnvSource):
    def __init__(self, name: str | None, make: _Maker, options: dict[str, Any], limit: int | None) -> None:
        self._make, self.options = make, options
        if name is None:
            with closing(make(None)) as first:  # one after the other: a simulator may allow only one open copy
                first_traits = names.traits(first)
        with closing(make(None)) as probe:
            self.name = name or names.function_name(probe.unwrapped, first_traits & names.traits(probe))
            self._is_one_object = name is None and first.unwrapped is probe.unwrapped
            for space in ("observation_space", "action_space"):
                if not hasattr(probe, space):
                    raise UserError(f"{type(probe.unwrapped).__name__} has no {space}. Set self.{space} in __init__.")
            self.spaces = Spaces(probe.observation_space, probe.action_space)
            self.maze = probe.unwrapped.maze if isinstance(probe.unwrapped, MazeEnv) else None
            self.suggested_gamma = getattr(probe.unwrapped, "suggested_gamma", None)
            self.suggested_steps = getattr(probe.unwrapped, "suggested_steps", None)
            self.frames_per_second = probe.metadata.get("render_fps") or 30
            # An id can be asked to render. A function's environments must come that way.
            modes = probe.metadata.get("render_modes", ()) if name else [probe.render_mode]
            self._renders = "rgb_array" in modes
            self.has_plain_resets, self.protocol = has_plain_resets(probe), wrapped.protocol_of(probe)
            self.life_loss_ends_episode = self.protocol == "classic"
            # ALE cuts its own games, at a number of frames that a step may be a single one of.
            self.own_limit = _own_limit(probe) or (atari.MAX_EPISODE_FRAMES if self.protocol else None)
            self.max_episode_steps = limit or self.own_limit or DEFAULT_MAX_EPISODE_STEPS
            if self.protocol:
                self.stack = wrapped.stack_depth(conventional(probe))
            if isinstance(actions := self.spaces.actions, MultiActions):
                self.spaces = self.spaces.with_actions(suited_to_mask(actions, _opening_mask(probe)))
            self.action_names = action_names(probe.unwrapped, self.spaces)

    def single(self) -> Env:
        return conventional(self._make(self.max_episode_steps))

    def require_trainable(self) -> None:
        if self._is_one_object:  # an evaluation would reset it in the middle of a training episode
            raise UserError(SAME_OBJECT)
        if self.protocol:
            with closing(self.single()) as env:
                wrapped.refuse_episodic_lives(env)
        if not self.has_plain_resets:
            refuse_normalisers(self.single)

    def rendering(self, max_steps: int | None = None) -> EnvSource:
        if not self._renders:
            raise UserError(f'{self.name} gives no video: it does not render with render_mode="rgb_array".')
        source = copy.copy(self)
        source._make = partial(self._make, render_mode="rgb_array")
        source.max_episode_steps = shortened(self.max_episode_steps, max_steps)
        return source

    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        if processes:
            return SubprocessVector(self.vector, num_envs, self.spaces, processes, self.stack)
        envs = GymVector(self.several(num_envs), self.spaces, report_lost_lives=self.life_loss_ends_episode)
        return wrapped.NewestFrames(envs, self.stack) if self.stack > 1 else envs


def maze_source(name: str, options: dict[str, Any], limit: int | None) -> EnvSource:
    """The layout becomes an option, so that a run and its policy never need the file again."""
    file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    if "layout" not in options:
        options["layout"] = read_layout(file)
    saved_name = file.name if file.name.lower().endswith(names.MAZE_SUFFIXES) else f"{file.name}.maze"
    return GymSource(saved_name, registered("drl/Maze-v0", options), options, limit)


def registered_spec(name: str) -> EnvSpec:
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
    return gym.spec(env_id)


def registered(name: str, options: dict[str, Any]) -> _Maker:
    spec = registered_spec(name)  # it travels with `make` to worker processes, whose registries may not have it
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        spec = dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]

    # Gymnasium's checker would answer a bad observation first, with an assertion. `Spaces` checks every one.
    def make(limit: int | None, **further: Any) -> Env:
        try:
            return gym.make(spec, max_episode_steps=limit, **{"disable_env_checker": True} | options | further)
        except UserError:
            raise
        except (gym.error.Error, ImportError) as error:
            raise UserError(f"Cannot make {spec.id}: {error}") from error
        except (TypeError, ValueError, KeyError) as error:
            if not options:
                raise
            reason = str(error).partition(" was raised from")[0]  # Gymnasium appends every option's value
            raise UserError(f"{spec.id} does not accept these env_options: {reason}") from error

    return make


def limited(env: Env, limit: int | None) -> Env:
    if not isinstance(env, gym.Env):
        raise UserError(f"The environment function returned a {type(env).__name__}, not a Gymnasium Env.")
    return TimeLimit(env, limit) if limit else env


def _own_limit(env: Env) -> int | None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, TimeLimit):
            return env._max_episode_steps
        env = env.env
    return getattr(env, "suggested_max_episode_steps", None)


def _opening_mask(env: Env) -> Any:
    from drl.runtime.generators import seeded_globals  # it needs PyTorch, which `drl list` does not wait for

    with suppress(Exception), seeded_globals(np.random.default_rng(0)):  # training reports an environment's errors
        return conventional(env).reset(seed=0)[1].get(MASK_KEY)
    return None


def action_names(core: Any, spaces: Spaces) -> Sequence[str]:
    given: Any = getattr(core, "action_names", _TOY_TEXT_ACTIONS.get(type(core).__name__, ()))
    return given if hasattr(given, "__len__") and len(given) == spaces.num_actions else spaces.actions.names()
