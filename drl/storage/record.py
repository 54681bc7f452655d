"""What a run knows about itself, beyond its loop. A checkpoint holds all of it, and summary.json the results."""

import math
from dataclasses import dataclass
from typing import Any, Self

from drl.config.schema import Config


@dataclass
class Record:
    steps: int = 0
    updates: int = 0
    score: float | None = None  # of the latest evaluation
    evaluated_at: int = 0
    paced_from: int = -1  # the step of the latest evaluation that the next one waits on; by default `evaluated_at`
    evaluation_steps: int = 0  # of that evaluation
    goal_checked_at: int = 0
    goal_reached: float | None = None  # a score that training and evaluation both reached, and the run ended on
    stopped_by: int | None = None  # the checksum of the callbacks that ended the run
    kept_at: int = 0  # the step of the latest check whether to keep a policy
    mid_turn: bool = False  # an environment's failure cut a turn short, and nothing falls due until that turn is over
    seconds: float = 0.0  # in all: training, evaluating and saving, but not starting up
    evaluation_seconds: float = 0.0

    def __post_init__(self) -> None:
        if self.paced_from < 0:
            self.paced_from = self.evaluated_at

    @property
    def current_score(self) -> float | None:
        """The score, unless training has gone on since."""
        return self.score if self.evaluated_at == self.steps else None

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    def has_ended(self, config: Config) -> bool:
        """Whether training has, though the last evaluation may be to come."""
        reached_goal = self.goal_reached is not None and self.goal_reached >= config.goal.score
        return self.steps >= config.steps or reached_goal or self.stopped_by is not None

    def is_finished(self, config: Config) -> bool:
        return self.has_ended(config) and (self.current_score is not None or not config.eval.episodes)

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "updates": self.updates,
            "seconds": self.seconds,
            "steps_per_second": self.steps_per_second,
            "score": self.score,
            "score_at_step": self.evaluated_at,
            "evaluation_seconds": self.evaluation_seconds,
            "goal_reached": self.goal_reached,
            "stopped_by": self.stopped_by,
        }

    @classmethod
    def from_summary(cls, summary: dict[str, Any]) -> Self:
        """Raises ValueError, KeyError or TypeError if the summary is damaged."""
        score, scores = summary["score"], (summary["score"], summary["training_score"])
        if not math.isfinite(summary["seconds"] + summary["steps_per_second"] + (0 if score is None else score)):
            raise ValueError("a result is not a number")
        # Formats 1 and 2 did not say whether the goal was reached, and their runs ended as soon as both scores had.
        goal_reached = summary.get("goal_reached", None if None in scores else min(scores))
        return cls(
            summary["steps"],
            summary["updates"],
            score,
            summary["score_at_step"],
            goal_reached=goal_reached,
            stopped_by=summary.get("stopped_by"),
            seconds=summary["seconds"],
        )
