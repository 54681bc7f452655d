"""Networks with a memory: PPO beside sb3-contrib's RecurrentPPO, and scores on tasks that need one."""

from functools import partial
from typing import Any

from benchmarks import speeds
from benchmarks.processes import in_new_process
from benchmarks.scores import scores

NUM_ENVS, ROLLOUT_STEPS, EPOCHS, MINIBATCHES, SIZE = 8, 128, 10, 4, 64
BATCH = NUM_ENVS * ROLLOUT_STEPS


def drl_speed(kind: str) -> float:
    settings = {
        "num_envs": NUM_ENVS,
        "model.hidden": [64, 64],
        "model.recurrent": kind,
        "model.recurrent_size": SIZE,
        "rollout.steps": ROLLOUT_STEPS,
        "rollout.epochs": EPOCHS,
        "rollout.minibatches": MINIBATCHES,
        "rollout.normalise_rewards": False,
        "actor_critic.shared_encoder": False,
        "actor_critic.normalise_advantages": True,
        "actor_critic.normalise_observations": False,
    }
    return speeds.drl_speed("ppo", "CartPole-v1", settings, 2 * BATCH, 12 * BATCH)


def peer_model(peer: Any, policy: str, envs: Any, **options: Any) -> Any:
    """Like ours, its actor and its critic each have an LSTM and two layers of 64."""
    sizes = {"n_steps": ROLLOUT_STEPS, "n_epochs": EPOCHS, "batch_size": BATCH // MINIBATCHES}
    return peer.RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs={"lstm_hidden_size": SIZE}, **sizes, **options)


def compare() -> str:
    peer = speeds.time_peers(peer_model, "CartPole-v1", NUM_ENVS, 2 * BATCH, 4 * BATCH, speeds.CONTRIB)
    lstm, gru = (in_new_process(drl_speed, kind) for kind in ("lstm", "gru"))
    return f"{speeds.ratios(lstm, peer)}\nwith a GRU: {gru:,.0f} steps/s"


_with_gru = partial(scores, model={"recurrent": "gru"}, episodes=100)
_NO_VELOCITY = ["benchmarks.novelocity_env:CartPoleNoVelocity-v0"]
ROWS = {
    "score-no-velocity": partial(_with_gru, ["ppo", "pqn"], _NO_VELOCITY, 3, steps="100k"),
    "score-doorkey": partial(scores, ["ppo"], ["minigrid:MiniGrid-DoorKey-5x5-v0"], 1, episodes=100, steps="100k"),
    "score-minigrid-memory": partial(_with_gru, ["ppo"], ["minigrid:MiniGrid-MemoryS9-v0"], 1, steps="1M"),
}
