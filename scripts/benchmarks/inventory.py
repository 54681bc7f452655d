"""Several actions at once: ordering two products each week, beside the textbook's order-up-to rule."""

import tempfile
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_WEEKS, _YEARS = 52, 40
_LOT, _CHOICES, _CAPACITY = 500, 5, 6000
_MEAN_DEMAND = np.array([1000, 700])
_HOLDING, _SHORTAGE, _UNIT, _ORDER = 2.0, 30.0, 5.0, 2000.0  # costs


class Inventory(gym.Env[Any, Any]):
    """An episode is a year of seasonal demand, in raw units. An order arrives a week later, and must fit the store."""

    action_space = spaces.MultiDiscrete([_CHOICES, _CHOICES])
    observation_space = spaces.Dict(
        stock=spaces.Box(0, _CAPACITY, (2,)),
        ordered=spaces.Box(0, _LOT * _CHOICES, (2,)),
        demand=spaces.Box(0, np.inf, (2,)),
        week=spaces.Box(0, _WEEKS, (1,)),
    )

    def __init__(self, history_seed: int = 1) -> None:
        season = 1 + 0.4 * np.sin(2 * np.pi * np.arange(_WEEKS) / _WEEKS)
        noise = np.random.default_rng(history_seed).normal(0, 200, (_YEARS, _WEEKS, 2))
        self._history = np.maximum(0, np.outer(season, _MEAN_DEMAND) + noise)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._year, self._week = int(self.np_random.integers(_YEARS)), 0
        self._stock, self._ordered, self._demand = np.array([1500.0, 1000.0]), np.array([1000, 500]), _MEAN_DEMAND
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        self._demand = self._history[self._year, self._week]
        left = np.minimum(_CAPACITY, self._stock + self._ordered) - self._demand
        self._stock, self._ordered, self._week = np.maximum(0, left), _LOT * action, self._week + 1
        costs = (
            _HOLDING * self._stock + _SHORTAGE * (self._stock - left) + _UNIT * self._ordered + _ORDER * (action > 0)
        )
        return self._observe(), -costs.sum(), False, self._week == _WEEKS, {}

    def action_masks(self) -> Any:
        room = np.maximum(0, _CAPACITY - self._stock - self._ordered)
        return (_LOT * np.arange(_CHOICES) <= room[:, None]).ravel()

    def _observe(self) -> dict[str, Any]:
        parts = {"stock": self._stock, "ordered": self._ordered, "demand": self._demand, "week": [self._week]}
        return {name: np.asarray(part, np.float32) for name, part in parts.items()}


def order_up_to(weeks: float, observation: dict[str, Any]) -> Any:
    missing = weeks * _MEAN_DEMAND - observation["stock"] - observation["ordered"]
    return (missing / _LOT).round().clip(0, _CHOICES - 1)


def beside_the_rule(seeds: int = 3) -> str:
    """A year's cost, over 30 years of a history that training has not seen. The rule's level is tuned on those."""
    import drl

    def cost(policy: Any) -> float:
        return -drl.evaluate(policy, partial(Inventory, history_seed=2)).mean

    rule, weeks = min((cost(partial(order_up_to, weeks)), weeks) for weeks in np.arange(2, 3.6, 0.25))
    costs = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            costs.append(f"{cost(drl.train('ppo', Inventory, seed=seed, out=out, quiet=True)):,.0f}")
    return f"ppo: {'; '.join(costs)}\nordering up to {weeks:g} weeks: {rule:,.0f}"


ROWS = {"score-inventory": beside_the_rule}
