"""Steps per second of drl, Stable-Baselines3 and SBX (its sibling in JAX), measured alike for every algorithm."""

import importlib
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.processes import in_new_process

PONG = "PongNoFrameskip-v4"
SB3, SB3_AND_SBX, CONTRIB = ("stable_baselines3",), ("stable_baselines3", "sbx"), ("sb3_contrib",)
_PEERS = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX", "sb3_contrib": "sb3-contrib"}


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


def is_atari(env: str) -> bool:
    return "NoFrameskip" in env


def peer_policy(env: str) -> str:
    return "CnnPolicy" if is_atari(env) else "MlpPolicy"


def peer_envs(env: str, num_envs: int, subprocesses: bool = False) -> Any:
    """Only emulators are slow enough to gain from `subprocesses`."""
    import ale_py
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    if not is_atari(env):
        return make_vec_env(env, num_envs)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    kind = SubprocVecEnv if subprocesses else None
    return VecFrameStack(make_atari_env(f"ale_py:{env}", num_envs, vec_env_cls=kind), 4)


def peer_speed(
    package: str, make_model: Callable[..., Any], env: str, num_envs: int, untimed: int, timed: int, other: bool
) -> float:
    """`make_model` gets the imported package first. The untimed steps include SBX's compiling.

    `other` tries the other sensible set-up: subprocesses for Atari, and one thread for anything else.
    """
    import torch

    envs = peer_envs(env, num_envs, subprocesses=other)
    if other and not is_atari(env):
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as out:
        model = make_model(importlib.import_module(package), peer_policy(env), envs, tensorboard_log=out)
        model.learn(untimed)
        first_step, began = model.num_timesteps, time.perf_counter()
        model.learn(timed, reset_num_timesteps=False)
        model.save(Path(out, "model"))
        speed = (model.num_timesteps - first_step) / (time.perf_counter() - began)
    envs.close()
    return speed


def time_peers(
    make_model: Callable[..., Any], env: str, num_envs: int, untimed: int, timed: int, packages: Sequence[str]
) -> dict[str, float]:
    """Each peer's speed, by its name. Those on PyTorch get the better of their set-ups."""
    work = make_model, env, num_envs, untimed, timed
    setups = [False] if is_atari(env) and num_envs == 1 else [False, True]

    def best_speed(package: str) -> float:
        return max(in_new_process(peer_speed, package, *work, one) for one in ([False] if package == "sbx" else setups))

    return {_PEERS[package]: best_speed(package) for package in packages}


def ratios(ours: float, peers: dict[str, float]) -> str:
    beside = [f"{ours / theirs:.2f}× {name}'s {theirs:,.0f}" for name, theirs in peers.items()]
    return "\n".join([f"{ours:,.0f} steps/s", *beside])
