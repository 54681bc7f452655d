"""How long a report takes, and how much of a sweep's time is not training."""

import tempfile
from contextlib import closing
from itertools import count, product
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.processes import command_seconds
from drl.config.schema import Config
from drl.experiments.request import Request
from drl.reports.atari import game_set, human_normalised
from drl.reports.histories import read_histories
from drl.runtime import machine
from drl.storage.events import EventLog
from drl.storage.folder import RunFolder
from drl.storage.record import Record

_EPISODES = 5000
_EPISODES_PER_LOG = 5
_MINUTE_OF_CARTPOLE_STEPS = "250k"


def write_run(path: Path, config: Config, generator: np.random.Generator) -> None:
    """An invented Atari run, with as many points as a real one of 10M steps."""
    folder = RunFolder(path)
    folder.state.mkdir(parents=True)
    folder.write_config(config)
    random_play, one_point = (human_normalised(config.env, score) for score in (0, 1))
    progress = np.linspace(0, 1, _EPISODES + 1)[1:]
    skill = generator.uniform(0.5, 1) * (1 - np.exp(-config.dqn.n_step * progress))
    scores = (skill + generator.normal(0, 0.1, _EPISODES) - random_play) / (one_point - random_play)
    metrics = dict.fromkeys(["train/loss", "train/q", "train/epsilon", "speed/steps_per_second"], 1.0)
    clock = count(0, generator.uniform(1, 1.2))
    with patch("drl.storage.events.time", time=lambda: next(clock)), closing(EventLog(path, 0)) as log:
        for episode, (step, score) in enumerate(zip(progress * config.steps, scores, strict=True)):
            log.scalars(int(step), {"episode/return": score, "episode/length": config.steps / _EPISODES})
            if episode % _EPISODES_PER_LOG == 0:
                log.scalars(int(step), metrics)
    record = Record(config.steps, score=scores[-10:].mean(), evaluated_at=config.steps, seconds=next(clock))
    folder.write_summary(record.summary() | {"training_score": record.score})


def write_runs(folder: Path, games: int, agents: int, seeds: int) -> None:
    generator = np.random.default_rng(0)
    for number, (env, n_step) in enumerate(product(game_set("atari-57")[:games], range(1, agents + 1))):
        config = Request("dqn", [{"env": env, "dqn": {"n_step": n_step}}], ()).resolve()
        for seed in range(seeds):
            write_run(folder / f"{number}-{seed}", config.model_copy(update={"seed": seed}), generator)


def report_seconds() -> str:
    """The whole command on 100 runs, start-up included. Each game takes a chart."""
    results = []
    for games, agents in [(5, 4), (20, 1)]:
        with tempfile.TemporaryDirectory() as folder:
            write_runs(Path(folder), games, agents, seeds=5)
            seconds = command_seconds("report", folder, "--out", f"{folder}/report")
            results.append(f"{games} games × {agents} agents × 5 seeds: {seconds:.1f} s")
    return "\n".join(results)


def sweep_overhead() -> str:
    """Two runs for each core. Overhead is all core time outside a run's own clock, idle cores at the end included."""
    cores = machine.usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        work = ["dqn", "--env", "CartPole-v1", "--steps", _MINUTE_OF_CARTPOLE_STEPS, "--seeds", str(2 * cores)]
        seconds = command_seconds("sweep", *work, "--out", folder, "--quiet")
        runs = [history.result.seconds for history in read_histories([Path(folder)])[0]]
    overhead = 1 - sum(runs) / (cores * seconds)
    return f"{len(runs)} runs of {np.mean(runs):.0f} s on {cores} cores in {seconds:.0f} s: {overhead:.1%} overhead"


ROWS = {"report": report_seconds, "sweep": sweep_overhead}
