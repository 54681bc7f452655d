"""Telling the user early that a run will take hours."""

from drl.algorithms import Algorithm
from drl.core.spelling import option

_MEASURED_SECONDS = 15
_LONG_SECONDS = 1.5 * 3600
_QUICK_ATARI_RECIPES = ("dqn-fast", "pong")


class Forecast:
    """Times whole updates, from the first on. A warm-up is many times quicker, and would promise too much."""

    def __init__(self, config: Algorithm, updates: int) -> None:
        self._config, self._updates = config, updates
        self._first: tuple[int, float] | None = None
        self._made = False

    def observe(self, steps: int, updates: int, training_seconds: float) -> str | None:
        """Returns something to say, once at most."""
        if self._made or updates == self._updates:
            return None
        self._updates, self._first = updates, self._first or (steps, training_seconds)
        if (seconds := training_seconds - self._first[1]) < _MEASURED_SECONDS:
            return None
        self._made, config = True, self._config
        pace = max(1, steps - self._first[0]) / seconds
        if (seconds_left := (config.steps - steps) / pace) < _LONG_SECONDS:
            return None
        unless = ", unless it reaches its goal" if config.goal.score < float("inf") else ""
        advice = f"For a shorter run, give fewer {option('steps')}."
        if config.protocol != "none" and config.recipe not in _QUICK_ATARI_RECIPES:
            advice = "The recipe dqn-fast is made to learn Atari games far sooner."
        return (
            f"At {pace:,.0f} steps/s on this machine, this run needs about {seconds_left / 3600:,.1f} more hours"
            f"{unless}. {advice}"
        )
