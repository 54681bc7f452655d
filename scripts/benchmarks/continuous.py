"""SAC and TD3 beside Stable-Baselines3 and SBX, with the same sizes, and what their recipes score."""

from functools import partial
from typing import Any

from benchmarks import speeds
from benchmarks.processes import in_new_process
from benchmarks.scores import scores

ENV = "HalfCheetah-v5"
HIDDEN, BATCH_SIZE = [256, 256], 256
WARMUP_STEPS = 100
UNTIMED_STEPS, TIMED_STEPS = 200, 1000


def drl_speed(recipe: str, device: str) -> float:
    """The plain algorithm, with one update at each step of one environment, in float32 like its peers."""
    plain = {
        "batch_size": BATCH_SIZE,
        "update_every_steps": 1,
        "warmup_steps": WARMUP_STEPS,
        "n_step": 1,
        "actor_every_updates": 1 if recipe == "sac" else 2,
        "normalise_observations": False,
        "normalise_rewards": False,
    }
    settings = {f"{recipe}.{key}": value for key, value in plain.items()}
    settings |= {"device": device, "num_envs": 1, "model.hidden": HIDDEN, "model.layer_norm": False}
    return speeds.drl_speed(recipe, ENV, settings | {"machine.precision": "float32"}, UNTIMED_STEPS, TIMED_STEPS)


def peer_model(recipe: str, device: str, peer: Any, *arguments: Any, **options: Any) -> Any:
    options |= {"batch_size": BATCH_SIZE, "learning_starts": WARMUP_STEPS, "policy_kwargs": {"net_arch": HIDDEN}}
    return getattr(peer, recipe.upper())(*arguments, device=device, **options)


def compare(recipe: str, device: str) -> str:
    ours = in_new_process(drl_speed, recipe, device)
    work = partial(peer_model, recipe, device), ENV, 1, UNTIMED_STEPS, TIMED_STEPS
    return speeds.ratios(ours, speeds.time_peers(*work, speeds.SB3_AND_SBX if device == "cpu" else speeds.SB3))


SCORE_ROWS = {
    "score-pendulum": partial(scores, ["sac", "td3"], ["Pendulum-v1"], 3, steps="15k"),
    "score-sac-cheetah": partial(scores, ["sac"], [ENV], 1, episodes=10),
    "score-sac-walker": partial(scores, ["sac"], ["Walker2d-v5"], 1, episodes=10, steps="300k"),
}
