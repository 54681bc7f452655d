"""The environment that a saved policy or run names."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from drl.algorithms import Algorithm
from drl.envs import EnvFunction, EnvSource
from drl.envs.names import import_requested, require_permission
from drl.envs.substitutes import find_substitute


def saved_source(
    config: Algorithm,
    env: str | os.PathLike[str] | EnvFunction | None,
    imports: Collection[str],
    env_options: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
) -> EnvSource:
    """The environment that a saved file names, or one that the user names in its place.

    The saved options and step limit carry over to that one, unless it replaces them or cannot take them.
    `env_options` and `max_episode_steps` replace them too.
    """
    import_requested(imports)
    if env is None:
        require_permission(config.env, imports)
    return find_substitute(
        env, config.env, config.env_options, config.max_episode_steps, env_options, max_episode_steps
    )
