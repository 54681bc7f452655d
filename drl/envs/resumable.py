"""Saving environments that have no snapshots: remember each one's seed and the actions since, and replay them."""

import json
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from drl.core.records import Array, State, TimeStep, any_true
from drl.core.seeds import ENV_SEED_LIMIT
from drl.envs.calls import CallLog, EnvCall
from drl.envs.vector import NO_SEED, VectorEnv
from drl.envs.wrappers.carried import lost_contents

_ZERO_IN_A_FIRST_ROW = ("reward", "terminated", "truncated", "life_lost", "score", "length")


class ResumableEnvs:
    """Seeds a batch of environments, and keeps a journal of their actions from which a resumed run restores them.

    Call `recv` first: the reset is already sent.

    Args:
        envs: One of drl's batches, such as `AtariVector` or `GymVector`.
        rng: Draws the seeds.
        reseed_steps: An environment gets a fresh seed at the first end of an episode after so many steps of its own.
            That bounds the journal, and so the time to resume, however long the run.
        wait_steps: Environments that are due for a seed wait for each other, until they have lost so many steps
            between them. Seeding an emulator stalls its batch, and seeding several takes no longer. A waiting
            environment's rows are marked `first`, so none is counted or learned from.

    A batch that can only be seeded as a whole waits until each member has ended an episode. That may take long, and
    blank rows would push the experience out of a replay. So its members play on as usual, and the seed cuts those later
    episodes like a time limit, but with no score.
    """

    def __init__(self, envs: VectorEnv, rng: np.random.Generator, reseed_steps: int = 0, wait_steps: int = 0) -> None:
        self.envs = envs
        self.not_restored = 0  # environments that did not come back to their saved state
        self._rng = rng
        self._reseed_steps, self._wait_steps = reseed_steps, math.inf if envs.seeds_together else wait_steps
        self._waiting = np.zeros(envs.num_envs, bool)
        self._steps_waited = 0  # by all that are waiting now
        self._journal: list[Array] = []  # the actions of the latest sends
        self._sends = 0
        self._calls, self._closed = CallLog(), False
        self._seeds = np.zeros(envs.num_envs, np.int64)
        self._seeded_at = np.zeros(envs.num_envs, np.int64)  # the send that carried each seed
        self._earlier_seeds, self._earlier_seeded_at = self._seeds.copy(), self._seeded_at.copy()
        self._send(envs.idle_actions(), np.ones(envs.num_envs, bool))

    @property
    def steps_under_way(self) -> int:
        """How many of the rows that `recv` will give are real steps, not openings of episodes."""
        assert self.envs.restarting is not None
        first = self.envs.restarting | self._waiting if self._has_blank_rows else self.envs.restarting
        return self.envs.num_envs - int(np.count_nonzero(first))

    @property
    def _has_blank_rows(self) -> bool:
        return self._steps_waited > 0 and not self.envs.seeds_together

    def recv(self) -> TimeStep:
        step = self.envs.recv()
        if not self._has_blank_rows:
            return step
        blanked = {name: getattr(step, name) * ~self._waiting for name in _ZERO_IN_A_FIRST_ROW}
        return step._replace(first=step.first | self._waiting, **blanked)

    def send(self, actions: Array) -> None:
        assert self.envs.latest is not None
        reseeding = self.envs.latest.last
        if self._steps_waited or any_true(reseeding):
            reseeding = self._waiting | reseeding & (self._sends - self._seeded_at > self._reseed_steps)
            self._steps_waited += int(np.count_nonzero(reseeding))
            if self.envs.seeds_together and self._steps_waited and (reseeding | self.envs.between_episodes()).all():
                reseeding = np.ones_like(reseeding)
            if self._steps_waited <= self._wait_steps and not reseeding.all():
                self._waiting, reseeding = reseeding, np.zeros_like(reseeding)
        self._send(actions, reseeding)

    def _send(self, actions: Array, reseeding: Array) -> None:
        self._sends += 1
        self._journal.append(actions)
        if not any_true(reseeding):
            self.envs.send(actions)
            return
        self._reseed(reseeding)
        self.envs.send(actions, np.where(reseeding, self._seeds, NO_SEED))

    def call(self, call: EnvCall) -> list[Any]:
        """Between `send` and `recv`. Closed environments give no results, but a resume still makes the call."""
        results = [] if self._closed else self.envs.call(call)
        self._calls.add(self._sends, call, results)
        return results

    def close(self) -> None:
        self._closed = True
        self.envs.close()

    def _reseed(self, which: Array) -> None:
        # The episodes that have just ended stay in the journal: replaying them is the only check of those environments.
        del self._journal[: max(1, int(self._seeded_at.min())) - self._sends - 1]
        self._earlier_seeds[which], self._earlier_seeded_at[which] = self._seeds[which], self._seeded_at[which]
        self._seeds[which] = self._rng.integers(ENV_SEED_LIMIT, size=np.count_nonzero(which))
        self._seeded_at[which] = self._sends
        self._waiting[which] = False
        self._steps_waited *= any_true(self._waiting)

    def state_dict(self) -> State:
        """Taken between `send` and `recv`."""
        just_seeded = (self._seeded_at == self._sends) & (self._earlier_seeded_at > 0)
        replay_from = np.where(just_seeded, self._earlier_seeded_at, self._seeded_at)
        journal = self._journal[int(replay_from.min()) - self._sends - 1 :]
        return {
            "rng": self._rng.bit_generator.state,
            "journal": np.array(journal, self.envs.spaces.actions.stored_dtype),
            "sends": self._sends,
            "seeds": self._seeds.copy(),
            "seeded_at": self._seeded_at.copy(),
            "replay_seeds": np.where(just_seeded, self._earlier_seeds, self._seeds),
            "replay_from": replay_from,
            "carried": json.dumps(self.envs.carried),
            "calls": self._calls.to_json(),
            "waiting": self._waiting.copy(),
            "steps_waited": self._steps_waited,
            "fingerprints": self._checksums(),
        }

    def load_state_dict(self, state: State) -> None:
        for _ in self.catch_up(state):
            pass

    def catch_up(self, state: State) -> Iterator[None]:
        """Loads a state, and pauses after each step of its journal, while the emulators run."""
        self._rng.bit_generator.state = state["rng"]
        self._journal = list(state["journal"].astype(self.envs.spaces.actions.dtype))
        self._sends, self._calls = state["sends"], CallLog(state.get("calls", "[]"))
        self._seeds, self._seeded_at = state["seeds"].copy(), state["seeded_at"].copy()
        self._waiting[:], self._steps_waited = state.get("waiting", False), state.get("steps_waited", 0)
        replay_seeds, replay_from = state.get("replay_seeds", self._seeds), state.get("replay_from", self._seeded_at)
        self._earlier_seeds, self._earlier_seeded_at = replay_seeds.copy(), replay_from * (replay_from < self._sends)
        carried = json.loads(state.get("carried", "null")) or [None] * self.envs.num_envs

        # The batch moves in step, so an environment with a short journal plays idly until its seed is due.
        first_send = self._sends - len(self._journal) + 1
        for send, actions in enumerate(self._journal, first_send):
            mask = self.envs.recv().mask
            for call in self._calls.to_repeat(send - 1):  # at first, all that are older than the journal
                self.envs.call(call)
            if send == first_send:
                self.envs.restore_carried(carried)
            seeds = np.where(replay_from == send, replay_seeds, NO_SEED)
            if send == self._sends:
                replayed = replay_from < send
                lost = replayed & (self._checksums() != state["fingerprints"])
                forgetful = replayed & np.array(list(map(lost_contents, carried, self.envs.carried)))
                self.not_restored = int(np.count_nonzero(lost | forgetful))
                if any_true(cut := lost & (self._seeded_at < send)):
                    self._reseed(cut | self.envs.seeds_together)
                seeds = np.where(self._seeded_at == send, self._seeds, NO_SEED)
            self.envs.send(self.envs.spaces.actions.made_legal(actions, mask | (seeds != NO_SEED)[:, None]), seeds)
            yield
        for call in self._calls.to_repeat():
            self.envs.call(call)

    def _checksums(self) -> Array:
        """A checksum for each environment, of what it last showed."""
        step = self.envs.latest
        if step is None:
            return np.zeros(self.envs.num_envs, np.int64)
        rows = zip(step.observation, step.mask, step.score, step.length, step.last, strict=True)
        return np.array([zlib.crc32(b"".join(field.tobytes() for field in row)) for row in rows], np.int64)
