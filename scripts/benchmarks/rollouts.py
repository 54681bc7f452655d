"""PPO and A2C beside Stable-Baselines3, and PPO on small networks beside SBX, with the same settings."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks import speeds
from benchmarks.processes import in_new_process


@dataclass(frozen=True)
class Work:
    recipe: str
    env: str
    num_envs: int
    rollout_steps: int
    epochs: int
    minibatches: int
    rollouts: dict[str, tuple[int, int]]  # timed on each device: by drl, and by its peer
    peers: tuple[str, ...] = speeds.SB3

    @property
    def batch(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def untimed_steps(self) -> int:
        """Whole rollouts, and enough for every graph to be captured."""
        return self.batch * (2 if self.epochs > 1 else 10)


WORKS = {
    "ppo-pong": Work("ppo", speeds.PONG, 8, 128, 4, 4, {"cpu": (6, 4), "cuda": (80, 16)}),
    "ppo-pong-64": Work("ppo", speeds.PONG, 64, 128, 4, 4, {"cuda": (30, 3)}),
    "a2c-breakout": Work("a2c", "BreakoutNoFrameskip-v4", 16, 5, 1, 1, {"cpu": (100, 60), "cuda": (1000, 200)}),
    # Stable-Baselines3's defaults, with 8 environments sharing PPO's rollout.
    "ppo-cartpole": Work("ppo", "CartPole-v1", 8, 256, 10, 32, {"cpu": (30, 10)}, speeds.SB3_AND_SBX),
    "a2c-cartpole": Work("a2c", "CartPole-v1", 8, 5, 1, 1, {"cpu": (2000, 800)}),
}
WORKS["ppo-cartpole-1"] = replace(WORKS["ppo-cartpole"], num_envs=1, rollout_steps=2048, rollouts={"cpu": (10, 5)})
WORKS["ppo-cartpole-128"] = replace(WORKS["ppo-cartpole"], num_envs=128, rollout_steps=32, minibatches=8)
WORKS["ppo-lander"] = replace(WORKS["ppo-cartpole"], env="LunarLander-v3", rollouts={"cpu": (10, 5)})
WORKS["ppo-minigrid"] = replace(WORKS["ppo-lander"], env="benchmarks.minigrid_env:DoorKey-v0")
WORKS["ppo-inventory"] = replace(WORKS["ppo-lander"], env="benchmarks.own_envs:Inventory-v0")
WORKS["ppo-large-maze"] = Work("ppo", "benchmarks.own_envs:LargeMaze-v0", 8, 128, 4, 4, {"cpu": (10, 3)})
WORKS["ppo-walker"] = replace(WORKS["ppo-cartpole"], env="Walker2d-v5", rollouts={"cpu": (10, 5)})


def drl_speed(work: Work, device: str) -> float:
    settings = {
        "device": device,
        "num_envs": work.num_envs,
        "rollout.steps": work.rollout_steps,
        "rollout.epochs": work.epochs,
        "rollout.minibatches": work.minibatches,
        "actor_critic.normalise_advantages": work.recipe == "ppo",
        "actor_critic.normalise_observations": False,
        "rollout.normalise_rewards": False,
        "optimizer.kind": "adam" if work.recipe == "ppo" else "rmsprop-uncentred",
    }
    settings |= {} if speeds.is_atari(work.env) else {"network": "mlp", "model.hidden": [64, 64]}
    timed = work.batch * work.rollouts[device][0]
    return speeds.drl_speed(work.recipe, work.env, settings, work.untimed_steps, timed)


def peer_model(work: Work, device: str, peer: Any, *arguments: Any, **options: Any) -> Any:
    options |= {"n_steps": work.rollout_steps, "device": device}
    if work.recipe == "a2c":
        return peer.A2C(*arguments, **options)
    return peer.PPO(*arguments, n_epochs=work.epochs, batch_size=work.batch // work.minibatches, **options)


def compare(work: Work, device: str) -> str:
    ours = in_new_process(drl_speed, work, device)
    peer = partial(peer_model, work, device), work.env, work.num_envs, work.untimed_steps
    timed = work.batch * work.rollouts[device][1]
    return speeds.ratios(ours, speeds.time_peers(*peer, timed, work.peers))


def pqn_beside_ppo(env: str, untimed: int, timed: int, device: str) -> str:
    """No peer has PQN, so its recipe is timed beside ppo's."""
    each = {
        name: in_new_process(speeds.drl_speed, name, env, {"device": device}, untimed, timed) for name in ("pqn", "ppo")
    }
    return "\n".join(f"{recipe}: {speed:,.0f} steps/s" for recipe, speed in each.items())


PQN_ROWS = {
    "pqn-acrobot": partial(pqn_beside_ppo, "Acrobot-v1", 4096, 40_960),
    "pqn-qbert": partial(pqn_beside_ppo, "QbertNoFrameskip-v4", 4200, 4096),
}
