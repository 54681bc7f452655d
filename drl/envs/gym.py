"""Any Gymnasium environments, as a batch."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from drl.core.errors import NumericalError, UserError
from drl.core.records import Array
from drl.envs.spaces import Spaces
from drl.envs.vector import NO_SEED, Outcome, VectorEnv

Env: TypeAlias = gym.Env[Any, Any]


class GymVector(VectorEnv):
    """Steps the environments one after another, in this process, when `recv` is called.

    Gymnasium's own vector environments cannot seed the reset that follows an episode, which resuming needs.
    """

    def __init__(self, envs: Sequence[Env]) -> None:
        require_separate(envs)
        super().__init__(len(envs), Spaces(envs[0].observation_space, envs[0].action_space))
        self._envs = envs
        self._all_legal = np.ones((len(envs), self.spaces.num_actions), bool)

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        self._orders = actions, restarting, seeds

    def _recv(self) -> Outcome:
        actions, restarting, seeds = self._orders
        spaces, count = self.spaces, self.num_envs
        observations = np.empty((count, *spaces.shape), spaces.dtype)
        masks = self._all_legal.copy()
        rewards = np.zeros(count)
        terminated, truncated, life_lost = np.zeros(count, bool), np.zeros(count, bool), np.zeros(count, bool)

        for i, (env, action, restarts) in enumerate(
            zip(self._envs, spaces.actions.for_env(actions), restarting.tolist(), strict=True)
        ):
            ended = False
            if restarts:
                observation, info = env.reset(seed=None if seeds is None or seeds[i] == NO_SEED else int(seeds[i]))
            else:
                observation, reward, dead, cut, info = env.step(action)
                rewards[i] = finite_reward(reward)
                if ended := dead or cut:
                    terminated[i], truncated[i] = dead, cut
            observations[i] = spaces.encode(observation)
            mask = info.get("action_mask")
            if mask is not None and (not ended or np.any(mask)):  # a final state may have no legal action
                masks[i] = spaces.read_mask(mask)

        require_finite(observations)
        return Outcome(observations, masks, actions, rewards, terminated, truncated, life_lost)

    def close(self) -> None:
        for env in self._envs:
            env.close()


def require_separate(envs: Sequence[Env]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise UserError("The environment function returned the same object twice. Make a new one in each call.")


def finite_reward(reward: Any) -> float:
    number = reward if type(reward) is float else float(np.asarray(reward).item())
    if not math.isfinite(number):
        raise NumericalError(f"the environment gave a reward of {number}")
    return number


def require_finite(observations: Array) -> None:
    if observations.dtype.kind == "f" and np.count_nonzero(np.isfinite(observations)) < observations.size:
        raise NumericalError("the environment gave an observation with a NaN or an infinity in it")
