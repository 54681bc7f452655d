"""One run on two ranks: its speed beside one process, the cost of an all-reduce, and what it survives."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

import drl
from drl.runtime import machine, ranks
from drl.runtime.process_groups import joining
from drl.storage.events import read_points

_TORCHRUN = [sys.executable, str(Path(__file__).with_name("loopback_torchrun.py")), "0", "0", "--nproc-per-node=2"]
_KILLS = 10


def _train(size: int, out: str, *arguments: str, restarts: int = 0) -> subprocess.Popen[bytes]:
    launcher = [*_TORCHRUN, f"--max-restarts={restarts}"] if size == 2 else [sys.executable]
    line = [*launcher, "-m", "drl", "train", *arguments, "--device=cpu", "--quiet", f"--out={out}"]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL if restarts else None)


def _finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)


def _speed(size: int, recipe: str, env: str, untimed: int, timed: int, *options: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        watching = ["--set=eval.episodes=0", f"--set=log.every_steps={untimed}", *options]
        _finish(_train(size, out, recipe, f"--env={env}", f"--steps={untimed + timed}", *watching))
        first, *_, last = (point for point in read_points(Path(out), "train/learning_rate") if point[0] >= untimed)
    return (last[0] - first[0]) / (last[1] - first[1])


def beside_one_process(recipe: str, env: str, untimed: int, timed: int, repeats: int, *options: str) -> str:
    pairs = [[_speed(size, recipe, env, untimed, timed, *options) for size in (1, 2)] for _ in range(repeats)]
    one, two = map(statistics.median, zip(*pairs, strict=True))
    return f"{two:,.0f} steps/s on two ranks\n{two / one:.2f}× one process's {one:,.0f}"


def score(recipe: str, env: str, steps: str) -> str:
    with tempfile.TemporaryDirectory() as out:
        _finish(_train(2, out, recipe, f"--env={env}", f"--steps={steps}"))
        return f"{recipe} scores {drl.evaluate(out).mean:,.0f} on {env} after {steps} steps"


def kills() -> str:
    """Each SIGKILL goes to a random rank, up to a second after a new start has opened its log."""
    arguments = ["dqn", "--env=CartPole-v1", "--steps=40k", "--set=checkpoint.every_steps=500", "--set=goal.score=inf"]
    rng, done = random.Random(0), 0
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        _finish(_train(2, whole, *arguments))
        launcher = _train(2, broken, *arguments, restarts=_KILLS)
        while done < _KILLS and launcher.poll() is None:
            time.sleep(0.02)
            if len(list(Path(broken).glob("events.*"))) > done:
                time.sleep(rng.random())
                rng.choice(psutil.Process(launcher.pid).children()).kill()
                done += 1
        _finish(launcher)
        is_same = len({Path(run, "policy.safetensors").read_bytes() for run in (whole, broken)}) == 1
    return f"{'' if is_same and done == _KILLS else 'FAILED: '}{done} kills, the same policy file: {is_same}"


def all_reduce() -> str:
    printed = subprocess.check_output([*_TORCHRUN, "-m", "benchmarks.ranks"], cwd=Path(__file__).parents[1], text=True)
    return printed.splitlines()[-1].replace("; ", "\n")


def _time_averaging() -> None:
    medians = []
    with joining(ranks.launch()) as team, machine.torch_settings(threads=1, tf32=False):
        for weights in (10_000, 100_000, 1_000_000):
            gradients, seconds = [torch.zeros(weights)], []
            for _ in range(300):
                began = time.perf_counter()
                team.average(gradients)
                seconds.append(time.perf_counter() - began)
            medians.append(f"{1000 * statistics.median(seconds):.2f} ms for {weights:,} weights")
    if team.rank == 0:
        print("; ".join(medians))


ROWS: dict[str, Callable[[], str]] = {
    "ranks-ppo-walker": partial(beside_one_process, "ppo", "Walker2d-v5", 4096, 40_960, 3),
    "ranks-ppo-walker-64": partial(beside_one_process, "ppo", "Walker2d-v5", 16_384, 49_152, 3, "--num-envs=64"),
    "ranks-dqn-fast": partial(beside_one_process, "dqn-fast", "breakout", 10_000, 20_000, 1),
    "ranks-all-reduce": all_reduce,
    "ranks-kills": kills,
    "ranks-scores": lambda: "\n".join(
        [score("ppo", "CartPole-v1", "100k"), score("dqn", "CartPole-v1", "100k"), score("sac", "Pendulum-v1", "15k")]
    ),
}

if __name__ == "__main__":
    _time_averaging()
