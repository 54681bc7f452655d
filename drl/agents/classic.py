"""Q-learning, SARSA(λ), expected SARSA, Monte Carlo, and prediction of v: one update, with different targets."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from drl.core.errors import NumericalError
from drl.core.records import State
from drl.nets.linear import Features, LinearValues
from drl.ops.returns import discounted_returns

# Picks one of the legal actions for an observation.
GivenPolicy: TypeAlias = Callable[[Any, Sequence[int]], int]

# A state and what was done there: its features, the output to learn (the action, or 0 for v), the action,
# the values of the legal outputs, and the value of the chosen one. A plain tuple, since each step makes one.
Decision: TypeAlias = tuple[Features, int, int, list[float], float]

_ONLY_OUTPUT = (0,)
_SMALLEST_TRACE = 1e-4  # smaller ones are dropped, so that a step's cost does not grow with the episode


class Update(NamedTuple):
    """after = before + step_size × (reward + gamma × next_value − before)"""

    features: Features
    output: int
    before: float
    step_size: float
    reward: float
    gamma: float
    next_value: float
    after: float


@dataclass
class Trail:
    """What an agent remembers of one episode."""

    traces: dict[int, float] = field(default_factory=dict)  # by the weight's position
    visits: list[tuple[Features, int, float]] = field(default_factory=list)  # features, output, reward


class ClassicAgent(ABC):
    """Acts ε-greedily on its own values. Given a policy to `follow`, it learns that policy's v instead.

    `step_size` is the share of the error that an update removes, however many features are active.
    """

    def __init__(
        self,
        function: LinearValues,
        features: Callable[[Any], Features],
        *,
        gamma: float,
        step_size: float,
        epsilon: float = 0.1,
        follow: GivenPolicy | None = None,
        seed: int = 0,
    ) -> None:
        self.function = function
        self.gamma, self.step_size, self.epsilon = gamma, step_size, epsilon
        self.updates = 0
        self._features, self._follow = features, follow
        self._rng = random.Random(seed)  # a tenth of the cost of NumPy's, for single numbers
        self._squared_errors = self._estimates = 0.0
        self._measured_from = 0

    def decide(self, observation: Any, legal: Sequence[int]) -> Decision:
        features, uniform = self._features(observation), self._rng.random
        values = self.function.values(features, _ONLY_OUTPUT if self._follow else legal)
        if uniform() < self.epsilon:
            choice = int(uniform() * len(legal))
        elif self._follow:
            choice = legal.index(self._follow(observation, legal))
        elif values.count(best := max(values)) == 1:
            choice = values.index(best)
        else:  # always taking the first of equals would never leave a corner of an unexplored table
            choice = self._rng.choice([i for i, value in enumerate(values) if value == best])
        if self._follow:
            return features, 0, legal[choice], values, values[0]
        return features, legal[choice], legal[choice], values, values[choice]

    @abstractmethod
    def learn(
        self, trail: Trail, decision: Decision, reward: float, next_decision: Decision | None, last: bool
    ) -> None:
        """`next_decision` is None in a terminal state. At a time limit it is given, and `last` is true."""

    def _correction(self, features: Features, output: int, target: float) -> tuple[float, float]:
        """The present estimate, and how far to move the weight of a feature whose value is 1."""
        weights, width = self.function.weights, self.function.outputs
        estimate = length = 0.0
        for index, value in features:
            estimate += weights[index * width + output] * value
            length += value * value
        error = target - estimate
        self.updates += 1
        self._estimates += estimate
        self._squared_errors += error * error
        return estimate, self.step_size * error / length

    def _move(self, features: Features, output: int, amount: float) -> None:
        weights, width = self.function.weights, self.function.outputs
        for index, value in features:
            weights[index * width + output] += amount * value

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        """Means since they were last taken, or nothing if there was no update. After a `peek` they go on."""
        count, sums = self.updates - self._measured_from, {"q": self._estimates, "loss": self._squared_errors}
        if not peek:
            self._measured_from, self._estimates, self._squared_errors = self.updates, 0.0, 0.0
        if not math.isfinite(sums["loss"]):
            raise NumericalError(f"train/loss is {sums['loss']}; try a new run with a lower classic.step_size")
        return {name: total / count for name, total in sums.items() if count}

    def state_dict(self) -> State:
        return {
            "function": self.function.state_dict(),
            "updates": self.updates,
            "rng": self._rng.getstate(),
            "measured": [self._measured_from, self._estimates, self._squared_errors],
        }

    def load_state_dict(self, state: State) -> None:
        self.function.load_state_dict(state["function"])
        self.updates = state["updates"]
        self._measured_from, self._estimates, self._squared_errors = state.get("measured", [self.updates, 0.0, 0.0])
        version, words, spare = state["rng"]
        self._rng.setstate((version, tuple(words), spare))


class MonteCarlo(ClassicAgent):
    """At an episode's end, moves every visit towards the return that followed it."""

    def learn(
        self, trail: Trail, decision: Decision, reward: float, next_decision: Decision | None, last: bool
    ) -> None:
        trail.visits.append((decision[0], decision[1], reward))
        if last:
            rewards = [reward for _, _, reward in trail.visits]
            beyond = 0.0 if next_decision is None else next_decision[4]  # a time limit is not the end of the rewards
            for (features, output, _), target in zip(
                trail.visits, discounted_returns(rewards, self.gamma, beyond), strict=True
            ):
                self._move(features, output, self._correction(features, output, target)[1])
            trail.visits.clear()


