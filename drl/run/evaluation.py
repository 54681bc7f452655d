"""Scoring a policy on whole episodes."""

import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.core.records import Array
from drl.core.seeds import ENV_SEED_LIMIT, Stream, generator
from drl.envs import EnvSource, Spaces
from drl.envs.gym import Env, finite_reward, require_finite, require_separate
from drl.ops.masks import epsilon_greedy
from drl.run import machine
from drl.run.policy import Policy

_PARALLEL_EPISODES = 16


@dataclass(frozen=True)
class Evaluation:
    env: str
    protocol: str | None  # Atari scores are comparable only within one
    returns: list[float]
    lengths: list[int]
    capped: int  # episodes that were cut at the step limit

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def to_json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, **vars(self)}

    def __str__(self) -> str:
        protocol = f" ({self.protocol} protocol)" if self.protocol else ""
        capped = f", {self.capped} cut at the step limit" if self.capped else ""
        score = f"{format_number(self.mean)} ± {format_number(self.std)}"
        return f"{score} over {len(self.returns)} episodes of {self.env}{protocol}{capped}"


def require_playable(epsilon: float, spaces: Spaces) -> None:
    if epsilon and spaces.continuous:
        raise UserError("eval.epsilon is for discrete actions. For noise in continuous ones, use eval.sample.")


class Evaluator:
    """Plays a set number of episodes to their ends, several at a time.

    Each episode has its own seed and its own random stream. So the result does not depend on how many are
    played at once, and short episodes are not favoured.
    """

    def __init__(self, source: EnvSource, cores: int, parallel: int = _PARALLEL_EPISODES) -> None:
        self._source, self._cores, self._parallel = source, cores, parallel
        self._envs: list[Env] = []  # kept between evaluations, since emulators are slow to build

    def evaluate(
        self,
        policy: Policy,
        episodes: int,
        seed: int,
        epsilon: float,
        sample: bool = False,
        check_in: Callable[[], None] = lambda: None,
        watch: Callable[["Playing"], None] | None = None,
    ) -> Evaluation:
        """`check_in` is called at every step, and may raise to abandon the evaluation.

        `watch` sees each episode whenever it has chosen an action, and at its end.
        """
        source = self._source
        policy.require_fit(source)
        require_playable(epsilon, source.spaces)
        epsilon = 1.0 if policy.is_random else epsilon
        while len(self._envs) < min(episodes, self._parallel):
            self._envs.append(source.single())
        require_separate(self._envs)

        threads = machine.torch_threads(self._cores, policy.device, policy.network)
        idle, played = list(self._envs), list[Playing]()
        playing: list[Playing] = []
        with ThreadPoolExecutor(self._cores) as pool, machine.torch_settings(threads, tf32=False):
            # Emulators release the GIL. Other environments would only contend for it.
            for_each = pool.map if source.protocol else map
            while playing or len(played) < episodes:
                check_in()
                while idle and len(played) < episodes:
                    rng = generator(seed, Stream.EVALUATION, len(played))
                    played.append(Playing(idle.pop(), policy, rng, epsilon))
                    playing.append(played[-1])
                list(for_each(Playing.advance, playing))
                idle += [episode.env for episode in playing if episode.over]
                advanced, playing = playing, [episode for episode in playing if not episode.over]
                _choose_actions(policy, playing, sample)
                if watch:
                    for episode in advanced:
                        watch(episode)

        returns, lengths = [episode.score for episode in played], [episode.length for episode in played]
        return Evaluation(source.name, source.protocol, returns, lengths, sum(episode.capped for episode in played))

    def close(self) -> None:
        for env in self._envs:
            env.close()


class Playing:
    """One episode, under way or over."""

    def __init__(self, env: Env, policy: Policy, rng: np.random.Generator, epsilon: float) -> None:
        self.env, self._spaces, self.rng, self._epsilon = env, policy.spaces, rng, epsilon
        self.score, self.length = 0.0, 0
        self.over = self.capped = False
        self.chosen: Array | None = None  # a batch of one action
        self.observation: Array = np.empty(0)
        self.mask: Array = np.empty(0)

    def advance(self) -> None:
        """Starts the episode, or takes its next step."""
        if self.chosen is None:
            observation, info = self.env.reset(seed=int(self.rng.integers(ENV_SEED_LIMIT)))
        else:
            action = self.chosen
            if self._epsilon:
                action = epsilon_greedy(action, self.mask[None], self._epsilon, self.rng)
            observation, reward, terminated, truncated, info = self.env.step(self._spaces.actions.for_env(action)[0])
            self.score += finite_reward(reward)
            self.length += 1
            self.over, self.capped = bool(terminated or truncated), bool(truncated and not terminated)
        if self.over:
            self.observation = self.mask = np.empty(0)  # a million finished episodes must not keep their frames
        else:
            self.observation = self._spaces.encode(observation)
            self.mask = self._spaces.read_mask(info.get("action_mask"))


def _choose_actions(policy: Policy, playing: list[Playing], sample: bool) -> None:
    if playing:
        observations = np.array([episode.observation for episode in playing])
        require_finite(observations)
        masks = np.array([episode.mask for episode in playing])
        actions = policy.actions(observations, masks, [episode.rng for episode in playing] if sample else None)
        for episode, action in zip(playing, actions[:, None], strict=True):
            episode.chosen = action
