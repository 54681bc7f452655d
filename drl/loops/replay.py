"""The loop of agents that learn from a replay."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from drl.agents import ReplayAgent
from drl.core.errors import UserError
from drl.core.records import Array, Episode, Progress, State, Transitions
from drl.core.schedules import Schedule, constant
from drl.envs import ResumableEnvs
from drl.loops.actors import Actor, ActorLoop
from drl.memory import Replay
from drl.runtime.capture import Capturer

# Updates that fall due together run as one burst, with one gather and one pass of the target network.
# These bound its memory, and the number of graphs: each length of burst has its own.
_BURST_UPDATES = 8
_BURST_SAMPLES = 1024
_FULL_CORRECTION = constant(1.0)


class ReplayLoop(ActorLoop):
    """The `Loop` of a replay agent. Each turn steps one group of environments, and takes the updates that are due.

    A group is always emulating between its turns, and on a GPU the updates run meanwhile. There are no
    threads or races: the order of operations, and so the result, is that of a serial program.

    Args:
        groups: A list of `ResumableEnvs`. Their total number of environments is the replay's `num_envs`.
        agent: A `ReplayAgent`.
        replay: The `Replay` that the loop fills and samples.
        importance_exponent: Of a prioritised replay's weights, as a function of the environment steps. Default: 1.
        warmup_steps: Environment steps before the first update.
        update_every_steps: Environment steps for each gradient step.
        rng: For all of the agent's random numbers.
        graphs: Captures the agent's `act` and `update`, which must then obey the rules of capture.
    """

    agent: ReplayAgent

    def __init__(
        self,
        groups: Sequence[ResumableEnvs],
        agent: ReplayAgent,
        replay: Replay,
        *,
        importance_exponent: Schedule = _FULL_CORRECTION,
        warmup_steps: int,
        update_every_steps: float,
        rng: np.random.Generator,
        graphs: bool = True,
    ) -> None:
        super().__init__(groups, agent, agent.act, Capturer(agent.device, graphs, agent.tape_bytes), rng)
        self.replay, self._turns = replay, 0
        self._importance_exponent = importance_exponent
        self._warmup_steps = warmup_steps
        self._update_every_steps = update_every_steps
        self._longest_burst = max(1, min(_BURST_UPDATES, _BURST_SAMPLES // agent.batch_size))
        self._replay_on_device = replay.device.type == agent.device.type
        self._learn = self.capturer(self._update_from)
        self._draws_to_act = True  # until a turn shows otherwise
        self._keywords: list[str] = []  # what the agent's update takes beside the transitions
        self._unranked: dict[str, Array] = {}  # the latest burst's starts and, once they are read, its errors

    def __iter__(self) -> Iterator[list[Episode]]:
        while True:
            yield self._take_turn(self._actors[self._turns % len(self._actors)])

    def _take_turn(self, actor: Actor) -> list[Episode]:
        group, steps_before = actor.group, self.steps
        self.steps += group.steps_under_way
        self._turns += 1
        # For `abandon_turn`. Reading a generator's state is slow, and many turns draw nothing before the step.
        generators = (self._rng, self.replay.rng) if self._draws_to_act or self.updates < self._updates_due else ()
        self._turn_began = steps_before, [(rng, rng.bit_generator.state) for rng in generators]
        bursts = self._draw_bursts()
        burst = next(bursts, None)  # drawn while the emulators are still running
        drawn = self.agent.draw_for_acting(group.envs.num_envs, self._rng)
        self._draws_to_act = bool(drawn)

        self.in_environment = True
        step = group.recv()
        self.in_environment = False
        actor.see(step.observation, step.first, step.mask, *drawn)
        while burst is not None:  # queued behind acting, and not waited for
            self._run_burst(burst)
            burst = next(bursts, None)
        group.send(self.agent.explore(actor.members, actor.see.result(), step, self.steps, self._rng))

        rewards, terminal = self.replay.add(step, actor.stack.newest)
        self.agent.observe(actor.members, rewards, terminal, step.first, self.updates)
        return actor.ended_episodes(step, steps_before)

    @property
    def steps_under_way(self) -> int:
        """What the next turn will add to `steps`."""
        return self._actors[self._turns % len(self._actors)].group.steps_under_way

    @property
    def _updates_due(self) -> int:
        return int((self.steps - self._warmup_steps) / self._update_every_steps)

    def abandon_turn(self) -> list[Episode]:
        self.steps, generators = self._turn_began
        self._turns -= 1
        for rng, state in generators:
            rng.bit_generator.state = state
        return []

    def _draw_bursts(self) -> Iterator[Array]:
        """The updates that the step count calls for."""
        due = self._updates_due
        while self.updates < due and self.replay.ready:
            length = min(due - self.updates, self.agent.longest_burst(self.updates), self._longest_burst)
            yield self._draw_burst(length)

    def _draw_burst(self, updates: int) -> Array:
        """Stages the burst's arguments, and returns the rows at which its transitions start."""
        replay, starts = self.replay, self.replay.sample_indices(updates * self.agent.batch_size)
        transitions, keywords = replay.describe(starts), self.agent.draw_for_update(replay, starts, self._rng)
        if replay.priorities:
            batches = starts.reshape(updates, -1) % replay.capacity
            keywords["weights"] = replay.priorities.weights(batches, self._importance_exponent(self.steps)).ravel()
        self._keywords = list(keywords)
        # A replay in host memory sends frames, not row numbers.
        self._learn.stage(*keywords.values(), *(transitions if self._replay_on_device else replay.on_host(transitions)))
        return starts

    def _run_burst(self, starts: Array) -> None:
        if self._unranked:  # priorities are updated one burst late, which avoids a GPU synchronisation
            self.replay.reprioritise(**self._read_errors())
        self.agent.before_update(self.steps)
        self._learn.launch()
        self._unranked = {"starts": starts} if self.replay.priorities else {}
        self.updates += len(starts) // self.agent.batch_size
        self.agent.after_update(self.updates)

    def _update_from(self, *arguments: Tensor) -> Tensor | None:
        batch = Transitions(*arguments[len(self._keywords) :])
        batch = self.replay.gather(batch) if self._replay_on_device else batch
        errors = self.agent.update(batch, **dict(zip(self._keywords, arguments, strict=False)))
        if errors is None and self.replay.priorities:
            raise UserError(
                "With replay.prioritised, the agent's update must return an error for each transition. "
                "In a subclass, write: return super().update(...)."
            )
        return errors

    def _read_errors(self) -> dict[str, Array]:
        if "errors" not in self._unranked:
            self._unranked["errors"] = self._learn.result()
        return self._unranked

    def state_dict(self) -> State:
        unranked = {"unranked": self._read_errors()} if self._unranked else {}
        return super().state_dict() | {"turns": self._turns, "replay": self.replay.state_dict(), **unranked}

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        self._turns, self._unranked = state["turns"], state.get("unranked", {})
        self.replay.load_state_dict(state["replay"])
        super().load_state_dict(state, progress)
