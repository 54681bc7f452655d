"""Any Gymnasium environments, as a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drl.core.errors import NumericalError, UserError
from drl.core.plain import plain_entries
from drl.core.records import Array
from drl.envs.calls import EnvCall
from drl.envs.spaces import MASK_KEY, Spaces
from drl.envs.vector import NO_SEED, Outcome, VectorEnv
from drl.envs.wrappers.carried import CarriedState
from drl.envs.wrappers.conventions import episode_score, read_step
from drl.envs.wrappers.layers import Env as Env

SAME_OBJECT = "The environment function returned the same object twice. Make a new one in each call."


class GymVector(VectorEnv):
    """Steps the environments one after another, in this process, when `recv` is called.

    Gymnasium's own vector environments cannot seed the reset that follows an episode, which resuming needs.
    `spaces` says how to read the observations. With `report_lost_lives`, a fall in `info["lives"]` is reported.
    """

    def __init__(self, envs: Sequence[Env], spaces: Spaces | None = None, report_lost_lives: bool = False) -> None:
        require_separate(envs)
        super().__init__(len(envs), spaces or Spaces(envs[0].observation_space, envs[0].action_space))
        self._envs = list(envs)
        self._carriers = [CarriedState(env) for env in envs]
        self._lives = np.zeros(len(envs), np.int64) if report_lost_lives else None
        self._all_legal = np.ones((len(envs), self.spaces.num_actions), bool)

    def restore_carried(self, carried: list[Any]) -> None:
        for carrier, noted in zip(self._carriers, carried, strict=True):
            carrier.restore(noted)

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        self._orders = actions, restarting, seeds

    def _recv(self) -> Outcome:
        actions, restarting, seeds = self._orders
        spaces, count = self.spaces, self.num_envs
        observations = np.empty((count, *spaces.shape), spaces.dtype)
        masks = self._all_legal.copy()
        rewards, scores, self.final_infos = np.zeros(count), None, {}
        terminated, truncated, life_lost = np.zeros(count, bool), np.zeros(count, bool), np.zeros(count, bool)

        for i, (env, action, restarts) in enumerate(
            zip(self._envs, spaces.actions.for_env(actions), restarting.tolist(), strict=True)
        ):
            if restarts:
                seeded = seeds is not None and seeds[i] != NO_SEED
                observation, info = self._carriers[i].reset(int(seeds[i])) if seeded else env.reset()  # type: ignore[index]
                mask = info.get(MASK_KEY)
            else:
                observation, rewards[i], dead, cut, mask, info = read_step(env.step(action))
                if dead or cut:
                    terminated[i], truncated[i], self.final_infos[i] = dead, cut, plain_entries(info, MASK_KEY)
                    if "episode" in info:
                        scores = np.full(count, np.nan) if scores is None else scores
                        scores[i] = episode_score(info, np.nan)
            if self._lives is not None:
                life_lost[i] = not restarts and 0 < info.get("lives", 0) < self._lives[i]
                self._lives[i] = info.get("lives", 0)
            observations[i] = spaces.encode(observation)
            if mask is not None:
                masks[i] = spaces.read_mask(mask, i in self.final_infos)

        require_finite(spaces.floats(observations))
        if seeds is not None:
            self.carried = [carrier.noted for carrier in self._carriers]
        return Outcome(observations, masks, actions, rewards, terminated, truncated, life_lost, scores)

    def _call(self, call: EnvCall) -> list[Any]:
        return call.on(self._envs)

    def close(self) -> None:
        while self._envs:
            self._envs.pop(0).close()


def require_separate(envs: Sequence[Env]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise UserError(SAME_OBJECT)


def all_finite(observations: Array) -> bool:
    return observations.dtype.kind != "f" or np.count_nonzero(np.isfinite(observations)) == observations.size


def require_finite(observations: Array) -> None:
    if not all_finite(observations):
        raise NumericalError("the environment gave an observation with a NaN or an infinity in it")
