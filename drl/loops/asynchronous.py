"""A3C: rollout loops in worker processes, which step one shared set of weights without a lock."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import torch
import torch.multiprocessing  # teaches multiprocessing to pass tensors in shared memory
from torch import Tensor

from drl.agents import RolloutAgent
from drl.agents.descent import parameters_of
from drl.agents.state import members_of
from drl.core.errors import UserError
from drl.core.records import Episode, Progress, State
from drl.envs.calls import CallLog, EnvCall, packed
from drl.envs.vector import MAX_ENVS
from drl.loops.rollout import RolloutLoop
from drl.nets import Optimizer
from drl.runtime.workers import Worker, close_all, with_answers

# Makes a worker's loop around its copy of the agent, from the worker's number and the step that it starts at.
LoopMaker: TypeAlias = Callable[[RolloutAgent, int, int], RolloutLoop]

# Workers are granted this many steps at a time. So they keep to the budget, and rest while the run is saved.
_GRANT_STEPS = 256
_PATIENCE_SECONDS = 0.5  # then the loop yields with no news, so that a signal is not kept waiting


class _Report(NamedTuple):
    steps: int
    updates: int
    episodes: list[Episode]  # their steps count from the grant's start
    metrics: dict[str, float]


class AsynchronousLoop:
    """Yields as reports come in. Their order is a race, so no two runs are alike, and resuming starts new episodes."""

    not_restored = 0

    def __init__(self, agent: RolloutAgent, make_loop: LoopMaker, *, workers: int, total_steps: int) -> None:
        _refuse_torch_optimizers(agent)
        self.steps = self.updates = 0
        self.in_environment = False
        self._shared, self._make_loop = agent, make_loop
        self._worker_count, self._total_steps = workers, total_steps
        self._workers: list[Worker] = []
        self._granted: dict[Worker, int] = {}
        self._early_reports: dict[Worker, _Report] = {}  # those that a call has had to wait for
        self._calls, self._closed = CallLog(), False
        self._metrics: dict[str, list[float]] = {}
        self._snapshot, self._snapshot_at = copy.deepcopy(agent), -1

    def _start_workers(self) -> None:
        if self._workers:
            return
        agent = self._shared
        for number in range(self._worker_count):
            service = partial(_working, self._make_loop, agent, number, self.steps)
            self._workers.append(Worker(service, agent.optimizer, list(agent.network.buffers())))
        for call in self._calls.to_repeat():
            self._ask_workers(call)

    def __iter__(self) -> Iterator[list[Episode]]:
        self._start_workers()
        granted = self._granted
        while True:
            for worker in self._workers:
                left = self._total_steps - self.steps - sum(granted.values())
                if worker not in granted and left > 0:
                    granted[worker] = min(left, _GRANT_STEPS)
                    worker.ask((self.steps, granted[worker]))
            episodes = []
            for worker in list(self._early_reports) or with_answers(self._workers, _PATIENCE_SECONDS):
                self.in_environment = True
                report = self._early_reports.pop(worker, None) or worker.answer()  # or its error
                self.in_environment = False
                episodes += self._count(report)
                del granted[worker]
            yield episodes

    def abandon_turn(self) -> list[Episode]:
        """The state is the shared weights and their optimiser, which no one worker's failure spoils."""
        return []

    def _count(self, report: _Report) -> list[Episode]:
        episodes = [episode._replace(ended_at_step=self.steps + episode.ended_at_step) for episode in report.episodes]
        self.steps += report.steps
        self.updates += report.updates
        for name, value in report.metrics.items():
            self._metrics.setdefault(name, []).append(value)
        return episodes

    def snapshot(self) -> RolloutAgent:
        """A copy that holds still, and stays the same until `steps` changes."""
        if self._snapshot_at != self.steps:
            self._snapshot.load_state_dict(self._shared.state_dict())
            self._snapshot_at = self.steps
        return self._snapshot

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        metrics, self._metrics = self._metrics, self._metrics if peek else {}
        return {name: sum(values) / len(values) for name, values in metrics.items()}

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Each worker first finishes the steps that it has been granted."""
        results = []
        if not self._closed:
            self._start_workers()
            for worker in self._granted.keys() - self._early_reports.keys():
                self._early_reports[worker] = worker.answer()
            results = self._ask_workers(call)
        self._calls.add(self.steps, call, results)
        return results

    def _ask_workers(self, call: EnvCall) -> list[Any]:
        self.in_environment = True
        for number, worker in enumerate(self._workers):
            worker.ask(call.from_env(number * MAX_ENVS))
        results = [result for worker in self._workers for result in cloudpickle.loads(worker.answer())]
        self.in_environment = False
        return results

    def close(self) -> None:
        self._closed = True
        close_all(self._workers)

    def state_dict(self) -> State:
        return {
            "steps": self.steps,
            "updates": self.updates,
            "agent": self.snapshot().state_dict(),
            "metrics": json.dumps(self._metrics),
            "calls": self._calls.to_json(),
        }

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        self.steps, self.updates, self._snapshot_at = state["steps"], state["updates"], -1
        self._shared.load_state_dict(state["agent"])
        self._metrics, self._calls = json.loads(state.get("metrics", "{}")), CallLog(state.get("calls", "[]"))


def _refuse_torch_optimizers(agent: RolloutAgent) -> None:
    """Each worker would create a state of its own, and no checkpoint would hold it."""
    for value in vars(agent).values():
        for part in (value, *members_of(value).values()):
            if isinstance(part, torch.optim.Optimizer):
                raise UserError(
                    f"A3C's workers share their optimiser's state, and that of torch.optim's {type(part).__name__} "
                    "cannot be shared. Use an optimiser from drl.nets, or a2c with machine.env_processes."
                )


class _Hogwild(Optimizer):
    """Applies a worker's gradients to the shared weights, and then takes those as the worker's own."""

    def __init__(self, own_parameters: list[Tensor], shared: Optimizer) -> None:
        super().__init__(own_parameters, shared.learning_rate)
        self._shared = shared

    def set_learning_rate(self, learning_rate: float) -> None:
        self._shared.set_learning_rate(learning_rate)

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        self._shared.step(gradients)
        torch._foreach_copy_(self.parameters, self._shared.parameters)


@contextmanager
def _working(
    make_loop: LoopMaker, agent: RolloutAgent, number: int, first_step: int, optimizer: Optimizer, buffers: list[Tensor]
) -> Iterator[Callable[[Any], _Report | bytes]]:
    torch.set_num_threads(1)
    agent.optimizer = _Hogwild(parameters_of(agent.optimizer), optimizer)
    for own, shared in zip(agent.network.buffers(), buffers, strict=True):
        own.data = shared  # the normalisers learn from every worker

    def play(grant: tuple[int, int]) -> _Report:
        start, steps = grant
        loop.steps, loop.updates = start, 0  # schedules follow the whole run's count
        episodes = []
        while loop.steps < start + steps:
            episodes += [episode._replace(ended_at_step=episode.ended_at_step - start) for episode in next(turns)]
        return _Report(loop.steps - start, loop.updates, episodes, loop.take_metrics())

    with closing(make_loop(agent, number, first_step)) as loop:
        turns = iter(loop)
        yield lambda orders: packed(loop.call_envs(orders)) if isinstance(orders, EnvCall) else play(orders)
