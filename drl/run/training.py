"""A run from start to finish: between the loop's turns it logs, evaluates, saves, and decides when to stop."""

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from drl.core.errors import NumericalError, UserError
from drl.core.records import State
from drl.envs import EnvSource
from drl.loops import ReplayLoop
from drl.run import machine
from drl.run.assembly import build_loop
from drl.run.checkpoint import Checkpoints
from drl.run.config import Config
from drl.run.evaluation import Evaluator
from drl.run.events import EventLog
from drl.run.folder import Run, RunFolder, command_for
from drl.run.monitor import Monitor
from drl.run.policy import Policy
from drl.run.progress import ProgressDisplay
from drl.run.settings import validate
from drl.run.signals import StopRequest, StopRequested, deferred_signals

_ATARI_COMPRESSION = 4  # what the check of free disk assumes; games usually do far better


@dataclass
class _Record:
    """What a run knows about itself, beyond its loop."""

    steps: int = 0
    updates: int = 0
    score: float | None = None  # of the latest evaluation
    evaluated_at: int = 0
    goal_checked_at: int = 0
    goal_reached: float | None = None  # a score that training and evaluation both reached, and the run ended on
    seconds: float = 0.0  # in all: training, evaluating and saving, but not starting up
    evaluation_seconds: float = 0.0

    def is_finished(self, config: Config) -> bool:
        out_of_steps = self.steps >= config.steps and self.evaluated_at == self.steps
        return out_of_steps or (self.goal_reached is not None and self.goal_reached >= config.goal.score)

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "updates": self.updates,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "score": self.score,
            "score_at_step": self.evaluated_at,
            "evaluation_seconds": self.evaluation_seconds,
        }


def train(config: Config, source: EnvSource, folder: RunFolder, quiet: bool = False) -> Run:
    """Starts a run in the folder, or continues the one that is there."""
    cores = min(config.machine.threads or machine.usable_cores(), machine.usable_cores())
    device = machine.choose_device(config.device, source.spaces)
    checkpoints = Checkpoints(folder.state, cores)
    with ExitStack() as stack:
        display = stack.enter_context(closing(ProgressDisplay(quiet)))
        saved = None
        if continuing := folder.saved_config() is not None:
            stack.enter_context(folder.locked())
            saved = _load_state(config, folder, checkpoints)
        record = _Record(**saved["record"]) if saved else _Record()
        if record.is_finished(config):
            further = "a higher --set goal.score" if record.steps < config.steps else "a larger --steps"
            display.say(f"{folder.path} is already finished, at {record.steps:,} steps. To go on, give {further}.")
            return folder.result(config, record.summary())

        display.say(_opening_line(config, device, record.steps))
        loop = stack.enter_context(closing(build_loop(config, source, device, cores)))
        folder.require_disk(_checkpoint_bytes(config, loop))
        if saved:
            _restore(loop, saved, display)
        if config.dqn.warmup_steps >= config.steps:
            display.say(f"Learning starts after dqn.warmup_steps, {config.dqn.warmup_steps:,}, so this run has none.")

        # Only now, when nothing can refuse it any more, does a new run leave anything on disk.
        if not continuing:
            stack.enter_context(folder.locked())
            if folder.saved_config() is not None:
                raise UserError(f"Another process has just started a run in {folder.path}. Use another --out.")
        folder.write_config(config)
        events = stack.enter_context(closing(EventLog(folder.path, loop.steps, saved and saved["events"])))
        monitor = Monitor(events, display, loop.steps, saved and saved["monitor"])
        evaluator = stack.enter_context(closing(Evaluator(source, cores)))
        threads = machine.torch_threads(cores, device, loop.agent.network)
        stack.enter_context(machine.torch_settings(threads, tf32=config.machine.precision != "float32"))
        stack.enter_context(torch.enable_grad())
        _Training(config, source, folder, loop, record, checkpoints, events, monitor, evaluator, display).run()
    return folder.result(config, record.summary())


def _load_state(config: Config, folder: RunFolder, checkpoints: Checkpoints) -> State | None:
    if not checkpoints.file.exists():
        if folder.policy.exists() or folder.best.exists():
            raise UserError(f"{folder.path} has a policy but no saved state to go on from. Use another --out.")
        return None
    saved = checkpoints.load()
    if differences := validate(saved["config"]).differences(config):
        raise UserError(f"The checkpoint in {folder.path} has other settings: {differences[0]}. Change it back.")
    return saved


def _restore(loop: ReplayLoop, saved: State, display: ProgressDisplay) -> None:
    loop.load_state_dict(saved.pop("loop"))
    if diverged := sum(group.diverged for group in loop.groups):
        display.say(
            f"The environment is not deterministic: {diverged} did not repeat their saved episodes. Those count "
            "as truncated, and new ones start. Training goes on, but not bit for bit."
        )


def _checkpoint_bytes(config: Config, loop: ReplayLoop) -> int:
    frames = min(config.steps, loop.replay.capacity) * loop.replay.row_bytes
    weights = sum(parameter.nbytes for parameter in loop.agent.network.parameters())
    return frames // (1 if config.protocol == "none" else _ATARI_COMPRESSION) + 10 * weights


def _opening_line(config: Config, device: torch.device, steps: int) -> str:
    protocol = "" if config.protocol == "none" else f" ({config.protocol} protocol)"
    return (
        f"{f'Resuming at {steps:,} steps:' if steps else 'Training'} {config.recipe} on {config.env}{protocol}, "
        f"{config.network} network, {config.num_envs} envs, {device.type}. "
        f"Episodes are cut at {config.max_episode_steps:,} steps."
    )


