"""Gathers what a loop reports into a run's metrics, and shows them in TensorBoard and the progress display."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from drl.algorithms import Algorithm
from drl.core.plain import NUMPY_TYPES, from_json, to_json
from drl.core.records import Episode, State
from drl.storage.events import EventLog
from drl.training.event import Event
from drl.training.progress import ProgressDisplay

MOST_INFO_TAGS = 100
_LONGEST_SILENCE_SECONDS = 2.0
_SPEED_WINDOW_POINTS = 5
_SPEED_TAG = "speed/steps_per_second"
_LARGEST_VALUE = float(np.finfo(np.float32).max)  # that TensorBoard can hold


class Monitor:
    """Its state holds all that has happened since the last event, so a resumed run has the same events."""

    def __init__(
        self, config: Algorithm, log: EventLog, display: ProgressDisplay, steps: int, resumed: State | None
    ) -> None:
        self._config, self._log, self._display = config, log, display
        resumed = resumed or {}
        self.event_at: int = resumed.get("event_at", steps)  # the step of the last event
        self._recent_scores: deque[float] = deque(resumed.get("recent_scores", ()), config.goal.episodes)
        self._info_tags: set[str] = set(resumed.get("info_tags", ()))
        self._has_warned = False
        # The episodes of the next point of the curves: the last step, score, length and curves' values of each.
        self._unwritten = [
            (end, score, length, values[0] if values else _episode_values(score, length))
            for end, score, length, *values in resumed.get("unwritten", ())
        ]
        episodes = from_json(resumed["episodes"].tobytes()) if "episodes" in resumed else []
        self._episodes = [Episode(*episode) for episode in episodes]
        self._values = [self._values_of(episode) for episode in self._episodes]
        self._evaluation: dict[str, float] = resumed.get("evaluation", {})
        now = time.monotonic()
        self._event_time: float = now - resumed.get("seconds_since_event", 0.0)
        self._points = deque([(steps, now)], _SPEED_WINDOW_POINTS)  # when the training curves got their latest
        self._silent_since: float | None = None

    @property
    def recent_score(self) -> float | None:
        return statistics.fmean(self._recent_scores) if self._recent_scores else None

    @property
    def recent_episodes(self) -> int:
        """How many `recent_score` is the mean of."""
        return len(self._recent_scores)

    def add_episodes(self, episodes: list[Episode]) -> None:
        """Each gets a point, unless `log.episode_gap_steps` has several very short ones averaged into one."""
        gap, unwritten = self._config.log.episode_gap_steps, self._unwritten
        self._episodes += episodes
        for episode in episodes:
            end, score, length, _ = episode
            self._recent_scores.append(score)
            self._values.append(values := self._values_of(episode))
            unwritten.append((end, score, length, values))
            first_end, _, first_length, _ = unwritten[0]
            if end - first_end + first_length >= gap:
                self.write_episodes()
                unwritten.clear()

    def write_episodes(self) -> None:
        """One point for the episodes that have none yet."""
        if unwritten := self._unwritten:
            ends, _, _, values = zip(*unwritten, strict=True)
            self._log.scalars(ends[-1], _means(values) if len(values) > 1 else values[0])

    def _values_of(self, episode: Episode) -> dict[str, float]:
        _, score, length, info = episode
        values = _episode_values(score, length)
        if info:
            self._add_numbers(values, info, "info/")
        return values

    def _add_numbers(self, values: dict[str, float], info: dict[Any, Any], prefix: str) -> None:
        for key, value in info.items():
            if type(value) is not float:
                if isinstance(value, NUMPY_TYPES):
                    value = value.item() if value.size == 1 and value.dtype.kind in "biuf" else None
                elif isinstance(value, dict) and key != "episode":  # a recorder's copy of the score and length
                    self._add_numbers(values, value, f"{prefix}{key}/")
                if value is None or not isinstance(value, int | float):
                    continue
            if abs(value) <= _LARGEST_VALUE and ((tag := f"{prefix}{key}") in self._info_tags or self._admit(tag)):
                values[tag] = float(value)

    def _admit(self, tag: str) -> bool:
        if len(self._info_tags) < MOST_INFO_TAGS and tag.isprintable():
            self._info_tags.add(tag)
        elif tag.isprintable() and not self._has_warned:
            self._has_warned = True
            logging.getLogger("drl").warning(
                "A run draws %d curves from info, so %s and later ones are left out.", MOST_INFO_TAGS, tag
            )
        return tag in self._info_tags

    def add_evaluation(self, steps: int, metrics: dict[str, float]) -> None:
        self._log.scalars(steps, metrics)
        self._silent_since = None
        if steps > self.event_at:  # one that follows its step's event is no part of the next
            self._evaluation = metrics

    def take(self, steps: int, agent_metrics: dict[str, float]) -> tuple[dict[str, float], list[Episode]]:
        """The metrics and episodes of an event at this step."""
        now, episodes = time.monotonic(), self._episodes
        metrics = _training_metrics(agent_metrics, _speed((self.event_at, self._event_time), steps))
        metrics |= _means(self._values) | self._evaluation
        self._episodes, self._values, self._evaluation = [], [], {}
        self.event_at, self._event_time, self._silent_since = steps, now, None
        return metrics, episodes

    def write(self, event: Event) -> None:
        self._write_point(event.steps, event.metrics)

    def show(self, steps: int) -> None:
        self._display.show(steps, self._config.steps, self.recent_score, _speed(self._points[0], steps))

    def is_overdue(self, steps: int) -> bool:
        """Whether training has been silent for long. Starting up, evaluations and callbacks are not counted."""
        if steps == self._points[-1][0]:
            return False
        self._silent_since = self._silent_since or time.monotonic()
        return time.monotonic() - self._silent_since > _LONGEST_SILENCE_SECONDS

    def report_interim(self, steps: int, agent_metrics: dict[str, float]) -> None:
        """So that a slow run does not look dead between its events. This changes no event."""
        self._write_point(steps, _training_metrics(agent_metrics, _speed(self._points[-1], steps)))
        self.show(steps)
        self._silent_since = time.monotonic()

    def _write_point(self, steps: int, metrics: dict[str, float]) -> None:
        for group in ("speed/", "train/"):  # episodes and evaluations have had their points, at their own steps
            self._log.scalars(steps, {tag: value for tag, value in metrics.items() if tag.startswith(group)})
        self._log.flush()
        self._points.append((steps, time.monotonic()))

    def state_dict(self) -> State:
        return {
            "event_at": self.event_at,
            "seconds_since_event": time.monotonic() - self._event_time,
            "recent_scores": list(self._recent_scores),
            "info_tags": sorted(self._info_tags),
            "unwritten": self._unwritten,
            # As an array, since infos may be larger than the header of a safetensors file can be.
            "episodes": np.frombuffer(to_json(self._episodes).encode(), np.uint8),
            "evaluation": self._evaluation,
        }


def _episode_values(score: float, length: int) -> dict[str, float]:
    return {"episode/return": score, "episode/length": length}


def _training_metrics(agent_metrics: dict[str, float], speed: float) -> dict[str, float]:
    return {f"train/{name}": float(value) for name, value in agent_metrics.items()} | {_SPEED_TAG: speed}


def _speed(earlier: tuple[int, float], steps: int) -> float:
    return (steps - earlier[0]) / max(time.monotonic() - earlier[1], 1e-9)


def _means(episodes: Iterable[dict[str, float]]) -> dict[str, float]:
    """For each tag, over the episodes that have it."""
    rows = list(episodes)
    columns = {tag: [row[tag] for row in rows if tag in row] for tag in sorted(set[str]().union(*rows))}
    return {tag: sum(column) / len(column) for tag, column in columns.items()}
