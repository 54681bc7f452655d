"""The environment that a saved policy or run names."""

import os
from collections.abc import Collection
from typing import Any

from drl.algorithms import Algorithm
from drl.core.errors import UserError
from drl.envs import EnvFunction, EnvSource, find_env
from drl.envs.names import import_requested, module_list, module_of
from drl.envs.substitutes import find_substitute


def saved_source(
    config: Algorithm, env: str | os.PathLike[str] | EnvFunction | None, imports: Collection[str]
) -> EnvSource:
    """The environment that a saved file names, or one that the user names in its place.

    The saved options and step limit carry over to that one, unless it replaces them or cannot take them.
    """
    import_requested(imports)
    if env is None:
        require_permission(config.env, imports)
        return find_env(config.env, config.env_options, config.max_episode_steps, as_saved=True)
    return find_substitute(env, config.env, config.env_options, config.max_episode_steps)


def require_permission(env: Any, imports: Collection[str]) -> None:
    """Importing runs code, so a file alone can never ask for it."""
    if isinstance(env, str) and (module := module_of(env)) is not None and module not in module_list(imports):
        raise UserError(
            f"The environment {env!r} needs the module {module!r}, and a file cannot import code by itself. "
            f"If you trust it, add --import {module} (in Python, imports=[{module!r}])."
        )
