"""The layout of configs/, and the published settings in it."""

import shutil
import tomllib
from math import inf
from pathlib import Path

import pytest
from support import CONTINUOUS_RECIPES

from drl.config.recipes import RECIPES, descriptions, earlier_releases, read_toml
from drl.config.schema import dotted
from drl.core.errors import UserError
from drl.envs import find_env
from drl.experiments.recipe_chain import read_recipe
from drl.experiments.request import Request

DESCRIPTIONS = descriptions()
FAMILIES = sorted({path.stem for path in RECIPES.glob("*/*.toml")})


def resolve(recipe, env="CartPole-v1", **settings):
    return Request(recipe, [{"env": env, **settings}], ()).resolve()


@pytest.mark.parametrize("recipe", DESCRIPTIONS)
def test_a_recipe_extends_one_level_deep_and_describes_itself(recipe):
    own = {read_toml(path).get("description") for path in (RECIPES / recipe).iterdir()} - {None}
    assert [name for name, description in DESCRIPTIONS.items() if description in own] == [recipe]
    for family in FAMILIES if (RECIPES / recipe / "default.toml").exists() else ["atari"]:
        files = read_recipe(recipe, [family]).built_in
        assert len(files) <= 2
        assert [file["description"] for file in files if "description" in file][-1] in own


COPIED_FOR = {"atari": "PongNoFrameskip-v4", "discrete": "FrozenLake-v1", "default": "Acrobot-v1"}


@pytest.mark.parametrize("family", COPIED_FOR)
def test_a_copy_of_a_built_in_file_is_the_same_recipe(family, monkeypatch):
    sources = {env: find_env(env, {}, None) for env in (COPIED_FOR[family], "Pendulum-v1")}
    monkeypatch.setattr("drl.experiments.request.find_env", lambda env, *_: sources[env])  # an emulator is slow to open
    for path in RECIPES.glob(f"*/{family}.toml"):
        env = "Pendulum-v1" if path.parent.name in CONTINUOUS_RECIPES else COPIED_FOR[family]
        shutil.copy(path, "mine.toml")
        request = Request("mine.toml", [{"env": env}], ())
        config = request.resolve()
        assert (request.idle_settings(config), config.differences(resolve(path.parent.name, env))) == ({}, []), path


def test_an_idle_setting_is_still_refused_if_it_is_typed_or_changed():
    copied = (RECIPES / "dqn/discrete.toml").read_text()
    Path("mine.toml").write_text(copied.replace("hidden = [", "hidden = [3, "))
    for request in (
        Request("mine.toml", [{"env": "FrozenLake-v1"}], ()),
        Request("dqn", [{"env": "FrozenLake-v1", "model": tomllib.loads(copied)["model"]}], ()),
    ):
        assert "model.hidden" in request.idle_settings(request.resolve())


def test_the_released_paths_still_name_their_files():
    by_name = resolve("dqn", "FrozenLake-v1")
    Path("mine.toml").write_text(f'extends = "{(RECIPES / "dqn.discrete.toml").as_posix()}"')
    for recipe in (RECIPES / "dqn.discrete.toml", RECIPES / "dqn/discrete.toml", "mine.toml"):
        config = resolve(recipe)
        assert (config.dqn, config.optimizer) == (by_name.dqn, by_name.optimizer)
        assert config.optimizer != resolve("dqn").optimizer
    for name in earlier_releases().files:
        assert read_recipe(str(RECIPES / name), None).name == name.partition(".")[0]


def test_a_released_path_gives_no_settings_as_the_users():
    """Otherwise a run that was started by that path would be taken for another, once the recipe had improved."""
    request = Request(RECIPES / "dqn.discrete.toml", [{"env": "CartPole-v1"}], ())
    assert request.given("cpu") == {"env"}
    assert request.recipe.base != Request("dqn", [{"env": "CartPole-v1"}], ()).recipe.base
    then = request.resolve(released=True).dqn
    assert (then.target_sync_steps, then.normalise_rewards) == (100, False)


