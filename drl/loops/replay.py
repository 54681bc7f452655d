"""The loop of agents that learn from a replay."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from drl.agents import DQN
from drl.core.capture import Captured
from drl.core.records import Array, Episode, State, Transitions
from drl.core.schedules import Schedule
from drl.envs import ResumableEnvs
from drl.loops.actors import Actor, Actors, ended_episodes
from drl.memory import Replay
from drl.ops.masks import epsilon_greedy

# Updates that fall due together run as one burst, with one gather and one pass of the target network.
# These bound its memory, and the number of graphs: each length of burst has its own.
_BURST_UPDATES = 8
_BURST_SAMPLES = 1024


class ReplayLoop:
    """Serves groups of environments in turn, and yields the episodes that ended in each turn.

    A group is always emulating between its turns, and on a GPU the updates run meanwhile. There are no
    threads or races: the order of operations, and so the result, is that of a serial program.
    """

    def __init__(
        self,
        groups: Sequence[ResumableEnvs],
        agent: DQN,
        replay: Replay,
        *,
        epsilon: Schedule,
        learning_rate: Schedule,
        warmup_steps: int,
        update_every_steps: float,
        target_sync_updates: int,
        rng: np.random.Generator,
        graphs: bool = True,
    ) -> None:
        self.agent, self.replay = agent, replay
        self.epsilon, self.learning_rate = epsilon, learning_rate
        self.steps = self.updates = self.syncs = self._turns = 0
        self._warmup_steps = warmup_steps
        self._update_every_steps = update_every_steps
        self._target_sync_updates = target_sync_updates
        self._rng = rng
        self._longest_burst = max(1, min(_BURST_UPDATES, _BURST_SAMPLES // agent.batch_size))
        self._replay_on_device = replay.device.type == agent.device.type
        self._actors = Actors(groups, agent.act, agent.device, graphs)
        self._learn = Captured(self._update_from, agent.device, graphs)

    def __iter__(self) -> Iterator[list[Episode]]:
        while True:
            yield self._take_turn(self._actors[self._turns % len(self._actors)])

    def _take_turn(self, actor: Actor) -> list[Episode]:
        group, steps_before = actor.group, self.steps
        self.steps += group.steps_under_way
        self._turns += 1
        bursts = self._draw_bursts()
        burst = next(bursts, None)  # drawn while the emulators are still running

        step = group.recv()
        actor.see(step.observation, step.first, step.mask)
        while burst is not None:  # queued behind acting, and not waited for
            self._run_burst(burst)
            burst = next(bursts, None)
        group.send(epsilon_greedy(actor.see.result(), step.mask, self.epsilon(self.steps), self._rng))

        self.replay.add(step, actor.stack.newest)
        return ended_episodes(step, steps_before)

    def _draw_bursts(self) -> Iterator[Transitions[Array]]:
        """The updates that the step count calls for. No burst reaches across a sync of the target."""
        due = int((self.steps - self._warmup_steps) / self._update_every_steps)
        while self.updates < due and self.replay.ready:
            until_sync = self._target_sync_updates - self.updates % self._target_sync_updates
            length = min(due - self.updates, until_sync, self._longest_burst)
            burst = self.replay.draw(length * self.agent.batch_size)
            if not self._replay_on_device:  # a replay in host memory sends frames, not row numbers
                gathered = self.replay.gather(Transitions(*map(torch.from_numpy, burst)))
                burst = Transitions(*(column.numpy() for column in gathered))
            yield burst

    def _run_burst(self, burst: Transitions[Array]) -> None:
        self.agent.optimizer.set_learning_rate(self.learning_rate(self.steps))
        self._learn(*burst)
        self.updates += len(burst.action) // self.agent.batch_size
        if self.updates % self._target_sync_updates == 0:
            self.agent.target.sync()
            self.syncs += 1

    def _update_from(self, *columns: Tensor) -> None:
        batch = Transitions(*columns)
        self.agent.update(self.replay.gather(batch) if self._replay_on_device else batch)

    def take_metrics(self) -> dict[str, float]:
        schedules = {"epsilon": self.epsilon(self.steps), "learning_rate": self.learning_rate(self.steps)}
        return self.agent.take_metrics() | schedules

    @property
    def diverged(self) -> int:
        return self._actors.diverged

    def close(self) -> None:
        """Frees the graphs, and lets go of the replay, now and not at some later garbage collection."""
        self._learn.close()
        self._actors.close()

    def state_dict(self) -> State:
        return {
            "steps": self.steps,
            "updates": self.updates,
            "syncs": self.syncs,
            "turns": self._turns,
            "rng": self._rng.bit_generator.state,
            "agent": self.agent.state_dict(),
            "replay": self.replay.state_dict(),
            **self._actors.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.steps, self.updates, self.syncs = state["steps"], state["updates"], state["syncs"]
        self._turns = state["turns"]
        self._rng.bit_generator.state = state["rng"]
        self.agent.load_state_dict(state["agent"])
        self.replay.load_state_dict(state["replay"])
        self._actors.load_state_dict(state)
