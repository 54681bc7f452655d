"""The recipe that runs is the one that the user meant, and each setting that they give has an effect."""

from pathlib import Path

import gymnasium as gym
import pytest
from support import as_bytes, saved_loop, train
from torch import nn

import drl
from drl.config.recipes import RECIPES
from drl.envs import find_env
from drl.experiments.idle_settings import IdleSettings
from drl.experiments.request import Request
from drl.nets import Encoder


def resolve(recipe, env="CartPole-v1", **settings):
    return Request(recipe, [{"env": env, **settings}], ()).resolve()


class Maze(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(4)

    def __init__(self, layout=None):
        pass


@pytest.mark.parametrize("name", ["acme/Maze-v0", "Maze-v0", "RobotMaze-v0", "Bicycle-v0", "Atari-v0", "Image-v0"])
def test_a_namesake_does_not_get_another_environments_settings(name, monkeypatch):
    monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Maze))
    assert find_env(name, {"layout": "mine"}).families == find_env(Maze).families == ["discrete"]
    assert resolve("dqn", name).optimizer == resolve("dqn", "FrozenLake-v1").optimizer


def test_every_recipe_file_is_for_some_environment():
    envs = ["drl/Maze-v0", "drl/RobotMaze-v0", "drl/Bicycle-v0", "CartPole-v1", "MountainCar-v0", "Pendulum-v1", "pong"]
    Path("mine.txt").write_text("S.G")
    assert find_env("mine.txt").families == ["maze", "discrete"]
    families = {family for env in envs for family in find_env(env).families}
    assert {path.stem for path in RECIPES.glob("*/*.toml")} - families == {"default", "image", "minigrid", "swimmer"}


@pytest.mark.parametrize(
    "name", ["ppo", "my_PPO2", "myppo", "ppoCartPole", "rainbow.v2", "q_learning", "dqn-fast", "sac", "pong"]
)
def test_a_file_whose_name_misleads_must_say_what_it_runs(name):
    Path(f"{name}.toml").write_text("gamma = 0.9")
    Path("child.toml").write_text(f'extends = "{name}.toml"')
    for recipe in (f"{name}.toml", "child.toml"):
        with pytest.raises(drl.UserError, match=r"does not say what it runs.*extends ="):
            resolve(recipe)
    Path(f"{name}.toml").write_text('algorithm = "ppo"')
    assert resolve("child.toml").algorithm == "ppo"


def test_a_misleading_name_is_refused_when_no_file_beneath_it_says_what_it_runs():
    Path("shared.toml").write_text("gamma = 0.9")
    Path("ppo.toml").write_text('extends = "shared.toml"')
    with pytest.raises(drl.UserError, match=r"ppo.toml is named after ppo.*at the top of shared.toml"):
        resolve("ppo.toml")
    Path("ppo.toml").write_text('extends = "dqn"')
    assert resolve("ppo.toml").algorithm == "dqn"


@pytest.mark.parametrize("name", ["lr0.001", "lr0.01", "dqn", "dqn-pong", "support"])
def test_other_files_keep_their_whole_names(name):
    Path(f"{name}.toml").write_text("gamma = 0.9")
    config = resolve(f"{name}.toml")
    assert (config.recipe, config.algorithm) == (name, "dqn")


def test_a_policy_or_run_given_as_a_recipe_is_explained():
    drl.train("sarsa", "FrozenLake-v1", steps=10, out="run", quiet=True)
    for recipe in ("run/policy.safetensors", "run"):
        with pytest.raises(drl.UserError, match=r"not a recipe.*drl\.resume"):
            resolve(recipe)


class Own(Encoder):
    def __init__(self, spaces):
        super().__init__()
        self.features, self.layer = 3, nn.Linear(4, 3)

    def forward(self, observations):
        return self.layer(observations)


LAYERS = {"model.hidden": [5], "model.layer_norm": True, "model.activation": "tanh", "model.init": "orthogonal"}
CONVOLUTIONS = {"model.channels": [2, 2, 2], "model.conv_norm": True, "model.centre_filters": True}
GRIDS = {"features.tiles": 3, "features.tilings": 2, "features.edges": [[0]] * 4, "features.bounds": [[0, 1]] * 4}
SWITCHED_OFF = {
    "dqn.atoms": 5, "dqn.value_range": [0, 1], "dqn.quantiles": 5, "dqn.kappa": 0.1, "dqn.noisy_std": 0.1,
    "dqn.munchausen_weight": 0.1, "dqn.munchausen_temperature": 1, "replay.priority_exponent": 1,
    "replay.importance_exponent": 1, "goal.every_steps": 7,
}  # fmt: skip
UNUSED = {"actor_critic.clip": 0.01, "actor_critic.initial_std": 3, "actor_critic.shared_encoder": True}


@pytest.mark.parametrize(
    ("recipe", "env", "settings", "idle"),
    [
        ("dqn", "CartPole-v1", {"network": Own}, LAYERS | CONVOLUTIONS | GRIDS | SWITCHED_OFF | {"features.scale": 3}),
        ("pqn", "CartPole-v1", {}, {"machine.precision": "bfloat16"}),
        ("c51", "CartPole-v1", {"optimizer.kind": "sgd"}, {"optimizer.eps": 1, "dqn.loss": "squared"} | CONVOLUTIONS),
        ("a2c", "FrozenLake-v1", {}, LAYERS | UNUSED | {"actor_critic.normalise_observations": True}),
        ("reinforce", "CartPole-v1", {"actor_critic.baseline": False}, UNUSED | {"actor_critic.value_weight": 9}),
    ],
)
def test_settings_with_no_effect_are_refused(recipe, env, settings, idle, monkeypatch):
    with pytest.raises(IdleSettings) as refusal:
        train(env, recipe, set=settings | idle)
    assert (refusal.value.reasons.keys() >= idle.keys(), Path("run").exists()) == (True, False)

    plain = train(env, recipe, set=settings, steps=200)
    monkeypatch.setattr(Request, "idle_settings", lambda *details: {})
    forced = train(env, recipe, set=settings | idle, steps=200, out="forced")
    assert plain.updates > 0
    assert as_bytes(saved_loop(plain)) == as_bytes(saved_loop(forced))


def test_idle_settings_in_a_users_file_are_refused_and_a_runs_own_file_is_not():
    Path("mine.toml").write_text('extends = "q-learning"\nclassic.traces = "accumulating"')
    with pytest.raises(drl.UserError, match=r"classic.traces has no effect without classic.trace_decay"):
        drl.train("mine.toml", "FrozenLake-v1")
    run = train("FrozenLake-v1", steps=20)
    assert drl.train(run.path / "config.toml", out="again", quiet=True).config == run.config
