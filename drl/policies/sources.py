"""The environment that a saved policy or run names."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from drl.algorithms import Algorithm
from drl.core.errors import UserError
from drl.envs import EnvFunction, EnvSource
from drl.envs.names import FUNCTION_PREFIX, import_requested, require_permission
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


def scored_source(
    config: Algorithm,
    env: str | os.PathLike[str] | EnvFunction | None,
    imports: Collection[str],
    env_options: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
) -> EnvSource:
    """As `saved_source`, but by default the environment that the run's own scores are of."""
    if env is None and config.eval_env:
        if config.eval_env.startswith(FUNCTION_PREFIX):
            raise UserError(
                "This run was scored in an eval_env that came from a Python function. Give that function, or any "
                f"other environment, as env. The run was trained on {config.env}."
            )
        require_permission(config.eval_env, imports)
        env, env_options = config.eval_env, {**config.eval_env_options, **(env_options or {})}
    return saved_source(config, env, imports, env_options, max_episode_steps)


def eval_env_source(
    config: Algorithm, given: str | os.PathLike[str] | EnvFunction | None, imports: Collection[str]
) -> EnvSource | None:
    """A run's `eval_env`, if it is to evaluate in one. A function must be `given` again."""
    if given is not None:
        return saved_source(config, given, imports, config.eval_env_options)
    if not (config.eval_env and config.eval.episodes):
        return None
    if config.eval_env.startswith(FUNCTION_PREFIX):
        raise UserError("This run's eval_env came from a Python function. Pass it again from Python, as eval_env=.")
    return scored_source(config, None, imports)
