"""A run as an iterator of events. Between the loop's turns it evaluates, saves, and decides when to stop."""

import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from drl.core.errors import NumericalError, UserError
from drl.core.seeds import Stream, generator
from drl.envs.calls import EnvCall, Failure
from drl.runtime import machine
from drl.storage.folder import command_for
from drl.training.callbacks import Callbacks
from drl.training.event import Controls, Event
from drl.training.forecast import Forecast
from drl.training.progress import ProgressDisplay
from drl.training.saving import Saver
from drl.training.scoring import Scorer
from drl.training.signals import EnvironmentHung, StopRequest, StopRequested, deferred_signals

# Events that a callback keeps get copies of their weights, for a later `event.policy`, until they take this much.
_KEPT_EVENT_BYTES = 256_000_000


def _due(period: int, last_done_at: int, steps: int) -> bool:
    return period > 0 and steps // period > last_done_at // period


class Training:
    def __init__(self, saver: Saver, scorer: Scorer, display: ProgressDisplay, callbacks: Callbacks) -> None:
        self._saver, self._scorer, self._display, self._callbacks = saver, scorer, display, callbacks
        self._config, self._record, self._monitor = saver.config, saver.record, saver.monitor
        self._loop = saver.trainer.loop
        self._forecast = Forecast(self._config, self._loop.updates)
        self._in_callback = self._salvaged = False
        self._calls_at_this_event, self._spare_bytes = 0, _KEPT_EVENT_BYTES

    def run(self) -> None:
        """Consumes the events. Whatever ends the run, all that is sound gets saved."""
        saver = self._saver
        with deferred_signals(self._in_users_code, self._give_up_waiting) as stop:
            saver.save_start()
            try:
                self._train(stop)
            except EnvironmentHung:
                self._give_up_waiting()
            except NumericalError as error:
                # What led up to a NaN is suspect, so it replaces no checkpoint.
                if saver.saved_at == 0 or self._in_callback:
                    self._salvage()
                raise NumericalError(f"Stopped at step {self._loop.steps:,}: {error}. {saver.what_is_kept}") from None
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self._salvage()
                if isinstance(error, Exception) and machine.is_out_of_memory(error):
                    raise UserError(
                        f"Out of memory at step {self._loop.steps:,}. {saver.what_is_kept} "
                        "Free some and run this again, or train with smaller batches."
                    ) from error
                error.add_note(saver.what_is_kept)
                raise

    def _train(self, stop: StopRequest) -> None:
        with suppress(StopRequested):
            for event in self._events(stop):
                self._monitor.write(event)
                self._monitor.show(event.steps)
                if self._callbacks:
                    self._in_callback, self._calls_at_this_event = True, 0
                    self._callbacks.call(event, self._config.seed, self._saver.trainer.device)
                    self._in_callback, reference = False, weakref.ref(event)
                    del event
                    if (kept := reference()) is not None:
                        self._spare_bytes -= kept.expire(self._spare_bytes)
        self._scorer.in_environment = False
        self._saver.save()
        self._monitor.write_episodes()  # after the save, so a resume drops this point and goes on gathering episodes
        if stop.signal is not None:
            self._say_stopped(f"Stopped and saved at step {self._loop.steps:,}.")

    def _events(self, stop: StopRequest) -> Iterator[Event]:
        """Trains to the end. All that falls due is worked out from saved state, so a resume redoes what was cut."""
        config, record, loop, monitor = self._config, self._record, self._loop, self._monitor
        turns = iter(loop)
        # As an attribute this would make a reference cycle, and keep the replay in memory after the run.
        controls = Controls(self._saver.checked_policy, self._log, self._call_envs, self._stop)
        if record.mid_turn and not record.has_ended(config):
            monitor.add_episodes(next(turns))
        record.mid_turn = False
        while True:
            record.steps = steps = loop.steps
            stop.check()
            self._evaluate_if_due(stop)
            if _due(config.checkpoint.keep_every_steps, record.kept_at, steps):
                self._saver.keep_policy()
            record.kept_at = steps
            is_last = record.has_ended(config) and steps > monitor.event_at
            if is_last or _due(config.log.every_steps, monitor.event_at, steps):
                yield Event(steps, *monitor.take(steps, loop.take_metrics()), controls)
                if record.stopped_by is not None:
                    self._evaluate_if_due(stop)
            if record.is_finished(config):
                return
            self._attend_to_the_clock()
            monitor.add_episodes(next(turns))

    def _evaluate_if_due(self, stop: StopRequest) -> None:
        config, record, steps = self._config, self._record, self._loop.steps
        if config.eval.episodes:
            if (steps >= config.steps or record.stopped_by is not None) and steps > self._saver.saved_at:
                self._saver.save()  # the last evaluation may crash the whole process
            periodic = _due(config.eval.every_steps, record.paced_from, steps) and steps >= self._scorer.rested_at
            if periodic or record.has_ended(config):
                self._scorer.evaluate(stop.check)
        if _due(config.goal.every_steps, record.goal_checked_at, steps):
            self._scorer.check_goal(stop.check)

    def _attend_to_the_clock(self) -> None:
        """Nothing here changes a result or an event."""
        saver, loop = self._saver, self._loop
        if self._monitor.is_overdue(loop.steps):
            self._monitor.report_interim(loop.steps, loop.take_metrics(peek=True))
        if saver.is_overdue or _due(self._config.checkpoint.every_steps, saver.saved_at, loop.steps):
            saver.save()
        training_seconds = time.perf_counter() - self._record.evaluation_seconds
        if forecast := self._forecast.observe(loop.steps, loop.updates, training_seconds):
            self._display.say(forecast)

    def _log(self, tag: str, value: float) -> None:
        self._saver.log.scalars(self._loop.steps, {tag: value})

    def _call_envs(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        self._calls_at_this_event += 1
        rng = generator(self._config.seed + self._calls_at_this_event * 2**64, Stream.CALLBACKS, self._loop.steps)
        results = self._loop.call_envs(EnvCall.of(method, args, kwargs, int(rng.integers(2**62))))
        for result in results:
            if isinstance(result, Failure):
                raise result.error
        return results

    def _stop(self) -> None:
        self._record.stopped_by = self._callbacks.checksum()

    def _in_users_code(self) -> bool:
        """Whether the run is waiting for an environment or a callback. No update is then under way."""
        return not self._salvaged and (self._in_callback or self._scorer.in_environment or self._loop.in_environment)

    def _salvage(self) -> None:
        """Saves what a failure in the user's code has left sound. One elsewhere may have cut an update short."""
        if not self._in_users_code():
            return
        self._salvaged = True
        self._record.mid_turn = not (self._in_callback or self._scorer.in_environment)
        episodes = self._loop.abandon_turn() if self._record.mid_turn else []
        if self._loop.steps == self._saver.saved_at and not self._in_callback:
            return
        try:
            if episodes is None:
                self._saver.save_policy_alone()
            else:
                self._monitor.add_episodes(episodes)
                self._saver.save()
        except Exception as error:  # the first failure is the one to raise
            self._display.say(f"Could not save: {error}")

    def _give_up_waiting(self) -> None:
        self._salvage()
        silent = "A callback has not returned" if self._in_callback else "The environment is not answering"
        self._say_stopped(f"{silent}, so the run stops without it. {self._saver.what_is_kept}")

    def _say_stopped(self, reason: str) -> None:
        self._display.close()
        self._display.say(f"{reason} Continue with: {command_for('resume', self._saver.folder.path, self._config)}")
