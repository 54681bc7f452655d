"""Refusing wrappers that learn statistics as they go.

Each copy of the environment would learn its own. So evaluation and a saved policy would see other inputs than
training did. The agents' own normalisers are part of the policy.
"""

import copy
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from drl.core.errors import UserError
from drl.envs.gym import GymVector
from drl.envs.wrappers.conventions import score_recorder
from drl.envs.wrappers.layers import Env, is_users, layers

_TRIAL_STEPS = 3


def refuse_known_normalisers(env: Any) -> None:
    """Gymnasium's, and those made like them, round one environment or a vector environment."""
    learning = [layer for layer in layers(env) if getattr(layer, "update_running_mean", True)]
    for layer in learning:
        if hasattr(layer, "return_rms") and not score_recorder(layer):
            raise UserError(
                f"{type(layer).__name__} rescales rewards as it goes, so no two scores would compare. Remove it: "
                "deep recipes scale rewards themselves (rollout.normalise_rewards). Or put "
                "RecordEpisodeStatistics inside it, to report the real score."
            )
    for layer in learning:
        if hasattr(layer, "obs_rms"):
            raise _adapts(type(layer).__name__)


def refuse_normalisers(make: Callable[[], Env]) -> None:
    with closing(make()) as env:
        refuse_known_normalisers(env)
        first = _openings_after_play(env, 1)
    if not first:
        return
    with closing(make()) as env:  # a home-made normaliser shows one opening differently after different play
        second = _openings_after_play(env, 2)
    for (name, shown, circumstances), (_, other, others) in zip(first, second, strict=False):
        if data_equivalence(circumstances, others, exact=True) and not data_equivalence(shown, other, exact=True):
            raise _adapts(name)


def _adapts(wrapper: str) -> UserError:
    return UserError(
        f"{wrapper} adapts to the observations that it has seen, so evaluation and the saved policy would get "
        "other inputs than training did. Remove it. Policy gradients standardise observations inside the policy "
        "(actor_critic.normalise_observations), and any agent can scale them (features.scale). "
        "If it only keeps recent steps, clear them in its reset."
    )


def _openings_after_play(env: Env, seed: int) -> list[tuple[str, Any, Any]]:
    """For each wrapper that could keep statistics: its name, the opening that it shows, and all else that matters."""
    wrappers = [layer for layer in layers(env) if isinstance(layer, gym.Wrapper) and _may_keep_statistics(layer)]
    if not wrappers:
        return []
    fresh = [_opening(wrapper) for wrapper in wrappers]
    # The second play is the same in each trial. It clears what is merely left over, such as the last action.
    lengths = _play(env, seed), _play(env, 0)
    return [
        (type(wrapper).__name__, _opening(wrapper), (unplayed, _opening(wrapper.env), lengths))
        for wrapper, unplayed in zip(wrappers, fresh, strict=True)
    ]


def _play(env: Env, seed: int) -> int:
    envs, rng = GymVector([env]), np.random.default_rng(seed)
    step = envs.reset([seed])
    while step.length[0] < _TRIAL_STEPS and not step.last[0]:
        step = envs.step(envs.spaces.actions.random(step.mask, rng))
    return int(step.length[0])


def _may_keep_statistics(wrapper: gym.Wrapper[Any, Any, Any, Any]) -> bool:
    from drl.runtime.generators import GENERATOR_TYPES  # it needs PyTorch, which `drl list` does not wait for

    own = [value for name, value in vars(wrapper).items() if name not in vars(gym.Wrapper(wrapper.env))]
    return is_users(wrapper) and bool(own) and not any(isinstance(value, GENERATOR_TYPES) for value in own)


def _opening(env: Env) -> Any:
    from drl.runtime.generators import seeded_globals

    with seeded_globals(np.random.default_rng(0)):
        return copy.deepcopy(env.reset(seed=0)[0])
