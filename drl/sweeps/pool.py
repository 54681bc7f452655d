"""Runs as Ray tasks. Ray queues, places and retries them."""

import signal
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from drl.config.plugins import given_parts
from drl.core.errors import NumericalError, UserError
from drl.core.formatting import format_number
from drl.core.spelling import spelling, spells_flags
from drl.experiments.probing import Experiment
from drl.policies.sources import eval_env_source, saved_source
from drl.storage.folder import Run, RunFolder
from drl.sweeps import cluster
from drl.sweeps.plan import Job
from drl.sweeps.shares import Resources, share_out
from drl.sweeps.transfer import Home, working_copy
from drl.training.startup import start_or_continue

_SAVE_SECONDS = 300
_LARGE_RUN_BYTES = 1_000_000_000


def _train(job: Job, home: Any, home_node: str, keep_replay: bool, flags: bool) -> str | None:
    """Returns the reason for a failure that trying again would only repeat. Ray retries any other."""
    at_home = ray.get_runtime_context().get_node_id() == home_node
    given_parts.update(job.parts)
    try:
        with (
            spelling(flags=flags),
            nullcontext(RunFolder(job.path)) if at_home else working_copy(home, job.path) as folder,
        ):
            if folder.complete(job.config) is None:
                source = saved_source(job.config, job.env_function, job.modules)
                eval_source = eval_env_source(job.config, job.eval_env_function, job.modules)
                experiment = Experiment(source, job.config, eval_source)
                experiment.evidence()  # to see what training then changes
                start_or_continue(job.config, source, folder, True, job.origin, experiment, start=job.start)
            if not keep_replay:
                folder.drop_replay()
    except (UserError, NumericalError) as error:
        return str(error)
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:  # cancelled, and saved. Ray would report an exit as a crash.
            raise KeyboardInterrupt from None
        raise
    return None


@dataclass
class Pool(ExitStack):
    """Ray starts with the first run that needs training. On the way out, runs that are under way save and stop."""

    address: str | None
    runs_at_once: int  # if there were room for all
    cores: int | None
    gpus: float | None
    retries: int
    keep_replay: bool
    say: Callable[[str], None]
    finished: dict[Path, Run] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__()
        self._tasks: dict[Future[str | None], tuple[Job, Any]] = {}  # each with Ray's reference
        self._nodes: list[Resources] = []

    def submit(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.path in self.failures or job.path in self._under_way():
                continue
            if (run := job.finished()) is not None:
                self.finished[job.path] = run
            else:
                self._launch(job)

    def wait_for(self, jobs: Iterable[Job]) -> None:
        awaited = {job.path for job in jobs}
        while awaited & self._under_way():
            # Not ray.wait, which turns the exit status that SIGTERM gives into 1.
            for outcome in wait(self._tasks, return_when=FIRST_COMPLETED).done:
                self._collect(self._tasks.pop(outcome)[0], outcome)

    def _under_way(self) -> set[Path]:
        return {job.path for job, _ in self._tasks.values()}

    def _launch(self, job: Job) -> None:
        if starting := not self._nodes:
            self._connect(job)
        config = job.config
        cores = self.cores or config.machine.threads
        on_gpu = config.device == "cuda"
        share = share_out(self._nodes, self.runs_at_once, on_gpu, cores, self.gpus, job.memory_bytes)
        if starting:
            gpus = f", {share.gpus:g} of a GPU" if share.gpus else ""
            memory = f"{share.memory_bytes / 1e9:.1f} GB of memory"
            self.say(f"Each run gets {share.cores} core{'s' * (share.cores > 1)}{gpus} and {memory}.")
        machine = config.machine.model_copy(update={"threads": share.cores})
        sent = replace(job, path=job.path.absolute(), config=config.model_copy(update={"machine": machine}))
        options = {"num_cpus": share.cores, "num_gpus": share.gpus, "memory": share.memory_bytes}
        remote = self._ending_workers if on_gpu or job.memory_bytes > _LARGE_RUN_BYTES else self._reusing_workers
        task = remote.options(**options).remote(sent, self._home, self._home_node, self.keep_replay, spells_flags())
        self._tasks[task.future()] = job, task

    def _connect(self, job: Job) -> None:
        self.enter_context(cluster.connected(self.address, job.modules))
        self.callback(self._stop)
        offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
        self._nodes = [Resources(int(o.get("CPU", 0)), o.get("GPU", 0), int(o.get("memory", 0))) for o in offers]
        # A worker that lives on keeps its first GPU, and may keep memory that Ray counts as free. Starting another
        # takes seconds, which only small runs notice. Ray takes max_calls here and not in `options`; 0 is no limit.
        self._reusing_workers, self._ending_workers = (
            ray.remote(retry_exceptions=True, max_retries=self.retries, max_calls=calls)(_train) for calls in (0, 1)
        )
        self._home_node = ray.get_runtime_context().get_node_id()
        here = NodeAffinitySchedulingStrategy(self._home_node, soft=False)
        home: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Home)
        self._home = None if self.address is None else home.options(scheduling_strategy=here).remote()

    def _collect(self, job: Job, outcome: Future[str | None]) -> None:
        try:
            failure = outcome.result()
        except ray.exceptions.RayTaskError as error:
            failure = f"{type(error.cause).__name__}: {error.cause}"
        except ray.exceptions.RayError as error:
            failure = str(error).partition("\n")[0]
        if failure is None and (run := job.finished()) is not None:
            self.finished[job.path] = run
            score = "no score" if run.score is None else f"score {format_number(run.score)}"
            self.say(f"{job.path}: {score} after {run.steps:,} steps and {run.seconds:,.1f} s.")
        else:
            self.failures[job.path] = failure or "It ended before its last step."
            self.say(f"{job.path} failed. {self.failures[job.path]}")

    def _stop(self) -> None:
        if self._tasks:
            self.say("Saving the runs that are under way. The same command continues the sweep.")
            for _, task in reversed(self._tasks.values()):  # the queued ones first, or they would start as others stop
                ray.cancel(task, recursive=False)
            wait(self._tasks, _SAVE_SECONDS)
