"""A run from start to finish: between the loop's turns it logs, evaluates, saves, and decides when to stop."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from drl.algorithms import Algorithm, Trainer
from drl.core.errors import NumericalError, UserError
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource
from drl.nets.attributes import left_unchanged
from drl.policies.evaluation import Evaluator
from drl.policies.playing import NoEnvironment
from drl.policies.policy import Policy
from drl.runtime import machine
from drl.runtime.generators import global_state, seeded_globals
from drl.storage.checkpoint import Checkpoints
from drl.storage.events import EventLog
from drl.storage.folder import RunFolder, command_for
from drl.training.forecast import Forecast
from drl.training.monitor import Monitor
from drl.training.progress import ProgressDisplay
from drl.training.signals import EnvironmentHung, StopRequest, StopRequested, deferred_signals

# A policy that is stuck plays every episode to the limit. So evaluations wait until training has taken this many
# steps for each of theirs.
_TRAINING_STEPS_PER_EVALUATION_STEP = 3


@dataclass
class Record:
    """What a run knows about itself, beyond its loop."""

    steps: int = 0
    updates: int = 0
    score: float | None = None  # of the latest evaluation
    evaluated_at: int = 0
    evaluation_steps: int = 0  # of the latest evaluation
    goal_checked_at: int = 0
    goal_reached: float | None = None  # a score that training and evaluation both reached, and the run ended on
    seconds: float = 0.0  # in all: training, evaluating and saving, but not starting up
    evaluation_seconds: float = 0.0

    @property
    def rested_at(self) -> int:
        """The step by which training has made up for the latest evaluation."""
        return self.evaluated_at + _TRAINING_STEPS_PER_EVALUATION_STEP * self.evaluation_steps

    def is_finished(self, config: Algorithm) -> bool:
        return self.has_ended(config) and self.evaluated_at == self.steps and self.score is not None

    def has_ended(self, config: Algorithm) -> bool:
        """Whether training has, though the last evaluation may be to come."""
        return self.steps >= config.steps or (self.goal_reached is not None and self.goal_reached >= config.goal.score)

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


def _due(period: int, last_done_at: int, steps: int) -> bool:
    return period > 0 and steps // period > last_done_at // period


@dataclass
class Training:
    config: Algorithm
    source: EnvSource
    folder: RunFolder
    trainer: Trainer
    record: Record
    checkpoints: Checkpoints
    events: EventLog
    monitor: Monitor
    evaluator: Evaluator
    display: ProgressDisplay
    followed: Policy | None  # it acts in place of the network

    def __post_init__(self) -> None:
        self._loop = self.trainer.loop
        self._saved_at, self._saved_time = self._loop.steps, time.monotonic()
        self._lone_policy_at: int | None = None  # the step of a policy that was saved without the state
        self._evaluating = self._salvaged = False
        self._can_evaluate = True
        self._forecast = Forecast(self.config, self._loop.updates)
        self._best_score = Policy.load(self.folder.best).score if self.folder.best.exists() else None
        self._machine = machine.describe(self.trainer.device)
        self._began = time.perf_counter() - self.record.seconds

    def run(self, after_save: Callable[[], None]) -> None:
        self._after_save = after_save
        with deferred_signals(self._in_environment, self._give_up_waiting) as stop:
            if not self.checkpoints.file.exists():
                self.events.text(0, "settings", self.config.to_toml())
                self._save_state()  # so that a policy without a state always means that the state was removed
            try:
                self._train(stop)
            except EnvironmentHung:
                self._give_up_waiting()
            except NumericalError as error:
                if self._saved_at == 0:  # what led up to a NaN is suspect, so it replaces no checkpoint
                    self._salvage()
                raise NumericalError(f"Stopped at step {self._loop.steps:,}: {error}. {self._what_is_kept}") from None
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self._salvage()
                if isinstance(error, Exception) and machine.is_out_of_memory(error):
                    raise UserError(
                        f"Out of memory at step {self._loop.steps:,}. {self._what_is_kept} "
                        "Free some and run this again, or train with smaller batches."
                    ) from error
                error.add_note(self._what_is_kept)
                raise

    def _train(self, stop: StopRequest) -> None:
        turns = iter(self._loop)
        with suppress(StopRequested):
            while not self._attend(stop):
                self.monitor.add_episodes(next(turns))
        self._evaluating = False
        self._save()
        if stop.signal is not None:
            self._say_stopped(f"Stopped and saved at step {self._loop.steps:,}.")

    def _in_environment(self) -> bool:
        return not self._salvaged and (self._evaluating or self._loop.in_environment)

    def _salvage(self) -> None:
        """Saves what an environment's failure has left sound. A failure elsewhere may have cut an update short."""
        if not self._in_environment():
            return
        self._salvaged = True
        episodes = [] if self._evaluating else self._loop.abandon_turn()
        if self._loop.steps == self._saved_at:
            return
        try:
            if episodes is None:
                self._checked_policy().save(self.folder.policy)
                self._lone_policy_at = self._loop.steps
            else:
                self.monitor.add_episodes(episodes)
                self._save()
        except Exception as error:  # the environment's failure is the one to raise
            self.display.say(f"Could not save: {error}")

    def _give_up_waiting(self) -> None:
        self._salvage()
        self._say_stopped(f"The environment is not answering, so the run stops without it. {self._what_is_kept}")

    def _say_stopped(self, reason: str) -> None:
        self.display.close()
        self.display.say(f"{reason} Continue with: {command_for('resume', self.folder.path, self.config)}")

    @property
    def _what_is_kept(self) -> str:
        policy = "" if self._lone_policy_at is None else f", and the policy of step {self._lone_policy_at:,}"
        return f"The checkpoint of step {self._saved_at:,} is kept{policy}."

    def _attend(self, stop: StopRequest) -> bool:
        """Does whatever has fallen due, and says whether the run is over. A resumed run redoes what was cut."""
        config, record, steps = self.config, self.record, self._loop.steps
        stop.check()
        if _due(config.log.every_steps, self.monitor.logged_at, steps) or self.monitor.overdue:
            self._log()
        periodic = _due(config.eval.every_steps, record.evaluated_at, steps) and steps >= record.rested_at
        if steps >= config.steps and steps > self._saved_at:
            self._save()  # the last evaluation may crash the whole process
        if periodic or steps >= config.steps or record.has_ended(config):
            self._evaluate(stop)
        if _due(config.goal.every_steps, record.goal_checked_at, steps):
            self._check_goal(stop)
        record.steps = steps
        if record.is_finished(config):
            return True
        overdue = 0 < config.checkpoint.every_seconds <= time.monotonic() - self._saved_time
        if overdue or _due(config.checkpoint.every_steps, self._saved_at, steps):
            self._save()
        training_seconds = time.perf_counter() - record.evaluation_seconds
        if forecast := self._forecast.observe(steps, self._loop.updates, training_seconds):
            self.display.say(forecast)
        return False

    def _log(self) -> None:
        if self._loop.steps > self.monitor.logged_at:
            self.monitor.log(self._loop.steps, self._loop.take_metrics())

    def _check_goal(self, stop: StopRequest) -> None:
        """Training scores are free, so they say when an evaluation is worth its time."""
        record, recent, goal = self.record, self.monitor.recent_score, self.config.goal.score
        if recent is None or recent < goal or self.monitor.recent_episodes < self.config.goal.episodes:
            record.goal_reached, record.goal_checked_at = None, self._loop.steps
            return
        score = self._evaluate(stop)
        record.goal_reached = min(recent, score) if score >= goal else None
        # A miss is not retried until training has made up for it.
        record.goal_checked_at = max(record.rested_at, self._loop.steps)

    def _evaluate(self, stop: StopRequest) -> float:
        """A simulator that can be open only once is evaluated in at the end, when training has let go of it."""
        if self._loop.steps >= self.config.steps:
            self.evaluator.forget_earlier_play()
            with suppress(NoEnvironment):
                return self._play_episodes(stop)
            self._loop.close()
            return self._play_episodes(stop)
        if self._can_evaluate:
            try:
                return self._play_episodes(stop)
            except NoEnvironment as error:
                self._can_evaluate = self._evaluating = False
                self.display.say(
                    f"{error} So the only evaluation will be at the end, and no goal stops the run sooner."
                )
        return -math.inf

    def _play_episodes(self, stop: StopRequest) -> float:
        steps, settings, record = self._loop.steps, self.config.eval, self.record
        if record.evaluated_at == steps and record.score is not None:
            return record.score
        began = time.perf_counter()
        policy = self._checked_policy()
        # Beyond any seed that `drl eval` takes, so that its games are not those that chose the best policy.
        seed = 2**64 + self.config.seed
        self._evaluating = True
        # A user's network or environment may draw random numbers or count its calls. Training must not notice.
        with seeded_globals(generator(seed, Stream.GLOBALS), policy.device), left_unchanged(policy.network):
            result = self.evaluator.evaluate(
                policy,
                settings.episodes,
                seed,
                settings.epsilon,
                settings.sample,
                stop.check,
                progress=self.display.show_evaluation,
            )
            if settings.clip_steps:
                self._log_clip(policy, seed)
        self._evaluating = False
        policy.score = record.score = result.mean
        record.evaluated_at, record.evaluation_steps = steps, sum(result.lengths) - result.skipped_steps
        if self._best_score is None or result.mean >= self._best_score:
            self._best_score = result.mean
            policy.save(self.folder.best)
        self.events.scalars(steps, {"eval/return": result.mean, "eval/length": sum(result.lengths) / settings.episodes})
        self.display.say(f"Evaluation at step {steps:,}: {result}")
        record.evaluation_seconds += time.perf_counter() - began
        return result.mean

    def _log_clip(self, policy: Policy, seed: int) -> None:
        from drl.policies.recording import record_video  # it needs an extra

        settings = self.config.eval.model_copy(update={"episodes": 1})
        with TemporaryDirectory() as folder:
            record_video(
                policy, self.source.rendering(settings.clip_steps), clip := Path(folder, "clip.gif"), settings, seed
            )
            self.events.image(self._loop.steps, "eval/clip", clip.read_bytes())

    def _checked_policy(self) -> Policy:
        self._log()  # a NaN in the metrics is nearer to the source
        policy = Policy(
            self.trainer.network(), self.source.spaces, self.config, self._loop.steps, followed=self.followed
        )
        for name, weights in policy.network.state_dict(keep_vars=True).items():
            if not torch.is_tensor(weights):  # a layer's extra state
                continue
            may_be_infinite = "encoder." in name and not weights.requires_grad  # as a user's attention mask is
            if (weights.isnan() if may_be_infinite else ~weights.isfinite()).any():
                raise NumericalError(f"the network's {name} is not finite; try a new run with a lower learning rate")
        policy.score = self.record.score if self.record.evaluated_at == self._loop.steps else None
        return policy

    def _save(self) -> None:
        """The state goes last. If the process dies between the files, resuming writes the others again."""
        record, config = self.record, self.config
        self._checked_policy().save(self.folder.policy)
        record.steps, record.updates = self._loop.steps, self._loop.updates
        record.seconds = time.perf_counter() - self._began
        facts = {"env": config.env, "protocol": self.source.protocol, "seed": config.seed}
        scores = {"best_score": self._best_score, "training_score": self.monitor.recent_score}
        window = {"training_episodes": self.monitor.recent_episodes}
        self.folder.write_summary(record.summary() | scores | window | facts | self._machine)
        self._save_state()
        self._saved_at = self._loop.steps
        self._after_save()
        self._saved_time = time.monotonic()

    def _save_state(self) -> None:
        followed = self.followed
        self.checkpoints.save(
            {
                "config": self.config.model_dump(),
                "spaces": self.source.spaces.to_json(),
                "followed": followed and followed.to_tree(),
                "record": asdict(self.record),
                "loop": self._loop.state_dict(),
                "generators": global_state(self.trainer.device),
                "monitor": self.monitor.state_dict(),
                "events": self.events.state_dict(),
            }
        )
