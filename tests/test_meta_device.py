"""Whole runs under a GPU's rules, on the meta device: training, evaluating, saving, resuming and loading."""

import pytest
import torch
from meta_gpu import MetaGpu
from support import CONTINUOUS_RECIPES
from toy_envs import FakeAle

import drl
from drl.algorithms import DeepAlgorithm, DQNAlgorithm
from drl.algorithms.registry import BUILT_IN
from drl.config.overrides import merge
from drl.config.recipes import descriptions
from drl.envs.ale import atari
from drl.experiments.recipe_chain import read_recipe
from drl.ops import value_losses

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


def family(recipe):
    return BUILT_IN[merge(*read_recipe(recipe, None).built_in).get("algorithm", "dqn")]


# A3C is always on the CPU.
DEEP_RECIPES = [recipe for recipe in descriptions() if issubclass(family(recipe), DeepAlgorithm) and recipe != "a3c"]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(atari, "AtariVectorEnv", FakeAle)
    (gpu := MetaGpu()).install(monkeypatch)
    return gpu


def train_and_resume(gpu, recipe, env, settings=()):
    small = {"eval.episodes": 1, "envs.groups": 2, "num_envs": 2, "max_episode_steps": 3}
    small |= {} if env == "FrozenLake-v1" else {"model.hidden": [16]}
    if issubclass(family(recipe), DQNAlgorithm):
        small |= {"dqn.warmup_steps": 30, "replay.capacity": 100, "dqn.batch_size": 4}
        small |= {"dqn.update_every_steps": 2, "dqn.target_sync_steps": 8}
    elif recipe in CONTINUOUS_RECIPES:
        small |= {f"{recipe}.warmup_steps": 30, f"{recipe}.batch_size": 4, f"{recipe}.update_every_steps": 1}
    else:
        small |= {"rollout.steps": 4, "rollout.epochs": 1, "rollout.minibatches": 1, "rollout.wait_steps": 0}
        small |= {"actor_critic.baseline": True} if recipe == "reinforce" else {}
    with gpu:
        for steps in (42, 44):
            options = {"steps": steps, "horizon_steps": 44, "sized_for": "cuda", "out": "run", "quiet": True}
            run = drl.train(recipe, env, set=small | dict(settings), **options)
    assert run.updates > 4  # so the update was captured
    assert gpu.replays > 20
    assert drl.load(run).device.type == "cpu"


@pytest.mark.parametrize("recipe", DEEP_RECIPES)
def test_every_deep_recipe(gpu, recipe):
    train_and_resume(gpu, recipe, "Pendulum-v1" if recipe in CONTINUOUS_RECIPES else "PongNoFrameskip-v4")


@pytest.mark.parametrize(
    ("recipe", "env", "settings"),
    [
        ("rainbow", "pong", {"machine.replay": "host"}),
        ("dqn", "pong", {"network": "impala", "model.spectral_norm": True, "model.pool": 2, "optimizer.kind": "radam"}),
        ("dqn", "FrozenLake-v1", {"optimizer.kind": "sgd"}),
        ("ppo", "Pendulum-v1", {}),
        ("ppo", "Pendulum-v1", {"model.recurrent": "lstm"}),
        ("pqn", "pong", {"model.recurrent": "gru"}),
    ],
)
def test_other_networks_and_spaces(gpu, recipe, env, settings):
    train_and_resume(gpu, recipe, env, settings)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda losses: losses * torch.ones(len(losses)), "mixes devices"),
        (lambda losses: losses * losses.sum().item(), "cannot be captured"),
        (lambda losses: losses.double().float(), "float64"),
    ],
)
def test_the_meta_device_catches_planted_mistakes(gpu, mistake, message):
    def faulty(prediction, target):
        return mistake(value_losses.squared_loss(prediction, target))

    faulty.capturable = True
    with pytest.raises(AssertionError, match=message):
        train_and_resume(gpu, "dqn", "FrozenLake-v1", {"dqn.loss": faulty})
