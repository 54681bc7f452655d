"""A Gymnasium vector environment as drl's batch, in each autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from drl.core.errors import NumericalError, UserError
from drl.core.plain import plain_entries
from drl.core.records import Array, any_true
from drl.envs.batches.batch import Batch, PartialReset
from drl.envs.batches.reading import MaskReader, info_of
from drl.envs.calls import EnvCall
from drl.envs.gym import all_finite, require_finite
from drl.envs.spaces import MASK_KEY, Spaces
from drl.envs.vector import NO_SEED, Outcome, VectorEnv
from drl.envs.wrappers.carried import CarriedState
from drl.envs.wrappers.conventions import episode_score
from drl.envs.wrappers.layers import layers
from drl.envs.wrappers.own_generators import OwnGenerators

_RECORDED_SCORE = "episode_returns"  # of Gymnasium's RecordEpisodeStatistics


def lanes_of(mode: AutoresetMode) -> int:
    return 1 if mode == AutoresetMode.NEXT_STEP else 2


class BatchVector(VectorEnv):
    """A trainer needs a row for an episode's final observation, and one for the next episode's first.

    In NextStep mode each of those takes a step, so a member fills one lane of rows. In the other modes both come at
    once, and no member can sit out a step. So member i has the two lanes i and i + size, and changes lane with each
    episode. The rows of the lane that it is not in are marked `first`, so nothing is counted or learned from them.

    A member that is cut at `limit` is reset. If the batch cannot reset single members, that one plays on unseen
    until its own episode ends, or until all have been cut.

    Attributes:
        given: The latest observations, as the vector environment gave them.
    """

    seeds_together = True

    def __init__(self, batch: Batch, spaces: Spaces, limit: int, runs_users_code: bool = True) -> None:
        self.batch, self.lanes, self._limit, size = batch, lanes_of(batch.mode), limit, batch.size
        super().__init__(self.lanes * size, spaces)
        self._env = OwnGenerators(batch) if runs_users_code else batch
        self._carrier = CarriedState(self._env, [*batch.layers, *(x for env in batch.members for x in layers(env))])
        self._masks, self._nobody = MaskReader(batch), np.zeros(size, bool)
        self._lanes_in_use, self._lengths = np.arange(size), np.zeros(size, np.int64)
        self._abandoned = self._nobody  # cut, and not reset yet
        self._autoresetting = self._nobody  # ended, and reset by the next step
        self._unplayed: tuple[int, Any] | None = None  # a seed and its opening, until the first step
        self.given: Any = None

    def restore_carried(self, carried: list[Any]) -> None:
        self._carrier.restore(carried[0])

    def between_episodes(self) -> Array:
        between = np.ones(self.num_envs, bool)
        between[self._lanes_in_use] = self._abandoned | self._autoresetting
        return between | super().between_episodes()

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        if seeds is not None and len(set((seeds == NO_SEED).tolist())) > 1:
            raise ValueError("a Gymnasium vector environment can only be seeded as a whole")
        self._orders = actions, NO_SEED if seeds is None else int(seeds[0])

    def _recv(self) -> Outcome:
        actions, seed = self._orders
        self.final_infos = {}
        outcome = self._step(actions) if seed == NO_SEED else self._reset(actions, seed)
        require_finite(self.spaces.floats(outcome.observation))
        return outcome

    def _reset(self, actions: Array, seed: int) -> Outcome:
        # A resume repeats the first reset. An environment that counts its resets must not notice.
        if self._unplayed is None or self._unplayed[0] != seed:
            self._unplayed = seed, self._carrier.reset(seed)
        self._carrier.restore(None)
        self.carried = [self._carrier.noted, *[None] * (self.num_envs - 1)]
        self._lanes_in_use, self._lengths[:] = np.arange(self.batch.size), 0
        self._abandoned = self._autoresetting = self._nobody
        self.given, infos = self._unplayed[1]
        observations, masks = map(self._in_every_lane, self._read(self.given, infos, self._nobody, self._nobody))
        return Outcome(observations, masks, actions, np.zeros(self.num_envs), *np.zeros((3, self.num_envs), bool))

    def _step(self, actions: Array) -> Outcome:
        batch, lanes, self._unplayed = self.batch, self._lanes_in_use, None
        self.given, *columns, infos = self._env.step(self.spaces.actions.batch_for_env(actions[lanes]))
        rewards, finished, cut = map(batch.column, columns, (float, bool, bool), ("rewards", "flags", "flags"))
        if not all_finite(rewards):
            raise NumericalError(f"the environment gave a reward of {rewards[~np.isfinite(rewards)][0]}")
        if not batch.declares_mode and (any_true(rewards[self._autoresetting]) or "final_obs" in infos):
            raise UserError(
                f"{batch.name} has no autoreset_mode, which means NextStep, but it does not use a step to reset. Set "
                'metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP} in its class.'
            )
        ended, playing = (finished | cut) & ~self._autoresetting, ~(self._abandoned | self._autoresetting)
        self._lengths += 1
        terminated, truncated = finished & playing, (cut | (self._lengths >= self._limit)) & playing
        closing, is_same_step = terminated | truncated, batch.mode == AutoresetMode.SAME_STEP
        reopened = ended if is_same_step else self._autoresetting
        shown = self._read(self.given, infos, finished & ~reopened, ended & ~reopened)

        observations, masks = map(self._in_every_lane, shown)
        scores = np.full(self.num_envs, np.nan) if any_true(closing) and len(infos) else None
        for member in closing.nonzero()[0].tolist() if scores is not None or is_same_step else ():
            lane, info = int(lanes[member]), info_of(infos, member, batch.size)
            if reopened[member]:
                info = self._take_final(info, terminated[member], observations[lane], masks[lane])
            self.final_infos[lane] = plain_entries(info, MASK_KEY)
            if scores is not None:
                scores[lane] = episode_score(info, np.nan)
        if any_true(at_limit := closing & ~ended) and (recorded := self._recorded_scores()) is not None:
            scores = np.full(self.num_envs, np.nan) if scores is None else scores
            scores[lanes[at_limit]] = recorded[at_limit]

        if self.lanes == 1:  # the cut member's own last row comes first, so its reset waits for the next step
            due = self._abandoned & ~reopened
            self._abandoned, self._autoresetting = due | at_limit, ended
        else:
            due = self._abandoned = (self._abandoned | closing) & ~reopened
            self._lanes_in_use = np.where(closing, (lanes + batch.size) % self.num_envs, lanes)
        self._lengths[reopened] = 0
        if any_true(due) and (batch.can_reset_some or due.all()):
            opened = self._lanes_in_use[due]
            observations[opened], masks[opened] = self._restart(due)

        steps = [self._in_lanes(column, lanes) for column in (rewards * playing, terminated, truncated)]
        return Outcome(observations, masks, actions, *steps, np.zeros(self.num_envs, bool), scores)  # type: ignore[call-arg]

    def _restart(self, due: Array) -> tuple[Array, Array]:
        """The first observations and masks of those members' next episodes."""
        opening = self._env.reset(options=PartialReset(due.copy()) if self.batch.can_reset_some else None)
        self._lengths[due] = 0
        self._abandoned, self._autoresetting = self._abandoned & ~due, self._autoresetting & ~due
        observations, masks = self._read(*opening, ~due, ~due)  # type: ignore[call-arg]
        return observations[due], masks[due]

    def _read(self, observations: Any, infos: Any, finished: Array, final: Array) -> tuple[Array, Array]:
        encoded = self.spaces.encode(observations, (self.batch.size,))
        return encoded, self._masks.read(self.spaces, observations, infos, finished, final)

    def _take_final(self, info: dict[Any, Any], terminated: bool, observation: Array, mask: Array) -> dict[Any, Any]:
        """In SameStep mode an episode's end is inside the next one's `info`. Fills its row, and returns its info."""
        final = info.pop("final_obs", None)
        if "final_info" in info:  # a recorder round the batch leaves its score outside
            info = {**(info["final_info"] or {}), **{key: info[key] for key in ("episode",) if key in info}}
        else:
            info.pop(MASK_KEY, None)
        if final is not None:
            observation[:], given = self.spaces.encode(final), info.get(MASK_KEY)
            if self.spaces.actions.takes_masks:
                mask[:] = self.spaces.read_mask(
                    self.spaces.newest_mask(final[MASK_KEY]) if given is None and self.spaces.observes_mask else given,
                    True,
                )
        elif not terminated:
            raise UserError(
                f"{self.batch.name} resets in the same step, so it must give a truncated episode's last observation "
                'in infos["final_obs"]. The agent estimates from it what would have followed.'
            )
        return info

    def _recorded_scores(self) -> Array | None:
        """A recorder does not see an episode end at drl's limit, and reports nothing."""
        if self.batch.has_wrapper_attr(_RECORDED_SCORE) and self.batch.has_wrapper_attr("return_queue"):
            return np.asarray(self.batch.get_wrapper_attr(_RECORDED_SCORE), float)
        if self.batch.members_have(_RECORDED_SCORE) and self.batch.members_have("return_queue"):
            return np.array(self.batch.core.call(_RECORDED_SCORE), float)
        return None

    def _in_every_lane(self, rows: Array) -> Array:
        """An unused lane repeats its member's observation, so statistics of the observations stay right."""
        return np.concatenate([rows] * self.lanes) if self.lanes > 1 else rows.copy()

    def _in_lanes(self, column: Array, lanes: Array) -> Array:
        if self.lanes == 1:
            return column
        spread = np.zeros(self.num_envs, column.dtype)
        spread[lanes] = column
        return spread

    def _call(self, call: EnvCall) -> list[Any]:
        self._unplayed = None
        return self.batch.call(call)

    def close(self) -> None:
        self.batch.close()
