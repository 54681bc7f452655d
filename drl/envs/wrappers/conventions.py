"""The several ways in which environments give masks and scores, turned into one: `info`."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from drl.core.errors import NumericalError, UserError
from drl.envs.spaces import MASK_KEY, has_mask_key, has_stacked_masks, newest_mask
from drl.envs.wrappers.layers import Env, Unlisted, is_users, layers

_FLAGS = (bool, np.bool_)
_NUMBERS = (int, float, np.floating, np.integer)


def conventional(env: Env) -> Env:
    """With any mask in `info["action_mask"]`, and the user's code held to Gymnasium's interface."""
    for layer in layers(env):  # beneath Gymnasium's wrappers, which would fail first and name nothing
        if isinstance(layer, gym.Wrapper) and not (is_users(layer) or type(layer) is _Checked) and is_users(layer.env):
            layer.env = _Checked(layer.env)
    if recorder := score_recorder(env):
        env = _ScoredWhenCut(env, recorder)
    if isinstance(env.action_space, gym.spaces.Box):
        return env
    if has_mask_key(env.observation_space):
        return _with_observed_mask(env)
    for layer in layers(env):  # as when FlattenObservation hides the key
        if isinstance(layer, gym.Wrapper) and has_mask_key(layer.env.observation_space):
            # A user's wrapper may rely on what it wraps.
            if layer.env.action_space == env.action_space and not is_users(layer):
                layer.env = _with_observed_mask(layer.env)
            break
    owner: Any = next((layer for layer in layers(env) if hasattr(layer, "action_masks")), None)
    if owner is not None:
        return _MaskInInfo(env, lambda _: masks() if callable(masks := owner.action_masks) else masks)
    return env


def _with_observed_mask(env: Env) -> Env:
    is_stacked = has_stacked_masks(env.observation_space, env.action_space)

    def observed_mask(observation: Any) -> Any:
        mask = observation.get(MASK_KEY) if isinstance(observation, Mapping) else None
        return None if mask is None else newest_mask(mask, is_stacked)

    return _MaskInInfo(env, observed_mask)


def read_step(
    outcome: tuple[Any, Any, bool, bool, dict[str, Any]],
) -> tuple[Any, float, bool, bool, Any, dict[str, Any]]:
    """What a conventional environment's `step` gave: observation, reward, terminated, truncated, mask or None, info."""
    observation, reward, terminated, truncated, info = outcome
    if type(reward) is not float or not math.isfinite(reward):  # the usual case needs no call
        reward = finite_reward(reward)
    return observation, reward, terminated, truncated, info.get(MASK_KEY), info


def finite_reward(reward: Any) -> float:
    try:
        number = float(reward if isinstance(reward, _NUMBERS) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise UserError(f"A reward must be one number, and the environment's step gave {reward!r:.100}.") from None
    if not math.isfinite(number):
        raise NumericalError(f"the environment gave a reward of {number}")
    return number


def episode_score(info: Mapping[str, Any], summed_rewards: float) -> float:
    """From an episode's last `info`. A recorder inside a reward wrapper knows the real score."""
    record = info.get("episode")
    return finite_reward(record["r"]) if isinstance(record, Mapping) and "r" in record else summed_rewards


def score_recorder(env: Env) -> Any:
    """Gymnasium's RecordEpisodeStatistics, or Stable-Baselines3's Monitor."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.RecordEpisodeStatistics | gym.wrappers.vector.RecordEpisodeStatistics):
            return layer
        if type(layer).__name__ == "Monitor" and hasattr(layer, "rewards"):
            return layer
    return None


class _Checked(Unlisted):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._name = type(env).__name__
        try:
            inspect.signature(env.reset).bind(seed=None, options=None)
        except TypeError:
            raise UserError(
                f"{self._name}.reset must take seed and options. Write def reset(self, *, seed=None, options=None), "
                "and call super().reset(seed=seed) in it."
            ) from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._checked(self.env.reset(seed=seed, options=options), 2, "reset", "observation, info")

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if not (type(outcome) is tuple and len(outcome) == 5 and type(outcome[4]) is dict):
            self._checked(outcome, 5, "step", "observation, reward, terminated, truncated, info")
        if type(outcome[2]) not in _FLAGS or type(outcome[3]) not in _FLAGS:
            for name, flag in (("terminated", outcome[2]), ("truncated", outcome[3])):
                # Python takes {"agent": False} and [False] for true, which would end each episode at its first step.
                if isinstance(flag, Mapping | Sequence) or math.prod(getattr(flag, "shape", ())) != 1:
                    raise UserError(f"{self._name}.step must give True or False as {name}, not {flag!r:.100}.")
        return outcome

    def _checked(self, outcome: Any, count: int, method: str, fields: str) -> Any:
        if not isinstance(outcome, tuple | list) or len(outcome) != count:
            got = f"{len(outcome)} values" if isinstance(outcome, tuple | list) else f"one {type(outcome).__name__}"
            raise UserError(f"{self._name}.{method} must return ({fields}), and it returned {got}.")
        if not isinstance(outcome[-1], Mapping):
            raise UserError(
                f"{self._name}.{method} must return ({fields}), where info is a dict such as {{}}, "
                f"and its info was {outcome[-1]!r:.100}."
            )
        return outcome


class _MaskInInfo(Unlisted):
    def __init__(self, env: Env, mask_for: Callable[[Any], Any]) -> None:
        super().__init__(env)
        self._mask_for = mask_for

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_mask(observation, info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # A method that is written for acting may well fail on a finished game.
        return observation, reward, terminated, truncated, info if terminated else self._with_mask(observation, info)

    def _with_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return info if info.get(MASK_KEY) is not None else {**info, MASK_KEY: self._mask_for(observation)}


class _ScoredWhenCut(Unlisted):
    """A recorder inside the time limit does not see the episode end there, and reports nothing."""

    def __init__(self, env: Env, recorder: Any) -> None:
        super().__init__(env)
        self._recorder = recorder

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and "episode" not in info:
            recorder = self._recorder
            score = sum(recorder.rewards) if hasattr(recorder, "rewards") else recorder.episode_returns
            info = {**info, "episode": {"r": score}}
        return observation, reward, terminated, truncated, info
