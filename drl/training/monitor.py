"""Turns what a loop reports into TensorBoard's curves and the progress display."""

import statistics
import time
from collections import deque

from drl.algorithms import Algorithm
from drl.core.records import Episode, State
from drl.storage.events import EventLog
from drl.training.progress import ProgressDisplay

_LONGEST_SILENCE_SECONDS = 2.0
_SPEED_WINDOW_LOGS = 5


class Monitor:
    def __init__(
        self, config: Algorithm, events: EventLog, display: ProgressDisplay, steps: int, resumed: State | None
    ) -> None:
        self._config, self._events, self._display = config, events, display
        resumed = resumed or {"recent_scores": [], "unwritten": []}
        self._recent_scores: deque[float] = deque(resumed["recent_scores"], config.goal.episodes)
        self._unwritten = [Episode(*episode) for episode in resumed["unwritten"]]
        self._logs = deque([(steps, time.monotonic())], _SPEED_WINDOW_LOGS)

    @property
    def logged_at(self) -> int:
        return self._logs[-1][0]

    @property
    def overdue(self) -> bool:
        """Logging changes no result, so it alone may follow the clock."""
        return time.monotonic() - self._logs[-1][1] > _LONGEST_SILENCE_SECONDS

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
        for episode in episodes:
            self._recent_scores.append(episode.score)
            unwritten.append(episode)
            if episode.ended_at_step - unwritten[0].ended_at_step + unwritten[0].length >= gap:
                _, scores, lengths = zip(*unwritten, strict=True)
                means = {"episode/return": sum(scores) / len(scores), "episode/length": sum(lengths) / len(lengths)}
                self._events.scalars(episode.ended_at_step, means)
                unwritten.clear()

    def log(self, steps: int, metrics: dict[str, float]) -> None:
        now = time.monotonic()

        def speed_since(earlier: tuple[int, float]) -> float:
            return (steps - earlier[0]) / max(now - earlier[1], 1e-9)

        scalars = {f"train/{name}": value for name, value in metrics.items()}
        self._events.scalars(steps, scalars | {"speed/steps_per_second": speed_since(self._logs[-1])})
        self._events.flush()
        self._display.show(steps, self._config.steps, self.recent_score, speed_since(self._logs[0]))
        self._logs.append((steps, now))

    def state_dict(self) -> State:
        return {"recent_scores": list(self._recent_scores), "unwritten": self._unwritten}
