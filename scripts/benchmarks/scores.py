"""What the default recipes score."""

import statistics
import tempfile
from collections.abc import Iterable
from functools import partial
from typing import Any

ROLLOUT_RECIPES = ("reinforce", "a2c", "a3c", "ppo", "pqn")
DISTRIBUTIONAL_RECIPES = ("c51", "qr-dqn", "iqn", "rainbow", "dqn-fast")


def scores(recipes: Iterable[str], envs: Iterable[str], seeds: int, episodes: int = 30, **settings: Any) -> str:
    """The last policy's mean over new episodes, and the last tenth of training's, for each seed."""
    import drl
    from drl.storage.events import read_curve

    lines = [""]
    for env, recipe in ((env, recipe) for env in envs for recipe in recipes):
        results = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                run = drl.train(recipe, env, seed=seed, out=out, quiet=True, **settings)
                late = [score for step, score in read_curve(run.path, "episode/return") if step > 0.9 * run.steps]
                score = drl.evaluate(run, episodes=episodes).mean
            results.append(f"{score:,.5g} (training {statistics.fmean(late):,.5g}, {run.seconds:.0f} s)")
        lines.append(f"  {recipe} on {env}: {', '.join(results)}")
    return "\n".join(lines)


GAMES = ("breakout", "space_invaders", "qbert", "seaquest", "boxing", "enduro")
FAST_ROWS = {f"fast-{game}": partial(scores, ["dqn-fast"], [game], 1) for game in GAMES}
ROWS = {
    **FAST_ROWS,
    "drq-breakout": partial(scores, ["drq"], ["BreakoutNoFrameskip-v4"], 1),
    "ppo-breakout": partial(scores, ["ppo"], ["BreakoutNoFrameskip-v4"], 1, steps="500k"),
    "cartpole-seeds": partial(scores, ["dqn"], ["CartPole-v1"], 5, episodes=100),
    "rollout-scores": partial(scores, ROLLOUT_RECIPES, ["CartPole-v1"], 5),
    "distributional-scores": partial(scores, DISTRIBUTIONAL_RECIPES, ["CartPole-v1", "Acrobot-v1"], 3),
    "continuous-scores": partial(scores, ["ppo"], ["Pendulum-v1", "Walker2d-v5", "Swimmer-v5"], 1),
    "picture-maze": partial(
        scores, ["ppo", "pqn"], ["drl/Maze-v0"], 1, steps="100k", env_options={"observation": "picture"}
    ),
}
GPU_ROWS = {
    "rollout-pong": partial(scores, ["ppo", "pqn", "a2c"], ["PongNoFrameskip-v4"], 1, episodes=10, steps="4M"),
    **FAST_ROWS,
}
