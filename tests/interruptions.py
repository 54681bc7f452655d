"""Kills training at random moments, and checks that it ends as if it had never stopped.

    python tests/interruptions.py 100

The tests run a few of these.
"""

import math
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

from support import assert_same_state, curve, small

import drl
from drl.runtime.stop_signals import STOP_SIGNALS

# Frequent saves and evaluations, so that many kills land in one.
OFTEN = {"checkpoint.every_steps": 150, "eval.every_steps": 400, "log.every_steps": 50, "eval.episodes": 2}
CASES = [
    ("dqn", "CartPole-v1", 8000, {}),
    ("ppo", "Pendulum-v1", 8000, {"max_episode_steps": 50}),
    ("sarsa", "drl/Maze-v0", 15_000, {}),
    ("rainbow", "BreakoutNoFrameskip-v4", 1500, {"num_envs": 2, "max_episode_steps": 60, "envs.reseed_steps": 100}),
    ("pqn", "CartPole-v1", 8000, {}),
    ("reinforce", "drl/RobotMaze-v0", 8000, {}),
    ("dqn-fast", "Acrobot-v1", 5000, {"max_episode_steps": 50}),
    ("a2c", "Taxi-v4", 8000, {}),
    ("monte-carlo", "FrozenLake-v1", 15_000, {}),
    ("a3c", "CartPole-v1", 20_000, {}),
    ("sac", "Pendulum-v1", 3000, {"max_episode_steps": 50}),
    ("td3", "Pendulum-v1", 3000, {"max_episode_steps": 50}),
    ("ppo", "CartPole-v1", 5000, {"model.recurrent": "lstm"}),
]


def interrupt(case, kills, folder, rng):
    """Returns how many times each signal stopped the run, which may finish before it has had `kills` of them."""
    recipe, env, steps, settings = case
    settings = ({} if recipe in ("sarsa", "monte-carlo") else small(recipe)) | OFTEN | settings
    if env in ("drl/RobotMaze-v0", "Taxi-v4"):  # numbered states get a linear network
        del settings["model.hidden"]
    whole, split = Path(folder, "whole"), Path(folder, "split")
    options = {"steps": steps, "device": "cpu", "set": settings, "quiet": True}
    seconds = drl.train(recipe, env, out=whole, **options).seconds
    line = [sys.executable, "-m", "drl", "train", recipe, "--env", env, "--steps", str(steps), "--out", split]
    line += ["--device", "cpu", *(f"--set={key}={value}" for key, value in settings.items())]

    landed = Counter()
    for _ in range(kills):
        number = rng.choice([signal.SIGKILL, rng.choice(STOP_SIGNALS)])
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            said = process.stderr.readline()  # it has imported everything, and is about to touch its folder
            time.sleep(rng.uniform(0, 1.5 * seconds / kills + (3 if recipe == "a3c" else 0)))
            process.send_signal(number)
            said += process.stderr.read()
        assert process.returncode in (0, -number, 128 + number), said
        assert "Traceback" not in said, said
        if "already finished" in said or process.returncode == 0:
            break
        landed[number.name] += 1

    assert drl.train(recipe, env, out=split, **options).steps >= steps
    for tag in ("episode/return", "eval/return", "speed/steps_per_second"):
        logged_at = [step for step, _ in curve(split, tag)]
        assert logged_at == sorted(set(logged_at)) != []
    if recipe != "a3c":
        assert_same_state(whole, split)
        for name in ("policy.safetensors", "best.safetensors"):
            assert (whole / name).read_bytes() == (split / name).read_bytes()
        assert [curve(whole, tag) == curve(split, tag) for tag in ("episode/return", "eval/return")] == [True] * 2
    return landed


def main(wanted):
    total, rng = Counter(), random.Random(0)
    for case in cycle(CASES):
        with tempfile.TemporaryDirectory() as folder:
            total += (landed := interrupt(case, math.ceil(wanted / len(CASES)), folder, rng))
        print(f"{case[0]} on {case[1]}: whole after {dict(landed)}", flush=True)
        if total.total() >= wanted:
            return print(f"All whole after {dict(total)}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
