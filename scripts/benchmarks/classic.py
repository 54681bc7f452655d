"""Planning beside pymdptoolbox, Q-learning beside a textbook loop, and the classic recipes' scores."""

import statistics
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import drl
from benchmarks.processes import command_seconds


def seconds(function: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def open_maze(size: int) -> str:
    """A field with scattered walls and mines, which has many more routes than a generated maze."""
    cells = np.random.default_rng(0).choice(list(".#X"), (size, size), p=[0.795, 0.2, 0.005])
    cells[:3, :3] = cells[-3:, -3:] = "."
    cells[0, 0], cells[-1, -1] = "S", "G"
    return "\n".join(map("".join, cells))


def large_mazes() -> str:
    """The whole `drl solve` command, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        field = Path(folder, "field.txt")
        field.write_text(open_maze(300))
        cases = {
            "generated": ["drl/Maze-v0", "--set", "env_options.size=300"],
            "field": [str(field)],
            "field with slip 0.2": [str(field), "--set", "env_options.slip=0.2"],
            "generated 1000": ["drl/Maze-v0", "--set", "env_options.size=1000"],
        }
        return "\n".join(
            f"{name}, {method}: {command_seconds('solve', *case, '--json', '--method', f'{method}-iteration'):.1f} s"
            for name, case in cases.items()
            for method in ("value", "policy")
        )


def planning_memory() -> str:
    """NumPy's and Python's allocations. The sparse solver's own are not traced."""
    solve, peaks = drl.solve, []
    for size in (100, 300, 1000):
        tracemalloc.start()
        solve("drl/Maze-v0", env_options={"size": size})
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / size**2:.0f} bytes a cell at {size}")
        tracemalloc.stop()
    return "\n".join(peaks)


def planning_speed() -> str:
    from mdptoolbox import mdp as toolbox
    from scipy import sparse

    from drl import planning
    from drl.core.mdp import FiniteMDP

    gamma, results = 0.99, []
    for name, options in (("generated", {"size": 50}), ("slippery field", {"layout": open_maze(50), "slip": 0.2})):
        mdp = FiniteMDP.from_env(drl.make_env("drl/Maze-v0", **options))
        # The toolbox has no masks or endings: an illegal move stays put at a high cost, and the end is a state.
        size, legal = mdp.num_states + 1, np.vstack([mdp.legal, np.zeros(4, bool)])
        moves = [
            sparse.csr_matrix(sparse.vstack([mdp.transitions[action::4], sparse.csr_array((1, size))]))
            + sparse.diags((~legal[:, action]).astype(float))
            for action in range(4)
        ]
        rewards = np.where(legal, np.vstack([mdp.rewards, np.zeros(4)]), -1000.0 * legal.any(axis=1, keepdims=True))
        rewards[:-1][~mdp.legal.any(axis=1)] = 0

        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            peer = toolbox.ValueIteration(moves, rewards, gamma, epsilon=1e-6)
        running = seconds(peer.run, 1)
        theirs, ours = time.perf_counter() - began, seconds(partial(planning.value_iteration, mdp, gamma))
        error = np.abs(np.array(peer.V[:-1]) - planning.value_iteration(mdp, gamma).values).max()
        results.append(
            f"{name}: {ours * 1e3:.1f} ms, {theirs / ours:.0f}× pymdptoolbox's {theirs:.2f} s "
            f"({running / ours:.1f}× its sweeps alone; values within {error:.0e})"
        )
    return "\n".join(results)


def textbook_q_learning(env: gym.Env, steps: int) -> np.ndarray:
    """With the default recipe's mean epsilon, so that both spend as many steps exploring."""
    rng, table = np.random.default_rng(0), np.zeros((env.observation_space.n, env.action_space.n))
    state, info = env.reset(seed=0)
    for _ in range(steps):
        legal = np.flatnonzero(info["action_mask"])
        action = legal[rng.integers(len(legal)) if rng.random() < 0.325 else np.argmax(table[state, legal])]
        following, reward, terminated, truncated, info = env.step(action)
        best = 0.0 if terminated else np.max(table[following, info["action_mask"] == 1])
        table[state, action] += 0.1 * (reward + best - table[state, action])
        state = following
        if terminated or truncated:
            state, info = env.reset()
    return table


def q_learning_speed() -> str:
    """The whole `drl.train` call, with its logs, evaluations and checkpoint."""
    train, steps, results = drl.train, 500_000, []
    for name, env, options in (
        ("robot", "drl/RobotMaze-v0", {}),
        ("small maze", "drl/Maze-v0", {}),
        ("51 × 51", "drl/Maze-v0", {"size": 51}),
    ):
        with tempfile.TemporaryDirectory() as out:
            ours = steps / seconds(
                partial(train, "q-learning", env, steps=steps, env_options=options, out=out, quiet=True), 1
            )
        theirs = steps / seconds(partial(textbook_q_learning, drl.make_env(env, **options), steps), 1)
        results.append(f"{name}: {ours:,.0f} steps/s, {ours / theirs:.2f}× the textbook loop's {theirs:,.0f}")
    return "\n".join(results)


def classic_scores() -> str:
    lines = []
    for recipe, env, episodes in (
        ("q-learning", "Taxi-v4", 1000),
        ("q-learning", "FrozenLake-v1", 1000),
        ("q-learning", "CliffWalking-v1", 1),
        ("sarsa", "CliffWalking-v1", 1),
        ("sarsa", "MountainCar-v0", 100),
        ("q-learning", "drl/Crawler-v0", 1),
    ):
        results = []
        for seed in range(3):
            with tempfile.TemporaryDirectory() as out:
                run = drl.train(recipe, env, seed=seed, out=out, quiet=True)
                results.append(f"{drl.evaluate(run, episodes=episodes).mean:.2f}")
        lines.append(f"\n  {recipe} on {env}: {'; '.join(results)}")
    return "".join(lines)


def bicycle() -> str:
    results = []
    for seed in (77, 1):
        with tempfile.TemporaryDirectory() as out:
            run = drl.train("sarsa", "drl/Bicycle-v0", seed=seed, out=out, quiet=True)
            lasting = drl.evaluate(run, episodes=10).capped
            results.append(f"seed {seed}: {run.steps:,} steps and {run.seconds:.0f} s, then {lasting} of 10 rides last")
    return "\n".join(results)


ROWS = {
    "solve-mazes": large_mazes,
    "solve-memory": planning_memory,
    "value-iteration": planning_speed,
    "q-learning": q_learning_speed,
    "score-classic": classic_scores,
    "score-bicycle": bicycle,
}
