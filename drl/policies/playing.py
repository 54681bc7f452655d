"""The episodes of an evaluation, and the environments that they are played in."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from drl.core.errors import UserError
from drl.core.records import Array
from drl.core.seeds import ENV_SEED_LIMIT
from drl.envs import EnvSource, Spaces
from drl.envs.actions import Actions
from drl.envs.ale.atari import emulator_seed
from drl.envs.batches.reading import member_of
from drl.envs.batches.source import BatchSource
from drl.envs.gym import Env, require_separate
from drl.envs.spaces import MASK_KEY
from drl.envs.vector import NO_SEED
from drl.envs.wrappers.conventions import episode_score, read_step
from drl.memory import FrameStack
from drl.policies.waiting import WaitDetector, skip_greedy_cycles


class Playing:
    """One episode, under way or over. All its randomness comes from `rng`."""

    def __init__(
        self, number: int, slot: int, rng: np.random.Generator, epsilon: float, limit: int, skip_waits: bool
    ) -> None:
        self.number, self.slot, self.rng, self._epsilon, self._limit = number, slot, rng, epsilon, limit
        self.seed = int(rng.integers(ENV_SEED_LIMIT))
        self.score, self.length, self.skipped_steps = 0.0, 0, 0
        self.over = self.capped = False
        self.chosen: Array | None = None  # the policy's choice, as a batch of one action; None before the reset
        self.observation: Array = np.empty(0)
        self.mask: Array = np.empty(0)
        self.given: Any = None  # the observation as a Gymnasium environment gave it
        # What a recurrent policy remembered before `observation`, and after it. Each is a batch of one, or nothing yet.
        self.state_before: Array | None = None
        self.state: Array | None = None
        self._waits = WaitDetector() if skip_waits else None

    def action(self, actions: Actions) -> Array:
        """The chosen action, or with probability epsilon a random one."""
        assert self.chosen is not None
        self._taken = self.chosen
        if self._epsilon and self.rng.random() < self._epsilon:
            self._taken = actions.random(self.mask[None], self.rng)
        return self._taken

    def record(self, reward: float, terminated: bool, truncated: bool) -> None:
        self.score, self.length, self._reward = self.score + reward, self.length + 1, reward
        # An emulator has not counted the steps that were skipped, so it would play on past the limit.
        self.over = bool(terminated or truncated or self.length >= self._limit)
        self.capped = self.over and not terminated
        if self.over:  # a million finished episodes must not keep their frames
            self.observation, self.mask, self.given, self._waits = np.empty(0), np.empty(0), None, None
            self.state_before = self.state = None

    def see(self, observation: Array, mask: Array) -> None:
        self.observation, self.mask = observation, mask
        if self._waits and self.length and self._waits.is_waiting(self._taken.item(), self._reward, observation):
            skipped = skip_greedy_cycles(self.rng, self._epsilon, self._limit - self.length)
            self.length, self.skipped_steps = self.length + skipped, self.skipped_steps + skipped


class NoEnvironment(UserError):
    """Not even one could be opened for an evaluation."""


class TooManyCopies(Exception):
    """A simulator that connects in its first reset has refused to, after `started` copies."""

    def __init__(self, started: int) -> None:
        self.started = started


class Slots(Protocol):
    """Environments in which episodes are played side by side, one in each."""

    count: int
    in_rounds: bool  # whether episodes can start only when none is under way

    def advance(self, episodes: Sequence[Playing]) -> None:
        """Starts each episode, or takes its next step."""

    def close(self) -> None: ...


class GymSlots:
    """As many as `count` environments, or as the simulator allows: a robot or a licence may allow only one."""

    in_rounds = False

    def __init__(self, source: EnvSource, count: int, spaces: Spaces) -> None:
        self.envs, self._spaces, self._name = list[Env](), spaces, source.name
        self._started: set[int] = set()
        try:
            while len(self.envs) < count:
                self.envs.append(source.repeatable())
        except Exception as error:
            if not self.envs:
                raise NoEnvironment(f"Cannot open {source.name} to evaluate in: {error!r}.") from error
        require_separate(self.envs)
        self.count = len(self.envs)

    def advance(self, episodes: Sequence[Playing]) -> None:
        spaces = self._spaces
        for episode in episodes:
            env = self.envs[episode.slot]
            if episode.chosen is None:
                observation, info = self._reset(episode)
                mask = info.get(MASK_KEY)
            else:
                outcome = env.step(spaces.actions.for_env(episode.action(spaces.actions))[0])
                observation, reward, terminated, truncated, mask, info = read_step(outcome)
                episode.record(reward, terminated, truncated)
            if episode.over:
                episode.score = episode_score(info, episode.score)
            else:  # a copy, since environments may share the array
                episode.given = observation
                episode.see(spaces.encode(observation).copy(), spaces.read_mask(mask))

    def _reset(self, episode: Playing) -> Any:
        try:
            opening = self.envs[episode.slot].reset(seed=episode.seed)
        except Exception as error:
            if episode.slot in self._started or isinstance(error, UserError):
                raise
            # The rest are not closed: that could end a connection that belongs to training's copy.
            self.envs = [self.envs[slot] for slot in self._started]
            if self._started:
                raise TooManyCopies(len(self._started)) from error
            raise NoEnvironment(f"Cannot reset {self._name} to evaluate in: {error!r}.") from error
        self._started.add(episode.slot)
        return opening

    def close(self) -> None:
        for env in self.envs:
            env.close()


class BatchSlots:
    """A Gymnasium vector environment. Each reset gives a round of episodes, one in each member.

    A member's later episodes are not counted, since that would favour short ones. With `singly`, a round is begun
    again for each of its episodes, so that those are the same as if they were played together.
    """

    in_rounds = True

    def __init__(self, source: BatchSource, spaces: Spaces, singly: bool) -> None:
        try:
            self._envs = source.with_spaces(spaces).open()
        except Exception as error:
            reason = error if isinstance(error, UserError) else repr(error)
            raise NoEnvironment(f"Cannot open {source.name} to evaluate in: {reason}.") from error
        self._size, self._seed, self._members = source.batch_size, 0, list[int]()
        self.count = 1 if singly else self._size
        self.envs: list[Any] = [self]  # for a video, which is played singly

    def advance(self, episodes: Sequence[Playing]) -> None:
        envs, actions = self._envs, self._envs.spaces.actions
        self._members = members = [episode.number % self._size for episode in episodes]
        if opens := episodes[0].chosen is None:
            self._seed = self._seed if members[0] else episodes[0].seed
            step = envs.reset([self._seed] * envs.num_envs)
        else:
            assert envs.latest is not None
            taken = np.concatenate([episode.action(actions) for episode in episodes])
            everyones = actions.made_legal(taken[:1].repeat(envs.num_envs, 0), envs.latest.mask)
            everyones[members] = taken
            step = envs.step(everyones)
        for episode, member in zip(episodes, members, strict=True):
            if not opens:
                episode.record(step.reward.item(member), step.terminated[member], step.truncated[member])
                episode.score = step.score.item(member)
            if not episode.over:
                episode.given = member_of(envs.given, member) if self.count == 1 else None
                episode.see(step.observation[member], step.mask[member])

    def render(self) -> Any:
        frames: Any = self._envs.batch.vector.render()
        is_one_picture = isinstance(frames, np.ndarray) and frames.ndim < 4
        return frames if frames is None or is_one_picture else frames[self._members[0]]

    def close(self) -> None:
        self._envs.close()


class EmulatorSlots:
    """Vector environments with an emulator for each core: a single one, if there are cores enough.

    ALE steps all the emulators of a vector environment or none. In a larger one, the games that are over would
    take cores from the last long game.
    """

    in_rounds = False

    def __init__(self, source: EnvSource, count: int, cores: int) -> None:
        self.count = count
        self._shares = [slice(start, min(start + cores, count)) for start in range(0, count, cores)]
        self._groups = [source.vector(share.stop - share.start, threads=cores) for share in self._shares]
        frame_shape, dtype = self._groups[0].frame_shape, source.spaces.dtype
        self._frames = np.zeros((count, *frame_shape), dtype)
        self._stack = FrameStack(count, frame_shape, source.stack, dtype)
        self._actions, self._all_legal = source.spaces.actions, source.spaces.read_mask(None)

    def advance(self, episodes: Sequence[Playing]) -> None:
        count = self.count
        actions, seeds, rewards = np.zeros(count, np.int64), np.full(count, NO_SEED), np.zeros(count)
        in_use, terminated, truncated = np.zeros((3, count), bool)
        for episode in episodes:
            in_use[episode.slot] = True
            if episode.chosen is None:
                seeds[episode.slot] = emulator_seed(np.random.default_rng(episode.seed))
            else:
                actions[episode.slot] = episode.action(self._actions).item()

        first = seeds != NO_SEED
        running = [(envs, share) for envs, share in zip(self._groups, self._shares, strict=True) if any(in_use[share])]
        for envs, share in running:
            envs.send(actions[share], seeds[share] if any(first[share]) else None)
        for envs, share in running:
            step = envs.recv()
            self._frames[share], rewards[share] = step.observation, step.reward
            terminated[share], truncated[share] = step.terminated, step.truncated

        stacks = self._stack.push(torch.from_numpy(self._frames), torch.from_numpy(first)).numpy()
        for episode in episodes:
            if not first[slot := episode.slot]:
                episode.record(rewards[slot].item(), terminated[slot], truncated[slot])
            if not episode.over:
                episode.see(stacks[slot], self._all_legal)

    def close(self) -> None:
        for envs in self._groups:
            envs.close()
