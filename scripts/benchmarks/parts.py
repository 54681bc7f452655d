"""A task that needs both an image and a vector: scores, and CPU time beside Stable-Baselines3's MultiInputPolicy."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.dqn import WITHOUT_EXTRAS
from benchmarks.processes import in_new_process

_SIDE, _BAYS, _EPISODE_STEPS = 48, 8, 10
_NUM_ENVS = 16
_STEPS = {"ppo": (2048, 4096), "dqn": (1200, 1600)}  # untimed, and timed


class Dock(gym.Env[dict[str, Any], np.int64]):
    """Only the camera shows which of 8 bays is the target, and only the vector says where the robot is.

    Each step in that bay pays 1. The best mean score is 8.25, and random play gets 1.25.
    """

    action_space = gym.spaces.Discrete(3)
    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8), millimetres=gym.spaces.Box(0, 1000, (1,))
    )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._bay, self._target, row = self.np_random.integers(_BAYS, size=3).tolist()
        self._steps, self._camera = 0, self.np_random.integers(60, size=(_SIDE, _SIDE, 3), dtype=np.uint8)
        self._camera[4 + 5 * row :, 4 + 5 * self._target :][:5, :5] = (255, 200, 0)
        return self._look(), {}

    def step(self, action: np.int64) -> Any:
        self._bay, self._steps = min(max(self._bay + int(action) - 1, 0), _BAYS - 1), self._steps + 1
        return self._look(), float(self._bay == self._target), False, self._steps == _EPISODE_STEPS, {}

    def _look(self) -> dict[str, Any]:
        return {"camera": self._camera, "millimetres": np.array([150 + 100 * self._bay], np.float32)}


def _drl_speed(recipe: str) -> float:
    import drl

    untimed, timed = _STEPS[recipe]
    seconds: dict[int, float] = {}
    settings = {"eval.episodes": 0, "machine.threads": 1, "log.every_steps": _NUM_ENVS * 16}
    settings |= WITHOUT_EXTRAS if recipe == "dqn" else {}
    with tempfile.TemporaryDirectory() as out:
        drl.train(
            recipe, Dock, steps=untimed + timed, out=out, device="cpu", set=settings, quiet=True,
            callback=lambda event: seconds.setdefault(event.steps, time.process_time()),
        )  # fmt: skip
    first, last = min(step for step in seconds if step >= untimed), max(seconds)
    return (last - first) / (seconds[last] - seconds[first])


def _peer_speed(recipe: str) -> float:
    """With the rollouts, batches and updates of drl's recipe."""
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    untimed, timed = _STEPS[recipe]
    ppo = partial(sb3.PPO, n_steps=64, n_epochs=4, batch_size=256)
    dqn = partial(sb3.DQN, buffer_size=100_000, learning_starts=1000, train_freq=1, gradient_steps=_NUM_ENVS // 4)
    model = (ppo if recipe == "ppo" else dqn)("MultiInputPolicy", make_vec_env(Dock, _NUM_ENVS), device="cpu")
    model.learn(untimed)
    first, began = model.num_timesteps, time.process_time()
    model.learn(timed, reset_num_timesteps=False)
    return (model.num_timesteps - first) / (time.process_time() - began)


def compare(recipe: str) -> str:
    ours, theirs = in_new_process(_drl_speed, recipe), in_new_process(_peer_speed, recipe)
    return f"{ours:,.0f} steps per CPU second\n{ours / theirs:.2f}× Stable-Baselines3's {theirs:,.0f}"


def score(recipe: str, steps: int, seed: int) -> float:
    import drl

    with tempfile.TemporaryDirectory() as out:
        run = drl.train(recipe, Dock, steps=steps, seed=seed, out=out, eval={"episodes": 200}, quiet=True)
    assert run.score is not None
    return run.score


def scores(recipe: str, steps: int) -> str:
    return "; ".join(f"{in_new_process(score, recipe, steps, seed):.2f}" for seed in range(3))


ROWS: dict[str, Callable[[], str]] = {
    **{f"{recipe}-dock": partial(compare, recipe) for recipe in _STEPS},
    "score-ppo-dock": partial(scores, "ppo", 30_000),
    "score-dqn-dock": partial(scores, "dqn", 15_000),
}
