"""Scoring a policy on whole episodes."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from drl.algorithms.registry import validate
from drl.config.overrides import merge, read_section
from drl.config.sections import Eval
from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, Spaces
from drl.envs.batches.source import BatchSource
from drl.envs.gym import Env, require_finite
from drl.policies.functions import ActionFunction
from drl.policies.playing import BatchSlots, EmulatorSlots, GymSlots, Playing, Slots, TooManyCopies
from drl.policies.policy import Policy
from drl.runtime import machine
from drl.runtime.generators import seeded_globals

_PARALLEL_EPISODES = 16
_SLOW_OPENING_SECONDS = 2.0


@dataclass(frozen=True)
class Evaluation:
    """What `drl.evaluate` and `drl.watch` return.

    Attributes:
        env: The environment's name.
        protocol: On Atari, "sticky", "classic" or "custom", and otherwise None. Scores compare only within a protocol.
        returns: Each episode's score, in the environment's units and never clipped.
        lengths: Each episode's length in steps.
        capped: How many episodes were truncated at the step limit.
        skipped_steps: Those steps in `lengths` in which an Atari game only waited, and was not emulated.
        variant: An Atari game's `env_options` as text. Scores compare only within a variant.
    """

    env: str
    protocol: str | None
    returns: list[float]
    lengths: list[int]
    capped: int
    skipped_steps: int = 0
    variant: str = ""

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """The population standard deviation of `returns`."""
        return statistics.pstdev(self.returns)

    def to_json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, **vars(self)}

    def __str__(self) -> str:
        protocol = f" ({self.protocol} protocol{self.variant and ', '}{self.variant})" if self.protocol else ""
        capped = f"; {self.capped} reached the step limit" if self.capped else ""
        score = f"{format_number(self.mean)} ± {format_number(self.std)}"
        episodes = "1 episode" if len(self.returns) == 1 else f"{len(self.returns)} episodes"
        return f"{score} over {episodes} of {self.env}{protocol}{capped}"


def evaluation_settings(policy: Policy | None, **changes: Any) -> Eval:
    """The policy's own, but for the changes that are not None. A function has no policy, and so has the defaults."""
    given = {key: value for key, value in changes.items() if value is not None}
    if policy is None:
        if given.get("sample"):
            raise UserError("sample is for policy gradients. A function draws its own actions.")
        settings = read_section(Eval, "eval", {"every_steps": 0, **given})
    else:
        settings = validate(merge(policy.config.model_dump(), {"eval": given})).eval
    if not settings.episodes:
        raise UserError("episodes cannot be 0: it should be at least 1.")
    return settings


def require_playable(epsilon: float, spaces: Spaces) -> None:
    if epsilon and not spaces.actions.takes_masks:
        raise UserError("eval.epsilon is for discrete actions. For noise in continuous ones, use eval.sample.")


