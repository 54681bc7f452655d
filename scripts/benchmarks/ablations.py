"""What each part of dqn-fast is worth, on MinAtar's Breakout (Young and Tian, 2019), which a CPU can afford."""

import statistics
import tempfile
from typing import Any

# The Atari recipe, with its network and its periods cut down to a 10×10 game.
SMALL = {
    "model.channels": [16, 16, 16],
    "model.hidden": [128],
    "replay.capacity": 200_000,
    "dqn.warmup_steps": 5000,
    "dqn.target_sync_steps": 2000,
    "dqn.epsilon.over": 40_000,
    "eval.every_steps": 0,
    "eval.episodes": 1,
    "envs.reseed_steps": 0,
    "machine.threads": 1,
}
PLAIN = {"dqn.head": "scalar", "dqn.munchausen": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "dqn-fast": {},
    "neither": PLAIN | {"dqn.loss": "huber"},
    "no-munchausen": {"dqn.munchausen": False},
    "no-quantiles": {"dqn.head": "scalar", "dqn.loss": "huber"},
    "neither-squared": PLAIN | {"dqn.loss": "squared"},
    "neither-short-target": PLAIN | {"dqn.loss": "huber", "dqn.target_sync_steps": 400},
    "one-step": {"dqn.n_step": 1},
    "priorities": {"replay.prioritised": True, "replay.priority_exponent": 0.2},
}


def breakout() -> Any:
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


def late_score(variant: str, steps: int) -> float:
    """The mean training score over the last tenth of the run."""
    import drl
    from drl.run.events import read_curve
    from drl.run.recipe_files import RECIPES

    with tempfile.TemporaryDirectory() as out:
        recipe, settings = RECIPES / "dqn-fast.atari.toml", SMALL | VARIANTS[variant]
        run = drl.train(recipe, breakout, steps=steps, device="cpu", out=out, set=settings, quiet=True)
        return statistics.fmean(score for step, score in read_curve(run.path, "episode/return") if step > 0.9 * steps)


def compare() -> str:
    runs = [*((name, 400_000) for name in VARIANTS), ("dqn-fast", 1_200_000), ("neither-short-target", 1_200_000)]
    return "".join(f"\n  {name} at {steps:,} steps: {late_score(name, steps):.1f}" for name, steps in runs)