def _due(period: int, last_done_at: int, steps: int) -> bool:
    return period > 0 and steps // period > last_done_at // period


@dataclass
class _Training:
    config: Config
    source: EnvSource
    folder: RunFolder
    loop: ReplayLoop
    record: _Record
    checkpoints: Checkpoints
    events: EventLog
    monitor: Monitor
    evaluator: Evaluator
    display: ProgressDisplay

    def run(self) -> None:
        self._began = time.perf_counter() - self.record.seconds
        self._saved_at = self.loop.steps
        self._best_score = Policy.load(self.folder.best).score if self.folder.best.exists() else None
        self._machine = machine.describe(self.loop.agent.device)
        with deferred_signals() as stop:
            if not self.checkpoints.file.exists():
                self.events.text(0, "settings", self.config.to_toml())
                self._save_state()  # so that a policy without a state always means that the state was removed
            try:
                self._train(stop)
            except NumericalError as error:
                raise NumericalError(
                    f"Stopped at step {self.loop.steps:,}: {error}. The checkpoint of step {self._saved_at:,} is kept."
                ) from None
            if stop.signal is not None:
                self.display.close()
                self.display.say(
                    f"Stopped and saved at step {self.loop.steps:,}. "
                    f"Continue with: {command_for('resume', self.folder.path, self.config)}"
                )

    def _train(self, stop: StopRequest) -> None:
        turns = iter(self.loop)
        with suppress(StopRequested):
            while not self._attend(stop):
                for episode in next(turns):
                    self.monitor.add_episode(episode)
        self._save()

    def _attend(self, stop: StopRequest) -> bool:
        """Does whatever has fallen due, and says whether the run is over. A resumed run redoes what was cut."""
        config, record, steps = self.config, self.record, self.loop.steps
        stop.check()
        if _due(config.log.every_steps, self.monitor.logged_at, steps) or self.monitor.overdue:
            self._log()
        if _due(config.eval.every_steps, record.evaluated_at, steps) or steps >= config.steps:
            self._evaluate(stop)
        if _due(config.goal.every_steps, record.goal_checked_at, steps):
            record.goal_reached = self._confirmed_score(stop)
            record.goal_checked_at = steps
        record.steps = steps
        if record.is_finished(config):
            return True
        if _due(config.checkpoint.every_steps, self._saved_at, steps):
            self._save()
        return False

    def _log(self) -> None:
        if self.loop.steps > self.monitor.logged_at:
            self.monitor.log(self.loop.steps, self.config.steps, self.loop.take_metrics())

    def _confirmed_score(self, stop: StopRequest) -> float | None:
        """Training scores are free, so they say when an evaluation is worth its time."""
        recent, goal = self.monitor.recent_score, self.config.goal.score
        if recent is None or recent < goal:
            return None
        self._evaluate(stop)
        assert self.record.score is not None
        return min(recent, self.record.score) if self.record.score >= goal else None

    def _evaluate(self, stop: StopRequest) -> None:
        steps, settings, record = self.loop.steps, self.config.eval, self.record
        if record.evaluated_at == steps:
            return
        began = time.perf_counter()
        policy = self._checked_policy()
        policy.network.eval()
        try:
            result = self.evaluator.evaluate(
                policy, settings.episodes, self._evaluation_seed, settings.epsilon, stop.check
            )
        finally:
            policy.network.train()
        policy.score = record.score = result.mean
        record.evaluated_at = steps
        if self._best_score is None or result.mean >= self._best_score:
            self._best_score = result.mean
            policy.save(self.folder.best)
        self.events.scalars(steps, {"eval/return": result.mean, "eval/length": sum(result.lengths) / settings.episodes})
        self.display.say(f"Evaluation at step {steps:,}: {result}")
        record.evaluation_seconds += time.perf_counter() - began

    @property
    def _evaluation_seed(self) -> int:
        """Beyond any seed that `drl eval` takes, so that its games are not those that chose the best policy."""
        return 2**64 + self.config.seed

    def _checked_policy(self) -> Policy:
        self._log()  # a NaN in the metrics is nearer to the source
        network = self.loop.agent.network
        for name, parameter in network.named_parameters():
            if not parameter.isfinite().all():
                raise NumericalError(f"the weights {name} are not finite; try a lower optimizer.learning_rate")
        score = self.record.score if self.record.evaluated_at == self.loop.steps else None
        return Policy(network, self.source.spaces, self.config, self.loop.steps, score)

    def _save(self) -> None:
        """The state goes last. If the process dies between the files, resuming writes the others again."""
        record, config = self.record, self.config
        self._checked_policy().save(self.folder.policy)
        record.steps, record.updates = self.loop.steps, self.loop.updates
        record.seconds = time.perf_counter() - self._began
        facts = {"env": config.env, "protocol": self.source.protocol, "seed": config.seed}
        scores = {"best_score": self._best_score, "training_score": self.monitor.recent_score}
        self.folder.write_summary(record.summary() | scores | facts | self._machine)
        self._save_state()
        self._saved_at = self.loop.steps

    def _save_state(self) -> None:
        self.checkpoints.save(
            {
                "config": self.config.model_dump(),
                "record": asdict(self.record),
                "loop": self.loop.state_dict(),
                "monitor": self.monitor.state_dict(),
                "events": self.events.state_dict(),
            }
        )
