"""Turns what a loop reports into TensorBoard's curves and the progress display."""

import statistics
import time
from collections import deque

from drl.core.records import Episode, State
from drl.run.events import EventLog
from drl.run.progress import ProgressDisplay

RECENT_EPISODES = 20
_LONGEST_SILENCE_SECONDS = 2.0
_SPEED_WINDOW_LOGS = 5


class Monitor:
    def __init__(self, events: EventLog, display: ProgressDisplay, steps: int, resumed: State | None) -> None:
        self._events, self._display = events, display
        self._recent_scores: deque[float] = deque(resumed["recent_scores"] if resumed else (), RECENT_EPISODES)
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

    def add_episode(self, episode: Episode) -> None:
        self._recent_scores.append(episode.score)
        self._events.scalars(episode.ended_at_step, {"episode/return": episode.score, "episode/length": episode.length})

    def log(self, steps: int, total_steps: int, metrics: dict[str, float]) -> None:
        now = time.monotonic()

        def speed_since(earlier: tuple[int, float]) -> float:
            return (steps - earlier[0]) / max(now - earlier[1], 1e-9)

        scalars = {f"train/{name}": value for name, value in metrics.items()}
        self._events.scalars(steps, scalars | {"speed/steps_per_second": speed_since(self._logs[-1])})
        self._events.flush()
        self._display.show(steps, total_steps, self.recent_score, speed_since(self._logs[0]))
        self._logs.append((steps, now))

    def state_dict(self) -> State:
        return {"recent_scores": list(self._recent_scores)}
