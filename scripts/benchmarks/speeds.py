"""Steps per second of drl, Stable-Baselines3 and SBX (its sibling in JAX), measured alike for every algorithm."""

import importlib
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.processes import in_new_process

PONG = "PongNoFrameskip-v4"


def drl_speed(recipe: str, env: str, settings: dict[str, Any], untimed: int, timed: int) -> float:
    """Of `drl.train`, with its logging and its last checkpoint, but not its last evaluation."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    import drl

    watching = {"eval.every_steps": 0, "eval.episodes": 1, "log.every_steps": untimed}
    with tempfile.TemporaryDirectory() as out:
        run = drl.train(recipe, env, steps=untimed + timed, out=out, set=settings | watching, quiet=True)
        ended = time.time() - json.loads(Path(out, "summary.json").read_text())["evaluation_seconds"]
        logs = EventAccumulator(out).Reload().Scalars("train/learning_rate")
    start = next(log for log in logs if log.step >= untimed)
    return (run.steps - start.step) / (ended - start.wall_time)


def peer_speed(
    package: str, make_model: Callable[..., Any], env: str, num_envs: int, untimed: int, timed: int, other: bool
) -> float:
    """`make_model` gets the imported package first. The untimed steps include SBX's compiling.

    `other` tries the other sensible set-up: subprocesses for Atari, and one thread for anything else.
    """
    import ale_py
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    if atari := "NoFrameskip" in env:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        envs = VecFrameStack(make_atari_env(f"ale_py:{env}", num_envs, vec_env_cls=SubprocVecEnv if other else None), 4)
    else:
        envs = make_vec_env(env, num_envs)
        if other:
            torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as out:
        policy = "CnnPolicy" if atari else "MlpPolicy"
        model = make_model(importlib.import_module(package), policy, envs, tensorboard_log=out)
        model.learn(untimed)
        first_step, began = model.num_timesteps, time.perf_counter()
        model.learn(timed, reset_num_timesteps=False)
        model.save(Path(out, "model"))
        speed = (model.num_timesteps - first_step) / (time.perf_counter() - began)
    envs.close()
    return speed


def time_peers(
    make_model: Callable[..., Any], env: str, num_envs: int, untimed: int, timed: int, with_sbx: bool
) -> dict[str, float]:
    """Each peer's speed, by its name. Stable-Baselines3 gets the better of its set-ups."""
    work = make_model, env, num_envs, untimed, timed
    setups = [False] if env == PONG and num_envs == 1 else [False, True]
    peers = {"Stable-Baselines3": max(in_new_process(peer_speed, "stable_baselines3", *work, one) for one in setups)}
    return peers | ({"SBX": in_new_process(peer_speed, "sbx", *work, False)} if with_sbx else {})


def ratios(ours: float, peers: dict[str, float]) -> str:
    beside = [f"{ours / theirs:.2f}× {name}'s {theirs:,.0f}" for name, theirs in peers.items()]
    return ", ".join([f"{ours:,.0f} steps/s", *beside])
