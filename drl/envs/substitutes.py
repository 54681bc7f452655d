"""An environment in place of a run's own. What the run was given carries over, unless replaced or inapplicable."""

import os
from typing import Any

import gymnasium as gym

from drl.envs import names
from drl.envs.ale import atari
from drl.envs.finding import find_env
from drl.envs.gym_source import DEFAULT_MAX_EPISODE_STEPS, registered_spec
from drl.envs.options import applicable
from drl.envs.source import EnvFunction, EnvSource

_MAZE_IDS = ("drl/Maze-v0", "drl/RobotMaze-v0")
_LAYOUT_OPTIONS = ("layout", "size", "seed")


def find_substitute(
    env: str | os.PathLike[str] | EnvFunction, name: str, options: dict[str, Any], limit: int
) -> EnvSource:
    """`name`, `options` and `limit` are the run's."""
    is_named = isinstance(env, str | os.PathLike)
    carried = _options_for(os.fspath(env).strip(), name, options) if isinstance(env, str | os.PathLike) else {}
    source = find_env(env, carried, as_saved=True)
    if source.max_episode_steps == limit:
        return source
    if _id(source.name) == _id(name):
        keeps_limit = True
    elif (default := _default_limit(name, options)) is None:
        keeps_limit = source.own_limit is None
    else:  # a function that sets a limit of its own has replaced the run's
        keeps_limit = limit != default and (is_named or source.own_limit in (None, default))
    return find_env(env, carried, limit, as_saved=True) if keeps_limit else source


def _id(name: str) -> str:
    return name.rpartition(":")[2]


def _is_maze(name: str) -> bool:
    return name in _MAZE_IDS or (name not in gym.registry and names.is_maze_file(name))


def _options_for(new: str, old: str, options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return {}
    if game := names.atari_game(new):
        if not names.atari_game(old):
            return {}
        offered = atari.variants(game[0]) if options.keys() & {"mode", "difficulty"} else {}
        return {key: value for key, value in options.items() if value in offered.get(key, [value])}
    if _is_maze(new) and not (new == old and new in _MAZE_IDS):
        return {key: value for key, value in options.items() if key not in _LAYOUT_OPTIONS and _is_maze(old)}
    return applicable(options, gym.registry.get(_id(old)), registered_spec(new))


def _default_limit(name: str, options: dict[str, Any]) -> int | None:
    """The limit that the run would have had unasked, where that is known without running the user's code."""
    if names.atari_game(name):
        return atari.MAX_EPISODE_STEPS
    if _is_maze(name):
        return find_env(name, options, as_saved=True).max_episode_steps
    spec = gym.registry.get(_id(name))
    return None if spec is None else spec.max_episode_steps or DEFAULT_MAX_EPISODE_STEPS
