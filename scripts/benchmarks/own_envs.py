"""Environments with ids, so that drl and its peers make the very same ones."""

from typing import Any

import gymnasium as gym

import drl  # noqa: F401 (registers the mazes)
from benchmarks.inventory import Inventory


def _inventory(**_: Any) -> gym.Env[Any, Any]:
    """Flat and without its masks, which Stable-Baselines3 does not read."""
    env = Inventory()
    env.action_masks = None  # type: ignore[assignment, method-assign]
    return gym.wrappers.FlattenObservation(env)


gym.register("Inventory-v0", _inventory)
gym.register("LargeMaze-v0", lambda **_: gym.make("drl/Maze-v0", size=101), max_episode_steps=1000)
