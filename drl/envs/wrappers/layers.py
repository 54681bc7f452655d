"""An environment as a stack of wrappers round a core, some of them a library's and some the user's."""

from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

Env: TypeAlias = gym.Env[Any, Any]


class Unlisted(gym.Wrapper[Any, Any, Any, Any]):
    """Stays out of the spec, so that `gymnasium.make(env.spec)` still works."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the core, of one environment or a vector environment."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else [env]


def is_users(thing: object) -> bool:
    """Whether its class comes from code whose behaviour drl does not know."""
    return type(thing).__module__.partition(".")[0] not in ("drl", "gymnasium", "ale_py")


def has_plain_resets(env: Env) -> bool:
    """Whether a seeded reset is known to leave nothing of earlier episodes. Box2D's worlds, for one, keep some."""
    plain_cores = ("drl.", "gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.mujoco")
    return type(env.unwrapped).__module__.startswith(plain_cores) and not any(
        is_users(layer) or hasattr(layer, "update_running_mean") for layer in layers(env)
    )


def without_order_check(env: Env) -> Env:
    """drl's loops always reset first. Gymnasium's check of that takes a twentieth of a tabular step."""
    for layer in layers(env):
        if isinstance(layer, gym.Wrapper) and type(layer.env) is gym.wrappers.OrderEnforcing:
            layer.env = layer.env.env
    return env
