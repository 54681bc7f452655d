"""An environment in place of a run's own. What the run was given carries over, unless replaced or inapplicable."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from drl.envs import names
from drl.envs.ale import atari
from drl.envs.finding import find_env
from drl.envs.gym_source import DEFAULT_MAX_EPISODE_STEPS, registered_spec
from drl.envs.options import applicable, read_words
from drl.envs.source import EnvFunction, EnvSource

_MAZE_IDS = ("drl/Maze-v0", "drl/RobotMaze-v0")
_LAYOUT_OPTIONS = ("layout", "size", "seed")


def find_substitute(
    env: str | os.PathLike[str] | EnvFunction | None,
    name: str,
    options: dict[str, Any],
    limit: int,
    new_options: Mapping[str, Any] | None = None,
    new_limit: int | None = None,
) -> EnvSource:
    """`name`, `options` and `limit` are the run's, and an `env` of None is its own. The new ones are the user's."""
    if env is None:
        env, carried, new_limit = name, options, limit if new_limit is None and not new_options else new_limit
    else:
        carried = _options_for(os.fspath(env).strip(), name, options) if isinstance(env, str | os.PathLike) else {}
    is_named = isinstance(env, str | os.PathLike)
    if new_options:
        is_id = isinstance(env, str) and not names.atari_game(env) and (env in gym.registry or not _is_maze(env))
        carried = carried | (read_words(new_options, registered_spec(str(env))) if is_id else dict(new_options))
    if new_limit is not None:
        return find_env(env, carried, new_limit, as_saved=True)
    source = find_env(env, carried, as_saved=True)
    if source.max_episode_steps == limit:
        return source
    if _id(source.name) == _id(name) and not (new_options and _is_maze(name)):  # a maze's limit follows its size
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
