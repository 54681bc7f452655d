"""The loop of agents that learn from their latest steps, and then forget them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from drl.agents import RolloutAgent
from drl.core.errors import UserError
from drl.core.records import Array, Episode, Progress, State
from drl.envs import ResumableEnvs
from drl.loops.actors import Actor, ActorLoop
from drl.memory import Rollout
from drl.memory.sequences import draw_sequences
from drl.nets.recurrent import Memory
from drl.runtime import ranks
from drl.runtime.capture import TAPE_BYTES, Capturer


class RolloutLoop(ActorLoop):
    """The `Loop` of a rollout agent. Each turn steps every environment once, and learns if that filled the rollout.

    Groups are served in turn, so one emulates while the network runs on the next. Every action that is learned from
    was drawn from the weights that the learning starts with.

    A recurrent network's state goes from each step to the next through the host, and is in the rollout too. So each
    sequence is learned from with the state that it began with.

    Args:
        groups: A list of `ResumableEnvs`. Their total number of environments is the rollout's `num_envs`.
        agent: A `RolloutAgent`.
        rollout: The `Rollout` that the loop fills.
        epochs: Passes over each rollout.
        minibatches: Gradient steps in each pass.
        rng: For the actions, and the order of the minibatches.
        graphs: Captures the agent's network and loss, which must then obey the rules of capture.
        padded: Fills minibatches up with rows of weight 0, since every new size needs a new graph. Batch statistics
            would count those rows.
    """

    agent: RolloutAgent

    def __init__(
        self,
        groups: Sequence[ResumableEnvs],
        agent: RolloutAgent,
        rollout: Rollout,
        *,
        epochs: int = 1,
        minibatches: int = 1,
        rng: np.random.Generator,
        graphs: bool = True,
        padded: bool = True,
    ) -> None:
        # Sequences are many small calls however large they are, so a larger tape still pays.
        capturer = Capturer(agent.device, graphs, TAPE_BYTES * (3 if agent.network.state_size else 1))
        super().__init__(groups, agent, agent.forward, capturer, rng)
        self.rollout, self._lanes = rollout, groups[0].envs.lanes
        self._epochs, self._minibatches, self._padded = epochs, minibatches, padded
        self._state_size = agent.network.state_size
        self._states = np.zeros((rollout.num_envs, self._state_size), np.float32)  # after the latest observations
        self._column_names: list[str] = []
        self._learn = self.capturer(self._update_from)

    def __iter__(self) -> Iterator[list[Episode]]:
        while True:
            yield self._take_turn()

    def _take_turn(self) -> list[Episode]:
        rollout, episodes, waiting = self.rollout, [], []
        for actor in self._actors:
            steps_before, steps_after = self.steps, self.steps + actor.group.steps_under_way
            self._awaited, self.in_environment = actor, True
            step = actor.group.recv()
            self.steps, self.in_environment = steps_after, False
            inputs = (step.mask, self._recall(actor, step.first)) if self._state_size else (step.mask,)
            actor.see(step.observation, step.first, *inputs)
            rollout.observe(actor.members, step, actor.stack.stacks)
            episodes += actor.ended_episodes(step, steps_before)
            outputs = self._remember(actor, actor.see.result())
            if rollout.may_fill:
                rollout.write(actor.members, outputs=outputs)
                waiting.append((actor, outputs, inputs))
            else:
                self._act(actor, outputs, step.mask)

        if learned := rollout.may_fill and all(ranks.team.gather(rollout.full)):
            self._learn_from_rollout()
            rollout.restart()
        for actor, outputs, inputs in waiting:
            if learned:
                actor.act(*inputs)
                outputs = self._remember(actor, actor.act.result())
            self._act(actor, outputs, inputs[0])
        rollout.row += 1
        return episodes

    @property
    def steps_under_way(self) -> int:
        """What the next turn will add to `steps`."""
        return sum(actor.group.steps_under_way for actor in self._actors)

    def abandon_turn(self) -> list[Episode] | None:
        """Once a group has been served, its environments are a step ahead of the rest."""
        return [] if self._awaited is self._actors[0] else None

    def _recall(self, actor: Actor, first: Array) -> Array:
        """The state that the group brings to this row."""
        state = np.where(first[:, None], 0, self._states[actor.members])
        self.rollout.write(actor.members, state=state)
        return state

    def _remember(self, actor: Actor, outputs: Array) -> Array:
        """Keeps the next state, if the outputs end in one, and returns the rest."""
        if not self._state_size:
            return outputs
        self._states[actor.members] = outputs[:, -self._state_size :]
        return outputs[:, : -self._state_size]

    def _act(self, actor: Actor, outputs: Array, mask: Array) -> None:
        actions = self.agent.choose(outputs, mask, self.steps, self._rng)
        actor.group.send(actions)
        self.rollout.write(actor.members, outputs=outputs, action=actions)

    def _learn_from_rollout(self) -> None:
        experience = self.rollout.experience()
        cells = np.flatnonzero(experience.valid)
        if not all(ranks.team.gather(len(cells))):
            return
        columns = {name: _column(name, rows, len(cells)) for name, rows in self.agent.prepare(experience).items()}
        self._column_names = list(columns)
        self.agent.before_update(self.steps)
        minibatches = self._draw_sequences(experience.valid) if self._state_size else self._draw_minibatches(len(cells))
        for rows, weights, *memory in ranks.team.match_minibatches(minibatches):
            self._learn(cells[rows], weights, *(column[rows] for column in columns.values()), *memory)
            self.updates += 1
        self.agent.after_update(self.rollout.observations)

    def _draw_sequences(self, valid: Array) -> Iterator[tuple[Array, ...]]:
        states, steps = self.rollout.states, self.rollout.steps
        return draw_sequences(valid, states, steps, self._epochs, self._minibatches, self._padded, self._rng)

    def _draw_minibatches(self, count: int) -> Iterator[tuple[Array, ...]]:
        """Rows and their weights."""
        parts = min(self._minibatches, count)
        size = math.ceil(self.rollout.steps * self.rollout.num_envs / self._lanes / self._minibatches)
        longest = max(ranks.team.gather(math.ceil(count / parts)))  # NCCL needs all ranks to capture the same calls
        while size < longest:
            size += math.ceil(size / 4)
        for _ in range(self._epochs):
            order = self._rng.permutation(count) if parts > 1 else np.arange(count)
            for part in range(parts):
                chosen = order[part::parts]
                size = size if self._padded else max(2, len(chosen))  # batch normalisation refuses a single row
                rows, weights = np.zeros(size, np.int64), np.zeros(size, np.float32)
                rows[: len(chosen)], weights[: len(chosen)] = chosen, 1 / len(chosen)
                yield rows, weights

    def _update_from(self, cells: Tensor, weights: Tensor, *tensors: Tensor) -> None:
        columns: dict[str, Any] = dict(zip(self._column_names, tensors, strict=False))
        if self._state_size:
            columns["memory"] = Memory(*tensors[len(columns) :])
        self.agent.update(self.rollout.gather(cells), weights, **columns)

    def state_dict(self) -> State:
        states = {"states": self._states.copy()} if self._state_size else {}
        return super().state_dict() | {"rollout": self.rollout.state_dict(), **states}

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        self.rollout.load_state_dict(state["rollout"])
        self._states[:] = state.get("states", 0)
        super().load_state_dict(state, progress)


def _column(name: str, rows: Array | Tensor, count: int) -> Array:
    """As a network takes it: a user's arithmetic in NumPy easily gives float64."""
    column = rows.numpy(force=True) if isinstance(rows, Tensor) else np.asarray(rows)
    if column.shape[:1] != (count,):
        raise UserError(
            f"prepare must give each column a row for each of the {count} valid transitions, and {name} has the shape "
            f"{column.shape}. Index an array of [time, environment] with experience.valid."
        )
    return column.astype(np.float32) if column.dtype == np.float64 else column