# Periods are in steps, of 4 frames each. A schedule is given by its values at some steps.
EVERY_PAPER = {
    "gamma": 0.99, "clip_rewards": True, "life_loss_ends_episode": True, "max_episode_steps": 108_000 // 4,
    "network": "cnn", "model.channels": [32, 64, 64], "model.hidden": [512], "model.activation": "relu",
    "model.dueling": False, "model.layer_norm": False, "model.conv_norm": False, "model.centre_filters": False,
    "optimizer.kind": "adam", "optimizer.max_gradient_norm": inf,
}  # fmt: skip
Q_LEARNING = EVERY_PAPER | {
    "dqn.batch_size": 32, "dqn.update_every_steps": 4, "replay.capacity": 1_000_000, "replay.prioritised": False,
    "dqn.n_step": 1, "dqn.double": False, "dqn.noisy": False, "dqn.munchausen": False, "dqn.head": "scalar",
    "dqn.target_mix": 1, "dqn.advantage_weight": 0, "dqn.explore_hold_steps": 1, "eval.epsilon": 0.001,
}  # fmt: skip
DOPAMINE = Q_LEARNING | {
    "dqn.warmup_steps": 80_000 // 4, "dqn.target_sync_steps": 32_000 // 4, "optimizer.eps": 0.01 / 32,
    "dqn.epsilon": {0: 1, 20_000: 1, 145_000: 0.505, 270_000: 0.01, 10**7: 0.01},
}  # fmt: skip
POLICY_GRADIENT = EVERY_PAPER | {
    "steps": 10**7, "model.init": "orthogonal", "actor_critic.shared_encoder": True, "optimizer.eps": 1e-5,
    "actor_critic.entropy_weight": 0.01, "optimizer.max_gradient_norm": 0.5, "rollout.normalise_rewards": False,
    "eval.sample": True,
}  # fmt: skip
PUBLISHED = {
    "dqn": Q_LEARNING | {  # CleanRL's dqn_atari.py
        "steps": 10**7, "optimizer.learning_rate": 1e-4, "optimizer.eps": 1e-8, "dqn.warmup_steps": 80_000,
        "dqn.target_sync_steps": 1000, "dqn.loss": "squared", "dqn.epsilon": {0: 1, 500_000: 0.505, 10**6: 0.01},
    },
    "dqn-nature": Q_LEARNING | {  # Mnih et al. (2015)
        "steps": 50_000_000, "optimizer.kind": "rmsprop", "optimizer.learning_rate": 2.5e-4,
        "optimizer.eps": 0.01 / 32**2, "dqn.warmup_steps": 50_000, "dqn.target_sync_steps": 10_000, "dqn.loss": "huber",
        "dqn.epsilon": {50_000: 1, 550_000: 0.55, 1_050_000: 0.1, 10**7: 0.1}, "eval.epsilon": 0.05,
    },
    "c51": DOPAMINE | {"dqn.head": "categorical", "dqn.atoms": 51, "optimizer.learning_rate": 2.5e-4},
    "qr-dqn": DOPAMINE | {
        "dqn.head": "quantile", "dqn.quantiles": 200, "dqn.kappa": 1, "optimizer.learning_rate": 5e-5,
    },
    "iqn": DOPAMINE | {
        "dqn.head": "implicit", "dqn.quantiles": 64, "dqn.kappa": 1, "dqn.n_step": 3, "optimizer.learning_rate": 5e-5,
    },
    "rainbow": DOPAMINE | {  # Hessel et al. (2018)
        "dqn.head": "categorical", "dqn.atoms": 51, "dqn.n_step": 3, "dqn.double": True, "model.dueling": True,
        "dqn.noisy": True, "dqn.noisy_std": 0.5, "dqn.epsilon": 0, "optimizer.learning_rate": 6.25e-5,
        "optimizer.eps": 1.5e-4, "replay.prioritised": True, "replay.priority_exponent": 0.5,
        "replay.importance_exponent": {0: 0.4, 10**7: 1},
    },
    "drq": Q_LEARNING | {  # Dopamine's Atari-100k configs
        "steps": 100_000, "num_envs": 1, "replay.capacity": 100_000, "model.dueling": True, "dqn.double": True,
        "dqn.n_step": 10, "dqn.update_every_steps": 1, "dqn.warmup_steps": 1600, "dqn.target_sync_steps": 1,
        "optimizer.learning_rate": 1e-4, "optimizer.eps": 1.5e-4, "dqn.epsilon": {1600: 1, 4100: 0.505, 6600: 0.01},
        "drq.shift_pixels": 4, "drq.intensity": 0.05,
    },
    "ppo": POLICY_GRADIENT | {  # CleanRL's ppo_atari.py
        "num_envs": 8, "rollout.steps": 128, "rollout.epochs": 4, "rollout.minibatches": 4, "rollout.trace_decay": 0.95,
        "actor_critic.loss": "clipped", "actor_critic.clip": 0.1, "actor_critic.value_weight": 0.5,
        "actor_critic.normalise_advantages": True,
        "optimizer.learning_rate": {0: 2.5e-4, 5_000_000: 1.25e-4 + 1.25e-7, 10**7: 2.5e-7},  # it may not reach zero
    },
    "a2c": POLICY_GRADIENT | {  # Stable-Baselines3's zoo
        "num_envs": 16, "rollout.steps": 5, "rollout.epochs": 1, "rollout.minibatches": 1, "rollout.trace_decay": 1,
        "actor_critic.loss": "policy-gradient", "actor_critic.value_weight": 0.25,
        "actor_critic.normalise_advantages": False, "optimizer.kind": "rmsprop-uncentred",
        "optimizer.learning_rate": 7e-4,
    },
    "pqn": EVERY_PAPER | {  # Gallici et al. (2025)
        "num_envs": 128, "rollout.steps": 32, "rollout.epochs": 2, "rollout.minibatches": 32, "pqn.loss": "squared",
        "rollout.trace_decay": 0.65, "optimizer.kind": "radam", "optimizer.learning_rate": 2.5e-4,
        "optimizer.max_gradient_norm": 10, "model.layer_norm": True, "model.conv_norm": True,
        "rollout.normalise_rewards": False, "pqn.epsilon": {0: 1, 500_000: 0.5005, 10**6: 0.001},
    },
}  # fmt: skip


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_an_atari_recipe_has_its_published_settings(recipe):
    assert "extends" not in read_toml(RECIPES / recipe / "atari.toml")
    request = Request(recipe, [{"env": "BreakoutNoFrameskip-v4"}], ())
    config = request.resolve()
    for sized_for in ("cpu", "cuda"):
        config = request.resolve(sized_like=config.model_copy(update={"sized_for": sized_for}))
        settings = dotted(config.model_dump())
        assert config.sized_for == sized_for
        for key, published in PUBLISHED[recipe].items():
            if isinstance(published, dict):
                section, name = key.split(".")
                schedule = config.schedule(getattr(getattr(config, section), name))
                assert {step: schedule(step) for step in published} == pytest.approx(published), key
            else:
                assert settings[key] == published, key
    if PUBLISHED[recipe].get("dqn.head") == "categorical":
        atoms = config.initial_network(request.source.spaces).returns.support
        assert (len(atoms), atoms[0], atoms[-1]) == (51, -10, 10)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("total_timesteps", "steps"), ("callbacks", "callback"), ("buffer_size", "replay.capacity")]
)
def test_another_librarys_name_for_a_setting_leads_to_ours(theirs, ours):
    with pytest.raises(UserError, match=f"Did you mean {ours}\\?"):
        resolve("dqn", **{theirs: 1})
