"""From what a user calls an environment, to its source."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from drl.core.errors import UserError
from drl.envs import names
from drl.envs.ale.source import AtariSource
from drl.envs.batches.opening import Lender, opener_for, refuse_other_batches
from drl.envs.batches.source import BatchSource
from drl.envs.gym import Env
from drl.envs.gym_source import GymSource, limited, maze_source, registered, registered_spec
from drl.envs.options import read_words
from drl.envs.source import EnvFunction, EnvSource

LONGEST_EPISODE_STEPS = 100_000_000


def find_env(
    env: str | os.PathLike[str] | EnvFunction,
    options: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    *,
    as_saved: bool = False,
) -> EnvSource:
    """`env` is a Gymnasium id, `module:Id`, an Atari game however spelt, a maze file, or a function.

    It may also be a Gymnasium vector environment, or a function that makes one.

    Words such as "no" in `options` are read as flags, unless the options are `as_saved` by a run.
    """
    options = dict(options or {})
    if max_episode_steps is not None and not 1 <= max_episode_steps <= LONGEST_EPISODE_STEPS:
        raise UserError(f"max_episode_steps must be from 1 to {LONGEST_EPISODE_STEPS:,}, not {max_episode_steps}.")
    if "max_episode_steps" in options:
        raise UserError("max_episode_steps is a setting of its own. Move it out of env_options.")
    if isinstance(env, str | os.PathLike):
        name = os.fspath(env).strip()
        if found := names.atari_game(name):
            return AtariSource(*found, options, max_episode_steps)
        if name not in gym.registry and names.is_maze_file(name):
            return maze_source(name, options, max_episode_steps)
        if not as_saved:
            options = read_words(options, registered_spec(name))
        return GymSource(name, registered(name, options), options, max_episode_steps)
    refuse_other_batches(env)
    if isinstance(env, gym.Env) or not (callable(env) or isinstance(env, gym.vector.VectorEnv)):
        raise UserError("env must be an id, or a function that makes the environment: env=lambda: MyEnv().")
    if options:
        raise UserError("env_options go with an id. Give a function its arguments yourself.")
    if isinstance(env, gym.vector.VectorEnv):
        return BatchSource(Lender(env), max_episode_steps)
    unused: list[Any] = [env()]
    refuse_other_batches(unused[0])
    if isinstance(unused[0], gym.vector.VectorEnv):
        return BatchSource(opener_for(env, unused.pop()), max_episode_steps)
    make: EnvFunction = env
    return GymSource(None, lambda limit, **_: limited(unused.pop() if unused else make(), limit), {}, max_episode_steps)


def make_env(env: str | os.PathLike[str] | EnvFunction, *, max_episode_steps: int | None = None, **options: Any) -> Env:
    """Makes a Gymnasium environment whose observations a policy accepts. An action mask is in `info["action_mask"]`.

    Atari comes preprocessed: by default an observation is a stack of grey frames, as bytes in shape [4, 84, 84].

    Args:
        env: A Gymnasium id, "module:Id", an Atari game, a maze file, or a function that makes an environment.
        max_episode_steps: Truncates each episode after this many steps. The default is the environment's own limit,
            or else 10,000.
        options: Keywords for the id's environment, as in the setting `env_options`. With `render_mode="rgb_array"`,
            an Atari game's `render` gives the screen in colour.
    """
    # Other environments take `render_mode` themselves. For Atari it is no option, since a run must not save it.
    is_atari = isinstance(env, str | os.PathLike) and names.atari_game(os.fspath(env).strip())
    render_mode = options.pop("render_mode", None) if is_atari else None
    if render_mode not in (None, "rgb_array"):
        raise UserError(
            f'Atari\'s render_mode must be "rgb_array", not {render_mode!r}. '
            "For a window, wrap that environment in gymnasium.wrappers.HumanRendering."
        )
    source = find_env(env, options, max_episode_steps)
    return (source.rendering() if render_mode else source).single()
