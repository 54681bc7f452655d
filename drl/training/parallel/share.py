"""One rank's share of a run. Every rank calls each of its methods at the same time, rank 0 included."""

from typing import Any

import cloudpickle
import numpy as np

from drl.algorithms import Algorithm, Resources
from drl.core.errors import NumericalError, UserError
from drl.core.records import Episode, Progress, State
from drl.envs import EnvSource
from drl.envs.calls import EnvCall, packed
from drl.loops import ReplayLoop, RolloutLoop
from drl.runtime import machine, ranks
from drl.runtime.process_groups import ProcessTeam
from drl.training.parallel.transfer import on_host
from drl.training.startup import build_alone

# The ranks compare counts after a stride of several turns. Doing so at each turn would keep the quicker rank waiting.
# Ranks that fill a rollout have no gradient to wait for meanwhile, so they gain from longer strides.
_SHORTEST_STRIDE, _LONGEST_STRIDE = 8, 32


class Share:
    """Within a stride, the ranks cannot know each other's steps, since the rows that open episodes are none.

    So each loop is given the same estimate, from the pace of the last stride. The number of updates and the learning
    rate follow from that, and are therefore the same on all ranks. After the stride, the count is exact again.
    """

    def __init__(self, team: ProcessTeam, config: Algorithm, source: EnvSource) -> None:
        self._team, self._first_env = team, team.rank * config.num_envs // team.size
        usable = machine.usable_cores()
        cores = min(config.machine.threads or max(1, usable // ranks.launch().local_size), usable)
        self.trainer = build_alone(config.share_of(team.rank), Resources(source, cores))
        if not isinstance(self.trainer.loop, ReplayLoop | RolloutLoop):
            raise UserError(f"{config.algorithm} has a loop of its own, which cannot be shared out by torchrun.")
        self.loop = self.trainer.loop
        self._turns = iter(self.loop)
        between_updates = self.loop.rollout.steps if isinstance(self.loop, RolloutLoop) else 1
        self._stride_turns = min(max(between_updates, _SHORTEST_STRIDE), _LONGEST_STRIDE)
        self._stride_steps = config.num_envs * self._stride_turns  # of the last stride, on all ranks

    def stride(self, is_signalled: bool = False) -> tuple[list[Episode], bool]:
        """Returns the episodes that ended on all ranks, and whether any rank has had a signal to stop."""
        loop, start, turns = self.loop, self.loop.steps, []
        if not start:  # also when resuming a run that was stopped before its first step
            self._start_alike()
        with ranks.learning_with(self._team):
            for turn in range(1, self._stride_turns + 1):
                under_way = loop.steps_under_way
                loop.steps = before = start + self._stride_steps * turn // self._stride_turns - under_way
                turns.append((under_way, [(end - before, *rest) for end, *rest in next(self._turns)]))
        reports, signals = zip(*self._team.gather((turns, is_signalled)), strict=True)

        # Steps are numbered as one process would: turn by turn, and within a turn in the order of the environments.
        episodes, loop.steps = [], start
        for steps, ended in (report[turn] for turn in range(self._stride_turns) for report in reports):
            episodes += [Episode(loop.steps + offset, *rest) for offset, *rest in ended]
            loop.steps += steps
        self._stride_steps = loop.steps - start
        return episodes, any(signals)

    def _start_alike(self) -> None:
        """All agents come from one seed, but only rank 0 has read `init_from`, and a user's code may ignore seeds."""
        agent = self.loop.agent
        state = self._team.broadcast(None if self._team.rank else on_host(agent.state_dict()))
        if self._team.rank:
            agent.load_state_dict(state)

    def take_metrics(self, peek: bool) -> dict[str, float] | NumericalError:
        """Each one's mean over the ranks that have it."""
        own: dict[str, float] | NumericalError
        try:
            own = self.loop.take_metrics(peek)
        except NumericalError as error:
            own = error
        columns: dict[str, list[float]] = {}
        for metrics in self._team.gather(own):
            if isinstance(metrics, NumericalError):
                return metrics
            for name, value in metrics.items():
                columns.setdefault(name, []).append(value)
        return {name: float(np.mean(values)) for name, values in columns.items()}

    def call_envs(self, call: EnvCall) -> list[Any]:
        own = packed(self.loop.call_envs(call.from_env(self._first_env)))
        return [result for results in self._team.gather(own, patiently=True) for result in cloudpickle.loads(results)]

    def count_not_restored(self) -> int:
        return sum(self._team.gather(self.loop.not_restored, patiently=True))

    def state_dict(self) -> State:
        return self.loop.state_dict() | {"stride_steps": self._stride_steps}

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        self._stride_steps = state["stride_steps"]
        self.loop.load_state_dict(state, progress)

    def close(self) -> None:
        self.loop.close()
