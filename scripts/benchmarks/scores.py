"""What the default recipes score."""

import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

ROLLOUT_RECIPES = ("reinforce", "a2c", "a3c", "ppo", "pqn")
DISTRIBUTIONAL_RECIPES = ("c51", "qr-dqn", "iqn", "rainbow", "dqn-fast")


def scores(recipes: Sequence[str], envs: Sequence[str], seeds: int, episodes: int = 30, **settings: Any) -> str:
    """The last policy's mean over new episodes, for each seed, and then the median time of a run."""
    import drl
    from drl.core.formatting import format_number

    lines = []
    for env, recipe in product(envs, recipes):
        results, seconds = [], []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                run = drl.train(recipe, env, seed=seed, out=out, quiet=True, **settings)
                results.append(format_number(drl.evaluate(run, episodes=episodes).mean, trim=True))
            seconds.append(run.seconds)
        name = recipe if len(envs) == 1 else f"{recipe} on {env}"
        lines.append(f"{name}: {'; '.join(results)} ({statistics.median(seconds):,.0f} s)")
    return "\n".join(lines)


def shipped(game: str) -> str:
    import drl
    from drl.core.formatting import format_number

    result = drl.evaluate(_PRETRAINED / f"{game}.safetensors", episodes=30)
    return f"{format_number(result.mean)} ± {format_number(result.std)}"


_PRETRAINED = Path(__file__).parents[2] / "checkpoints/pretrained"
GAMES = ("breakout", "space_invaders", "qbert", "seaquest", "boxing", "enduro")
FAST_ROWS = {f"score-fast-{game}": partial(scores, ["dqn-fast"], [game], 1) for game in GAMES}
ROWS = {
    **{f"shipped-{game}": partial(shipped, game) for game in (*GAMES, "pong")},
    "score-drq-breakout": partial(scores, ["drq"], ["BreakoutNoFrameskip-v4"], 1),
    "score-ppo-breakout": partial(scores, ["ppo"], ["BreakoutNoFrameskip-v4"], 1, steps="500k"),
    "score-dqn-cartpole": partial(scores, ["dqn"], ["CartPole-v1"], 5, episodes=100),
    "score-rollouts-cartpole": partial(scores, ROLLOUT_RECIPES, ["CartPole-v1"], 3),
    "score-variants-cartpole": partial(scores, DISTRIBUTIONAL_RECIPES, ["CartPole-v1"], 3),
    "score-variants-acrobot": partial(scores, DISTRIBUTIONAL_RECIPES, ["Acrobot-v1"], 3),
    "score-ppo-pendulum": partial(scores, ["ppo"], ["Pendulum-v1"], 1),
    "score-ppo-walker": partial(scores, ["ppo"], ["Walker2d-v5"], 1),
    "score-ppo-swimmer": partial(scores, ["ppo"], ["Swimmer-v5"], 1),
    "score-picture-maze": partial(
        scores, ["ppo", "pqn"], ["drl/Maze-v0"], 1, steps="100k", env_options={"observation": "picture"}
    ),
}
GPU_ROWS = {
    "score-rollouts-pong": partial(scores, ["ppo", "pqn", "a2c"], ["PongNoFrameskip-v4"], 1, episodes=10, steps="4M"),
    **FAST_ROWS,
}
