"""The interface of a batch of environments, and the bookkeeping that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from drl.core.errors import UserError
from drl.core.records import Array, TimeStep, any_true
from drl.core.seeds import ENV_SEED_LIMIT
from drl.envs.calls import EnvCall, Failure
from drl.envs.spaces import Spaces

NO_SEED = -1
MAX_ENVS = 1024
MAX_BATCH = 65_536  # in a vector environment that comes as one


class Outcome(NamedTuple):
    """The fields of a `TimeStep` that only the environments themselves know."""

    observation: Array
    mask: Array
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    life_lost: Array
    score: Array | None = None  # where the environment reports one, and NaN where it is the sum of rewards


class VectorEnv(ABC):
    """Environments that step together. `send` starts a step and `recv` finishes it.

    After an episode's last step, the next one ignores its action and starts a new episode.
    Misuse raises here, because ALE would answer it by hanging or crashing.
    """

    # Each step gives one frame, and an observation is this many of them joined.
    stack = 1
    lanes = 1  # rows for each real environment, of which one at a time is in use
    seeds_together = False  # whether a seed can only be given to all at once

    def __init__(self, num_envs: int, spaces: Spaces) -> None:
        most = MAX_BATCH * self.lanes if self.seeds_together else MAX_ENVS
        if not 1 <= num_envs <= most:
            raise ValueError(f"num_envs must be from 1 to {most}, not {num_envs}")
        self.num_envs = num_envs
        self.spaces = spaces
        self.frame_shape = spaces.frame_shape(self.stack)
        self._actions_shape = (num_envs, *spaces.actions.shape)
        self.latest: TimeStep | None = None
        self.restarting: Array | None = None  # of the step under way: which environments open an episode
        self.carried: list[Any] = [None] * num_envs  # what `CarriedState` noted at each one's latest seeded reset
        self.final_infos: dict[int, dict[Any, Any]] = {}  # by environment, where the latest step ended an episode
        self._early: tuple[Outcome, list[Any]] | BaseException | None = None  # of a step that `call` has finished

    def restore_carried(self, carried: list[Any]) -> None:  # noqa: B027 (emulators carry nothing)
        """Between `recv` and `send`: each environment's next seeded reset starts from this."""

    def reset(self, seeds: Sequence[int] | Array) -> TimeStep:
        """Starts a new episode everywhere, from `seeds` with an integer for each environment. Returns a `TimeStep`."""
        if self.restarting is not None:
            self.recv()
        self.send(self.idle_actions(), np.asarray(seeds))
        return self.recv()

    def idle_actions(self) -> Array:
        """To send where they will be ignored."""
        return np.zeros((self.num_envs, *self.spaces.actions.shape), self.spaces.actions.dtype)

    def between_episodes(self) -> Array:
        """Between `recv` and `send`: where the next row will be `first`, even without a seed."""
        return np.zeros(self.num_envs, bool) if self.latest is None else self.latest.last

    def step(self, actions: Sequence[int] | Array) -> TimeStep:
        """Takes `actions`, with a row for each environment, and returns a `TimeStep`. It is `send` and then `recv`."""
        self.send(actions)
        return self.recv()

    def send(self, actions: Sequence[int] | Array, seeds: Array | None = None) -> None:
        """Starts a step with `actions`, which has a row for each environment.

        An environment whose entry in `seeds` is not `NO_SEED` (-1) restarts from that seed, and takes no action.
        """
        if self.restarting is not None:
            raise RuntimeError("send was called twice without recv")
        actions = np.asarray(actions)
        if actions.shape != self._actions_shape:
            raise ValueError(f"actions must be in shape {self._actions_shape}, not {actions.shape}")
        actions = self.spaces.actions.checked(actions)
        restarting = self.between_episodes()
        if seeds is not None:
            seeds = self._checked_seeds(seeds)
            restarting = restarting | (seeds != NO_SEED)
        if self.latest is None and not restarting.all():
            raise RuntimeError("every environment must be reset with a seed before the first step")
        self._send(actions, restarting, seeds)
        self.restarting = restarting

    def recv(self) -> TimeStep:
        """Waits for the step that `send` started, and returns its `TimeStep`."""
        if self.restarting is None:
            raise RuntimeError("recv was called without send")
        first, self.restarting = self.restarting, None
        observation, mask, action, reward, terminated, truncated, life_lost, reported = (
            self._recv() if self._early is None else self._take_early()
        )
        if self.latest is None:
            score, length = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        else:
            score, length = self.latest.score + reward, self.latest.length + 1
        if any_true(first):
            score[first], length[first] = 0, 0
        if reported is not None:
            score = np.where(np.isnan(reported), score, reported)
        self.latest = TimeStep(
            observation, mask, action, reward, first, terminated, truncated, life_lost, score, length
        )
        return self.latest

    def call(self, call: EnvCall) -> list[Any]:
        """Each environment's result, or its `Failure`.

        A step that is under way is finished first, since a worker process has already begun it. `recv` gives it later.
        """
        if self.restarting is not None and self._early is None:
            carried = self.carried  # a checkpoint needs what was noted before this step
            try:
                self._early = self._recv(), self.carried
            except BaseException as error:
                self._early = error
            self.carried = carried
        if isinstance(self._early, BaseException):
            raise self._early
        return self._call(call)

    def _take_early(self) -> Outcome:
        early, self._early = self._early, None
        if isinstance(early, BaseException):
            raise early
        assert early is not None
        outcome, self.carried = early
        return outcome

    def _call(self, call: EnvCall) -> list[Any]:
        refusal = UserError(
            "call_envs needs Gymnasium environments, and these are emulators with no methods to call. "
            "Give env a function that makes the game inside your own wrappers."
        )
        return [Failure(refusal)] * self.num_envs

    def _checked_seeds(self, seeds: Array) -> Array:
        array = np.asarray(seeds)
        if array.shape == (self.num_envs,) and array.dtype.kind in "iu":
            numbers = array.tolist()
            if min(numbers) >= NO_SEED and max(numbers) < ENV_SEED_LIMIT:
                return array.astype(np.int64)
        raise ValueError(f"seeds must be {self.num_envs} integers from {NO_SEED} to {ENV_SEED_LIMIT - 1}, not {seeds}")

    @abstractmethod
    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None: ...

    @abstractmethod
    def _recv(self) -> Outcome:
        """Fresh arrays. Where an episode opens, the reward is 0 and no flag is set."""

    @abstractmethod
    def close(self) -> None: ...
