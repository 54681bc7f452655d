"""The loop of agents that learn from each step as it happens."""

import copy
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from drl.agents.classic import ClassicAgent, Decision, Trail
from drl.core.plain import plain_entries
from drl.core.records import Episode, Progress, State
from drl.core.schedules import Schedule
from drl.core.seeds import ENV_SEED_LIMIT
from drl.envs import Spaces
from drl.envs.actions import DiscreteActions
from drl.envs.calls import CallLog, EnvCall
from drl.envs.gym import Env, require_separate
from drl.envs.spaces import MASK_KEY
from drl.envs.wrappers.carried import CarriedState, lost_contents
from drl.envs.wrappers.conventions import episode_score, read_step

# Schedules advance, and the next environment takes over, this often.
TURN_STEPS = 100
# Seeding an environment costs as much as ten tabular steps, so short episodes share a seed.
_RESEED_STEPS = 1000
_MOST_KNOWN_MASKS = 4096


class OnlineLoop:
    """Yields the episodes that ended in each turn. It never passes `total_steps`."""

    def __init__(
        self,
        envs: Sequence[Env],
        spaces: Spaces,
        agent: ClassicAgent,
        *,
        epsilon: Schedule,
        step_size: Schedule,
        total_steps: int,
        rng: np.random.Generator,
        clip_rewards: bool = False,
    ) -> None:
        require_separate(envs)
        self.agent = agent
        self.steps = 0
        self.not_restored = 0  # environments that did not come back to their saved state
        self._epsilon, self._step_size = epsilon, step_size
        self._total_steps, self._rng = total_steps, rng
        self._players = [_Player(env, spaces, agent, rng, clip_rewards) for env in envs]
        self._open = list(envs)

    @property
    def updates(self) -> int:
        return self.agent.updates

    @property
    def in_environment(self) -> bool:
        return any(player.waiting for player in self._players)

    def __iter__(self) -> Iterator[list[Episode]]:
        while self.steps < self._total_steps:
            turn, done = divmod(self.steps, TURN_STEPS)
            self._follow_schedules(turn)
            first, self.steps = self.steps, min(self.steps - done + TURN_STEPS, self._total_steps)
            yield self._players[turn % len(self._players)].play(range(first + 1, self.steps + 1))

    def _follow_schedules(self, turn: int) -> None:
        self.agent.epsilon = self._epsilon(turn * TURN_STEPS)
        self.agent.step_size = self._step_size(turn * TURN_STEPS)

    def abandon_turn(self) -> list[Episode]:
        self.steps, episodes = next(player for player in self._players if player.waiting).go_back()
        return episodes

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        return self.agent.take_metrics(peek) | {"epsilon": self.agent.epsilon, "learning_rate": self.agent.step_size}

    def call_envs(self, call: EnvCall) -> list[Any]:
        results = call.on(self._open)
        for index, player in enumerate(self._players):
            player.note_call(call.from_env(index), results[index : index + 1])
        return results

    def close(self) -> None:
        while self._open:
            self._open.pop(0).close()

    def state_dict(self) -> State:
        return {
            "steps": self.steps,
            "rng": self._rng.bit_generator.state,
            "agent": self.agent.state_dict(),
            "players": {str(i): player.state_dict() for i, player in enumerate(self._players)},
        }

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        self.steps = state["steps"]
        self._rng.bit_generator.state = state["rng"]
        self.agent.load_state_dict(state["agent"])
        self._follow_schedules(max(0, self.steps - 1) // TURN_STEPS)  # the metrics report their values
        self.not_restored = sum(not player.catch_up(state["players"][str(i)]) for i, player in enumerate(self._players))


class _Player:
    """One environment and the episode under way in it. It is saved as a seed and the actions since."""

    def __init__(
        self, env: Env, spaces: Spaces, agent: ClassicAgent, rng: np.random.Generator, clip_rewards: bool
    ) -> None:
        self.env, self._spaces, self._agent, self._rng = env, spaces, agent, rng
        self._clip_rewards, self._carried = clip_rewards, CarriedState(env)
        self._known_masks: dict[bytes, tuple[int, ...]] = {}
        self._every_action = tuple(range(spaces.num_actions))
        assert isinstance(spaces.actions, DiscreteActions)
        self._for_env = spaces.actions.one_for_env
        self._seed, self._journal = 0, list[int]()
        self._calls, self._steps_before_journal = CallLog(), 0
        # While the environment is called: the step's number, the episodes that have ended, and the one under way.
        self.waiting: tuple[int, list[Episode], Decision | None, float, int, Any] | None = None
        self._rng_before_reset: Any = None
        self._abandon_episode()

    def _abandon_episode(self) -> None:
        self._decision: Decision | None = None  # None between episodes
        self._observation: Any = None
        self._trail, self._score, self._length = Trail(), 0.0, 0
        self._clear_journal()

    def _clear_journal(self) -> None:
        self._steps_before_journal += len(self._journal)
        self._journal.clear()

    def note_call(self, call: EnvCall, results: list[Any]) -> None:
        self._calls.add(self._steps_before_journal + len(self._journal), call, results)

    def _repeat_calls(self, journal_steps: float) -> None:
        for call in self._calls.to_repeat(self._steps_before_journal + journal_steps):
            call.on([self.env])

    def play(self, step_numbers: range) -> list[Episode]:
        step, for_env, legal_actions = self.env.step, self._for_env, self._legal_actions
        decide, learn, trail, journal = self._agent.decide, self._agent.learn, self._trail, self._journal
        decision, score, length, every = self._decision, self._score, self._length, self._every_action
        observation, episodes, clips = self._observation, list[Episode](), self._clip_rewards
        for number in step_numbers:
            if decision is None:
                self.waiting = number, episodes, None, score, length, observation
                observation, info = self._reset()
                self.waiting = None
                decision, score, length = decide(observation, legal_actions(info.get(MASK_KEY))), 0.0, 0
            self.waiting = number, episodes, decision, score, length, observation
            observation, reward, terminated, truncated, mask, info = read_step(step(for_env(decision[2])))
            self.waiting = None
            journal.append(decision[2])
            score, length, last = score + reward, length + 1, terminated or truncated
            legal = every if mask is None or terminated else legal_actions(mask, truncated)
            next_decision = None if terminated else decide(observation, legal)
            learn(trail, decision, max(-1.0, min(1.0, reward)) if clips else reward, next_decision, last)
            decision = None if last else next_decision
            if last:
                episodes.append(Episode(number, episode_score(info, score), length, plain_entries(info, MASK_KEY)))
        self._decision, self._score, self._length = decision, score, length
        self._observation = copy.deepcopy(observation)  # environments may share the array, and write to it
        return episodes

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        if 0 < len(self._journal) < _RESEED_STEPS:
            return self.env.reset()
        self._rng_before_reset = self._rng.bit_generator.state
        opening = self._carried.reset(seed := int(self._rng.integers(ENV_SEED_LIMIT)))
        self._seed, self._rng_before_reset = seed, None
        self._clear_journal()
        return opening

    def go_back(self) -> tuple[int, list[Episode]]:
        """To where it was before a call that the environment has not answered. Returns the steps taken by then."""
        assert self.waiting is not None
        number, episodes, self._decision, self._score, self._length, self._observation = self.waiting
        if self._rng_before_reset is not None:
            self._rng.bit_generator.state = self._rng_before_reset
        return number - 1, episodes

    def _legal_actions(self, mask: Any, final: bool = False) -> tuple[int, ...]:
        if mask is None:
            return self._every_action
        if final:  # it may allow nothing, which must not pass in another state
            return tuple(self._spaces.read_mask(mask, final).nonzero()[0].tolist())
        is_flat = type(mask) is np.ndarray and not mask.dtype.hasobject
        key = (mask if is_flat else self._spaces.actions.flat_mask(mask)).tobytes()
        if (legal := self._known_masks.get(key)) is None:
            if len(self._known_masks) >= _MOST_KNOWN_MASKS:
                self._known_masks.clear()
            legal = self._known_masks[key] = tuple(self._spaces.read_mask(mask).nonzero()[0].tolist())
        return legal

    def _checksum(self) -> int:
        return 0 if self._observation is None else zlib.crc32(self._spaces.encode(self._observation).tobytes())

    def state_dict(self) -> State:
        return {
            "seed": self._seed,
            "journal": np.array(self._journal, np.int32),
            "carried": json.dumps(self._carried.noted),
            "calls": self._calls.to_json(),
            "steps_before_journal": self._steps_before_journal,
            "fingerprint": self._checksum(),
            "episode": [self._decision, self._score, self._length],
            "traces": list(self._trail.traces.items()),
            "visits": self._trail.visits,
        }

    def catch_up(self, state: State) -> bool:
        """Replays the journal, and says whether the environment came back to where it was."""
        self._seed, self._journal = state["seed"], state["journal"].tolist()
        self._decision, self._score, self._length = state["episode"]
        self._trail = Trail(dict(state["traces"]), list(state["visits"]))
        self._calls = CallLog(state.get("calls", "[]"))
        self._steps_before_journal = state.get("steps_before_journal", 0)
        if self._steps_before_journal and self._calls:
            self.env.reset(seed=self._seed)  # the older calls found an environment that had been reset
        self._carried.restore(carried := json.loads(state.get("carried", "null")))
        ended, score = True, 0.0
        for number, action in enumerate(self._journal):
            self._repeat_calls(number)
            if ended:
                (_, info), score = self.env.reset() if number else self._carried.reset(self._seed), 0.0
            if action not in self._legal_actions(info.get(MASK_KEY)):
                break
            observation, reward, terminated, truncated, _, info = read_step(self.env.step(self._for_env(action)))
            self._observation = copy.deepcopy(observation)  # a call may write to the environment's array
            ended, score = terminated or truncated, score + reward
        else:
            self._repeat_calls(len(self._journal))
            if ended and self._decision is not None:  # it was saved between a reset and the first step
                (self._observation, _), score = (
                    self.env.reset() if self._journal else self._carried.reset(self._seed),
                    0.0,
                )
                self._observation, ended = copy.deepcopy(self._observation), False
            if (self._checksum(), score, ended) == (state["fingerprint"], self._score, self._decision is None):
                return not lost_contents(carried, self._carried.noted)
        self._repeat_calls(math.inf)
        self._abandon_episode()
        return False
