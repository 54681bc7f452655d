"""What the replay and rollout loops share: groups of environments, each with its frames stacked on the device."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from drl.agents.agent import Agent
from drl.core.records import Episode, Progress, State, TimeStep
from drl.envs import ResumableEnvs
from drl.envs.calls import EnvCall
from drl.memory import FrameStack
from drl.runtime.capture import Capturer


class Actor:
    """One group. `see(frames, first, ...)` stacks its new frames, and calls `act(stacks, ...)` on them.

    `act(...)` does so again on the same frames.
    """

    def __init__(self, group: ResumableEnvs, members: slice, act: Callable[..., Tensor], capture: Capturer) -> None:
        envs = group.envs
        stack = FrameStack(envs.num_envs, envs.frame_shape, envs.stack, envs.spaces.dtype, capture.device)
        self.group, self.members, self.stack = group, members, stack
        self.see = capture(lambda frames, first, *rest: act(stack.push(frames, first), *rest))
        self.act = capture(lambda *rest: act(stack.stacks, *rest))

    def ended_episodes(self, step: TimeStep, steps_before: int) -> list[Episode]:
        """A turn's steps are numbered in the order of the environments, so no two episodes end at the same one."""
        if not len(ended := step.last.nonzero()[0]):
            return []
        numbers, infos = steps_before + np.cumsum(~step.first)[ended], self.group.envs.final_infos
        columns = (column.tolist() for column in (ended, numbers, step.score[ended], step.length[ended]))
        return [
            Episode(number, score, length, infos.get(i, {})) for i, number, score, length in zip(*columns, strict=True)
        ]


class Actors(list[Actor]):
    def __init__(self, groups: Sequence[ResumableEnvs], act: Callable[..., Tensor], capture: Capturer) -> None:
        start = 0
        for group in groups:
            self.append(Actor(group, slice(start, start := start + group.envs.num_envs), act, capture))

    @property
    def not_restored(self) -> int:
        return sum(actor.group.not_restored for actor in self)

    def call(self, call: EnvCall) -> list[Any]:
        return [result for actor in self for result in actor.group.call(call.from_env(actor.members.start))]

    def close(self) -> None:
        for actor in self:
            actor.group.close()

    def state_dict(self) -> State:
        return {
            "stacks": {str(i): actor.stack.state_dict() for i, actor in enumerate(self)},
            "groups": {str(i): actor.group.state_dict() for i, actor in enumerate(self)},
        }

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        """The groups replay their journals in turn, so that the emulators of all of them run at once."""
        for i, actor in enumerate(self):
            actor.stack.load_state_dict(state["stacks"][str(i)])
        replays = [actor.group.catch_up(state["groups"][str(i)]) for i, actor in enumerate(self)]
        longest = max(len(group["journal"]) for group in state["groups"].values())
        for done, _ in enumerate(zip_longest(*replays), 1):
            if progress:
                progress(done, longest)


class ActorLoop:
    """The base of both loops. Its `Actors` call `act` through the `capturer`."""

    def __init__(
        self,
        groups: Sequence[ResumableEnvs],
        agent: Agent,
        act: Callable[..., Tensor],
        capturer: Capturer,
        rng: np.random.Generator,
    ) -> None:
        self.agent, self.capturer, self._rng = agent, capturer, rng
        self.steps = self.updates = 0
        self.in_environment = False
        self._actors = Actors(groups, act, capturer)

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        return self.agent.peek_metrics(self.steps) if peek else self.agent.take_metrics(self.steps)

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self._actors.call(call)

    @property
    def not_restored(self) -> int:
        return self._actors.not_restored

    def close(self) -> None:
        """Frees the graphs, and lets go of the replay or rollout, now and not at some later garbage collection."""
        self.capturer.close()
        self._actors.close()

    def state_dict(self) -> State:
        return {
            "steps": self.steps,
            "updates": self.updates,
            "rng": self._rng.bit_generator.state,
            "agent": self.agent.state_dict(),
            **self._actors.state_dict(),
        }

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        self.steps, self.updates = state["steps"], state["updates"]
        self._rng.bit_generator.state = state["rng"]
        self.agent.load_state_dict(state["agent"])
        self._actors.load_state_dict(state, progress)
