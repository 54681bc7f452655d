"""A run's evaluations: when they may happen, playing them, and whether the goal is reached."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from drl.core.seeds import Stream, generator
from drl.envs import EnvSource
from drl.nets.attributes import left_unchanged
from drl.policies.evaluation import Evaluator
from drl.policies.playing import NoEnvironment
from drl.policies.policy import Policy
from drl.runtime.generators import seeded_globals
from drl.training.progress import ProgressDisplay
from drl.training.saving import Saver

# A policy that is stuck plays every episode to the limit. So evaluations wait until training has taken this many
# steps for each of theirs.
_TRAINING_STEPS_PER_EVALUATION_STEP = 3


class Scorer:
    """Evaluates in `source`. Its calls take a `check_in`, which may raise to abandon the evaluation."""

    def __init__(self, source: EnvSource, cores: int, saver: Saver, display: ProgressDisplay) -> None:
        self._source, self._saver, self._display = source, saver, display
        self._config, self._record, self._monitor = saver.config, saver.record, saver.monitor
        self._loop = saver.trainer.loop
        self._evaluator = Evaluator(source, cores)
        self._can_evaluate = True
        self.in_environment = False  # which stays true if the environment raises

    @property
    def rested_at(self) -> int:
        """The step by which training has made up for the latest evaluation."""
        return self._record.paced_from + _TRAINING_STEPS_PER_EVALUATION_STEP * self._record.evaluation_steps

    def check_goal(self, check_in: Callable[[], None]) -> None:
        """Training scores are free, so they say when an evaluation is worth its time."""
        record, recent, goal = self._record, self._monitor.recent_score, self._config.goal
        if recent is None or recent < goal.score or self._monitor.recent_episodes < goal.episodes:
            record.goal_reached, record.goal_checked_at = None, self._loop.steps
            return
        score = self.evaluate(check_in) if self._config.eval.episodes else recent
        record.goal_reached = min(recent, score) if score >= goal.score else None
        # A miss is not retried until training has made up for it.
        record.goal_checked_at = max(self.rested_at, self._loop.steps)

    def evaluate(self, check_in: Callable[[], None]) -> float:
        """A simulator that can be open only once is evaluated in at the end, when training has let go of it."""
        if self._loop.steps >= self._config.steps or self._record.stopped_by is not None:
            self._evaluator.forget_earlier_play()
            with suppress(NoEnvironment):
                return self._play_episodes(check_in)
            self._loop.close()
            return self._play_episodes(check_in)
        if self._can_evaluate:
            try:
                return self._play_episodes(check_in)
            except NoEnvironment as error:
                self._can_evaluate = self.in_environment = False
                self._display.say(
                    f"{error} So the only evaluation will be at the end, and no goal stops the run sooner."
                )
        return -math.inf

    def _play_episodes(self, check_in: Callable[[], None]) -> float:
        steps, settings, record = self._loop.steps, self._config.eval, self._record
        if record.current_score is not None:
            return record.current_score
        began = time.perf_counter()
        policy = self._saver.checked_policy()
        # Beyond any seed that `drl eval` takes, so that its games are not those that chose the best policy.
        seed = 2**64 + self._config.seed
        self.in_environment = True
        # A user's network or environment may draw random numbers or count its calls. Training must not notice.
        with seeded_globals(generator(seed, Stream.GLOBALS), policy.device), left_unchanged(policy.network):
            result = self._evaluator.evaluate(
                policy,
                settings.episodes,
                seed,
                settings.epsilon,
                settings.sample,
                check_in,
                progress=self._display.show_evaluation,
            )
            if settings.clip_steps:
                self._log_clip(policy, seed)
        self.in_environment = False
        record.score, record.evaluated_at = result.mean, steps
        if record.stopped_by is None:  # or a stop would move the evaluations of the run that is resumed from it
            record.paced_from, record.evaluation_steps = steps, sum(result.lengths) - result.skipped_steps
        self._saver.save_if_best(policy, result.mean)
        length = sum(result.lengths) / settings.episodes
        self._monitor.add_evaluation(steps, {"eval/return": result.mean, "eval/length": length})
        self._display.say(f"Evaluation at step {steps:,}: {result}")
        record.evaluation_seconds += time.perf_counter() - began
        return result.mean

    def _log_clip(self, policy: Policy, seed: int) -> None:
        from drl.policies.recording import record_video  # it needs an extra

        settings = self._config.eval.model_copy(update={"episodes": 1})
        with TemporaryDirectory() as folder:
            record_video(
                policy, self._source.rendering(settings.clip_steps), clip := Path(folder, "clip.gif"), settings, seed
            )
            self._saver.log.image(self._loop.steps, "eval/clip", clip.read_bytes())

    def close(self) -> None:
        self._evaluator.close()
