"""Shared ways to run drl and to read what it wrote."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import drl
from drl.config.schema import dotted
from drl.core.records import Block
from drl.experiments.idle_settings import IdleSettings
from drl.storage.checkpoint import Checkpoints
from drl.storage.events import read_curve

ROOT = Path(__file__).parent.parent

# Settings that make a run take a fraction of a second, and still wrap its replay and sync its target.
SMALL = {
    "model.hidden": [16],
    "dqn.batch_size": 8,
    "dqn.warmup_steps": 100,
    "dqn.target_sync_steps": 40,
    "replay.capacity": 400,
    "eval.episodes": 2,
    "machine.threads": 1,
}
SMALL_CNN = {"model.channels": [4, 4, 4]}

ROLLOUT_RECIPES = ("reinforce", "a2c", "a3c", "ppo", "pqn")
CONTINUOUS_RECIPES = ("sac", "td3")


def small(recipe):
    if recipe in CONTINUOUS_RECIPES:
        return {key.replace("dqn", recipe): value for key, value in SMALL.items() if key != "dqn.target_sync_steps"}
    if recipe not in ROLLOUT_RECIPES:
        return SMALL
    shared = {key: value for key, value in SMALL.items() if not key.startswith(("dqn", "replay"))}
    minibatches = {"rollout.epochs": 2, "rollout.minibatches": 2} if recipe in ("ppo", "pqn") else {}
    return shared | minibatches | {"rollout.steps": 7, "num_envs": 4} | ({"a3c.workers": 2} if recipe == "a3c" else {})


def train(env="CartPole-v1", recipe="dqn", set=None, **settings):
    settings = {"steps": 600, "out": "run", "device": "cpu", "quiet": True} | settings
    defaults = {key: value for key, value in (small(recipe) | SMALL_CNN).items() if key not in settings}
    try:
        return drl.train(recipe, env, set=defaults | (set or {}), **settings)
    except IdleSettings as idle:  # which of the sizes apply depends on the network
        if not idle.reasons.keys() & defaults:
            raise
        defaults = {key: value for key, value in defaults.items() if key not in idle.reasons}
    return drl.train(recipe, env, set=defaults | (set or {}), **settings)


def flags(settings, recipe="dqn"):
    return [part for key, value in (small(recipe) | settings).items() for part in ("--set", f"{key}={value}")]


def command(*arguments, **environment):
    """Runs `drl` in a new process."""
    line = [sys.executable, "-m", "drl", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment, timeout=200)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)


def as_bytes(state):
    """Every leaf of a state, in a form that compares bit for bit."""

    def leaf(value):
        if isinstance(value, Block):
            return {name: array.tobytes() for name, array in value.read().items()}
        if isinstance(value, torch.Tensor):
            value = value.numpy(force=True)
        return value.tobytes() if isinstance(value, np.ndarray) else value

    return {key: leaf(value) for key, value in dotted(state).items()}


def saved_loop(run):
    return Checkpoints(Path(run) / "state").load()["loop"]


def assert_same_state(first, second):
    ours, theirs = as_bytes(saved_loop(first)), as_bytes(saved_loop(second))
    different = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    assert not different, different


def events(run):
    """All that is in the files, with none of the purging that a reader might do."""
    return [
        e for path in sorted(Path(run).glob("events.out.tfevents.*")) for e in LegacyEventFileLoader(str(path)).Load()
    ]


def curve(run, tag):
    return read_curve(Path(run), tag)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
