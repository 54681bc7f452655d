"""Values that change with the step count, such as epsilon. Each holds its last value for ever."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

Schedule: TypeAlias = Callable[[int], float]


def constant(value: float) -> Schedule:
    """Returns a function of the step that always gives `value`."""
    return lambda step: value


def piecewise(points: Sequence[tuple[int, float]]) -> Schedule:
    """Returns a function of the step that joins `points`, which are (step, value) pairs, by straight lines."""
    steps = [step for step, _ in points]
    if not steps or any(later <= earlier for earlier, later in pairwise(steps)):
        raise ValueError("a schedule needs at least one point, and steps that rise")

    def schedule(step: int) -> float:
        following = bisect_right(steps, step)
        if following == 0:
            return points[0][1]
        if following == len(points):
            return points[-1][1]
        (left, start), (right, end) = points[following - 1], points[following]
        return start + (end - start) * (step - left) / (right - left)

    return schedule


def linear(start: float, end: float, steps: int) -> Schedule:
    """Returns a function of the step that goes in a straight line from `start` to `end` over `steps`, then stays."""
    return piecewise([(0, start), (steps, end)])


def exponential(start: float, end: float, steps: int) -> Schedule:
    """Returns a function of the step that goes by equal factors from `start` to `end` over `steps`, then stays."""
    if start <= 0 or end <= 0 or steps <= 0:
        raise ValueError("an exponential schedule needs a start, an end and a length above zero")
    return lambda step: start * (end / start) ** (step / steps) if step < steps else end