class Evaluator:
    """Plays a set number of episodes to their ends, several at a time.

    Each episode has its own seed and its own random stream. So the result does not depend on how many are
    played at once, and short episodes are not favoured.
    """

    def __init__(self, source: EnvSource, cores: int, parallel: int = _PARALLEL_EPISODES) -> None:
        self._source, self._cores, self._parallel = source, cores, parallel
        self._kept: dict[tuple[int, bool], Slots] = {}

    def evaluate(
        self,
        policy: Policy | ActionFunction,
        episodes: int,
        seed: int,
        epsilon: float,
        sample: bool = False,
        check_in: Callable[[], None] = lambda: None,
        watch: Callable[[Playing, Env], None] | None = None,
        progress: Callable[[int, int, int], None] | None = None,
    ) -> Evaluation:
        """`check_in` is called at every step, and may raise to abandon the evaluation.

        `watch` sees each episode and its environment whenever it has chosen an action, and at its end.
        `progress` is told the episodes that are over, their total, and the steps that have been played.
        """
        while True:
            try:
                return self._play(policy, episodes, seed, epsilon, sample, check_in, watch, progress)
            except TooManyCopies as refusal:
                self._parallel = refusal.started

    def _play(
        self,
        policy: Policy | ActionFunction,
        episodes: int,
        seed: int,
        epsilon: float,
        sample: bool,
        check_in: Callable[[], None],
        watch: Callable[[Playing, Env], None] | None,
        progress: Callable[[int, int, int], None] | None,
    ) -> Evaluation:
        source = self._source
        require_playable(epsilon, source.spaces)
        if isinstance(policy, Policy):
            policy.require_fit(source)
            epsilon = 1.0 if policy.is_random else epsilon
            # A policy that samples, or that remembers, may end the wait at any step.
            skip_waits = source.waits_for_player and not sample and not policy.network.state_size
            device = policy.device
            threads = policy.config.torch_threads(self._cores, device, policy.network, policy.spaces)
            count, needs_envs = min(episodes, self._parallel), watch is not None
        else:  # a function may remember its episode, so it plays one at a time
            device, threads = torch.device("cpu"), torch.get_num_threads()
            skip_waits, count, needs_envs = False, 1, True
        played: list[Playing] = []
        playing: list[Playing] = []
        with (
            machine.torch_settings(threads, tf32=False),
            seeded_globals(generator(seed, Stream.GLOBALS), device),  # for users' code that draws from them
            self._slots(count, policy.spaces, needs_envs) as slots,
        ):
            idle, steps = list(range(slots.count)), 0
            while playing or len(played) < episodes:
                check_in()
                if progress:
                    progress(len(played) - len(playing), episodes, steps)
                steps += len(playing)
                may_start = not (slots.in_rounds and playing)
                while may_start and idle and len(played) < episodes:
                    rng = generator(seed, Stream.EVALUATION, len(played))
                    played.append(Playing(len(played), idle.pop(), rng, epsilon, source.max_episode_steps, skip_waits))
                    playing.append(played[-1])
                slots.advance(playing)
                idle += [episode.slot for episode in playing if episode.over]
                advanced, playing = playing, [episode for episode in playing if not episode.over]
                _choose_actions(policy, playing, sample)
                if watch:
                    assert isinstance(slots, GymSlots | BatchSlots)
                    for episode in advanced:
                        watch(episode, slots.envs[episode.slot])

        returns, lengths = [episode.score for episode in played], [episode.length for episode in played]
        capped, skipped = sum(episode.capped for episode in played), sum(episode.skipped_steps for episode in played)
        variant = ", ".join(f"{key}={value}" for key, value in source.options.items()) if source.protocol else ""
        return Evaluation(source.name, source.protocol, returns, lengths, capped, skipped, variant)

    @contextmanager
    def _slots(self, count: int, spaces: Spaces, needs_envs: bool) -> Iterator[Slots]:
        """What outlives a reset ties a score to the evaluations before it, so such slots are kept only if slow."""
        source, began = self._source, time.monotonic()
        key = count, needs_envs
        slots = self._kept.pop(key, None)
        keep = slots is not None or source.has_plain_resets  # emulators and large mazes are slow to build
        if slots is None:
            slots = self._new_slots(count, spaces, needs_envs)
            keep |= time.monotonic() - began > _SLOW_OPENING_SECONDS
        try:
            yield slots
        except BaseException:
            slots.close()
            raise
        if keep:
            self._kept[key] = slots
        else:
            slots.close()

    def _new_slots(self, count: int, spaces: Spaces, needs_envs: bool) -> Slots:
        source = self._source
        if isinstance(source, BatchSource):
            return BatchSlots(source, spaces, singly=needs_envs)
        if source.has_emulators and not needs_envs:
            return EmulatorSlots(source, count, self._cores)
        return GymSlots(source, count, spaces)

    def forget_earlier_play(self) -> None:
        """The next score depends on no evaluation before it."""
        if not self._source.has_plain_resets:
            self.close()

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()


def _choose_actions(policy: Policy | ActionFunction, playing: list[Playing], sample: bool) -> None:
    if isinstance(policy, ActionFunction):
        for episode in playing:
            episode.chosen = policy.choose(episode.given, episode.mask)
    elif playing:
        observations = np.array([episode.observation for episode in playing])
        require_finite(policy.spaces.floats(observations))
        masks = np.array([episode.mask for episode in playing])
        if (states := policy.initial_states(len(playing))) is not None:
            for row, episode in zip(states, playing, strict=True):
                row[:] = 0 if episode.state is None else episode.state[0]
        actions = policy.actions(observations, masks, [episode.rng for episode in playing] if sample else None, states)
        for episode, action in zip(playing, actions[:, None], strict=True):
            episode.chosen = action
        if states is not None:
            for episode, state in zip(playing, states[:, None], strict=True):
                episode.state_before, episode.state = episode.state, state