class Sarsa(ClassicAgent):
    """SARSA(λ), which bootstraps from the action that it takes next. With a policy to follow it is TD(λ)."""

    def __init__(
        self,
        *args: Any,
        trace_decay: float = 0.0,
        replacing: bool = True,
        on_update: Callable[[Update], None] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.trace_decay, self.replacing, self.on_update = trace_decay, replacing, on_update

    def next_value(self, values: list[float], chosen: float) -> float:
        return chosen

    def keeps_traces(self, values: list[float], chosen: float) -> bool:
        return True

    def learn(
        self, trail: Trail, decision: Decision, reward: float, next_decision: Decision | None, last: bool
    ) -> None:
        features, output = decision[0], decision[1]
        next_value = 0.0 if next_decision is None else self.next_value(next_decision[3], next_decision[4])
        estimate, amount = self._correction(features, output, reward + self.gamma * next_value)
        if self.trace_decay:
            goes_on = next_decision is not None and not last and self.keeps_traces(next_decision[3], next_decision[4])
            self._move_along_traces(trail, features, output, amount, self.gamma * self.trace_decay * goes_on)
        else:
            self._move(features, output, amount)
        if self.on_update:
            [after] = self.function.values(features, [output])
            self.on_update(Update(features, output, estimate, self.step_size, reward, self.gamma, next_value, after))

    def _move_along_traces(self, trail: Trail, features: Features, output: int, amount: float, decay: float) -> None:
        weights, width, traces = self.function.weights, self.function.outputs, trail.traces
        for index, value in features:
            position = index * width + output
            traces[position] = value if self.replacing else traces.get(position, 0.0) + value
        trail.traces = faded = {}
        for position, trace in traces.items():
            weights[position] += amount * trace
            if abs(trace := trace * decay) > _SMALLEST_TRACE:
                faded[position] = trace


class ExpectedSarsa(Sarsa):
    """Bootstraps from the mean over its own ε-greedy choice."""

    def next_value(self, values: list[float], chosen: float) -> float:
        return (1 - self.epsilon) * max(values) + self.epsilon * sum(values) / len(values)


class QLearning(Sarsa):
    """Bootstraps from the best legal action. With traces it is Watkins's Q(λ), which cuts them on exploring."""

    def next_value(self, values: list[float], chosen: float) -> float:
        return max(values)

    def keeps_traces(self, values: list[float], chosen: float) -> bool:
        return chosen == max(values)
