import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CONTINUOUS_RECIPES, ROLLOUT_RECIPES, ROOT

import drl
from drl.algorithms.registry import BUILT_IN, known_keys, validate
from drl.config.overrides import from_assignments
from drl.config.recipes import descriptions
from drl.config.types import Piecewise, Ramp
from drl.experiments.request import Request
from drl.runtime import machine


def resolve(*assignments, recipe="dqn", env="CartPole-v1"):
    changes = [{"env": env} if env else {}, {"device": "cpu"}, *from_assignments(assignments)]
    return Request(recipe, changes, ()).resolve()


@pytest.mark.parametrize("text", ["1000000", "1_000_000", "1,000,000", "1e6", "1E+6", "1M", "1m", "1000k", "0.001B"])
def test_counts_may_be_typed_in_many_ways(text):
    Path("mine.toml").write_text(f'steps = "{text}"')
    assert resolve(f"steps={text}").steps == resolve(recipe="mine.toml").steps == 1_000_000


@pytest.mark.parametrize("text", ["1e-4", "0.0001", "1E-4", '"1e-4"', '".0001"'])
def test_numbers_parse_alike_in_files_and_flags(text):
    Path("mine.toml").write_text(f"[optimizer]\nlearning_rate = {text}")
    from_flag = resolve(f"optimizer.learning_rate={text.strip(chr(34))}")
    assert from_flag.optimizer == resolve(recipe="mine.toml").optimizer
    assert from_flag.optimizer.learning_rate == 1e-4


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("dqn.bach_size=8", "Did you mean dqn.batch_size"),
        ("batch_size=8", "Did you mean dqn.batch_size"),
        ("lr=0.1", "Did you mean optimizer.learning_rate"),
        ("optimiser.kind=sgd", "Did you mean optimizer"),
        ("dqn.epsilon.ends=0.1", "Did you mean dqn.epsilon.end"),
        ("steps=1.5", "steps cannot be 1.5"),
        ("steps=lots", "whole number"),
        ("steps=true", "should be a number"),
        ("steps=0", "steps cannot be"),
        ("steps='1.000'", "decimals or thousands"),
        ("steps=1e99", "steps cannot be"),
        ("seed=-1", "seed cannot be"),
        ("gamma=1.1", "gamma cannot be 1.1"),
        ("gamma=nan", "gamma cannot be nan"),
        ("num_envs=0", "num_envs cannot be"),
        ("num_envs=1M", "num_envs cannot be"),
        ("max_episode_steps=0", "max_episode_steps must be"),
        ("network=resnet", "'tabular', 'linear', 'mlp', 'cnn', 'impala', or your own"),
        ("model.spectral_norm=true", "for network='impala'"),
        ("dqn.value_range=[3, 1]", "lowest return and then the highest"),
        ("eval.sample=true", "for policy gradients"),
        ("rollout.steps=8", "does not apply here, to dqn"),
        ("device=tpu", "auto, cpu, cuda, a numbered GPU such as cuda:1, or mps"),
        ("dqn=3", "it is a section"),
        ("dqn.epsilon=2", "between 0 and 1"),
        ("dqn.epsilon.over=soon", "dqn.epsilon.over cannot be"),
        ("optimizer.learning_rate.end=0", "must end above 0"),
        ("envs.groups=9", "more than num_envs"),
        ("env_options.colour=red", "does not accept"),
        ("protocol=classic", "The id chooses"),
        ("env=CartPol-v1", "Did you mean CartPole-v1"),
        ("env=brekout", "Did you mean breakout"),
        ("env=blackjack", "Blackjack-v1 or ALE/Blackjack-v5"),
        ("env=no_such_module:Env-v0", "Cannot import"),
        ("steps", "section.key=value"),
    ],
)
def test_mistakes_name_their_cause(assignment, message):
    with pytest.raises(drl.UserError, match=message):
        resolve(assignment)


def test_a_function_as_a_learning_rate_is_told_the_form_of_a_schedule():
    with pytest.raises(drl.UserError, match=r"optimizer\.learning_rate cannot be a function.*'start'"):
        drl.train("ppo", "CartPole-v1", optimizer={"learning_rate": lambda remaining: 1e-3 * remaining})


def test_schedules_can_be_changed_in_part_or_in_kind():
    assert resolve("dqn.epsilon.end=0.2").dqn.epsilon == Ramp(start=1, end=0.2, over="20%")
    assert resolve("dqn.epsilon.kind=exponential", "dqn.epsilon.over=5k").dqn.epsilon.over == 5000
    assert resolve("dqn.epsilon=0.1").dqn.epsilon == 0.1
    assert resolve('dqn.epsilon.points=[[0, 1], ["1k", 0]]').dqn.epsilon == Piecewise(points=[(0, 1), (1000, 0)])


def test_flags_carry_lists_and_booleans():
    config = resolve("model.hidden=8,4", "env_options.is_slippery=False", env="FrozenLake-v1")
    assert (config.model.hidden, config.env_options) == ([8, 4], {"is_slippery": False})


@pytest.mark.parametrize(
    ("env", "network", "capacity"),
    [("pong", "cnn", 10**6), ("CartPole-v1", "mlp", 10**5), ("FrozenLake-v1", "linear", 10**5)],
)
def test_a_name_picks_the_file_that_suits_the_env(env, network, capacity):
    config = resolve(env=env)
    assert (config.network, config.replay.capacity) == (network, capacity)


@pytest.mark.parametrize("recipe", descriptions())
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_recipe_resolves_and_survives_a_round_trip(recipe, device):
    env = "PongNoFrameskip-v4" if recipe in ("dqn", "dqn-nature", "drq", "pong") else "MountainCar-v0"
    env = "Pendulum-v1" if recipe in CONTINUOUS_RECIPES else env
    config = resolve(f"sized_for={device}", recipe=recipe, env=env)
    Path("config.toml").write_text(config.to_toml())
    assert resolve(recipe="config.toml", env=None) == config == validate(config.model_dump())


@pytest.mark.parametrize("env", ["pong", "drl/RobotMaze-v0", "picture"])
def test_every_deep_recipe_suits_every_family_of_environment(env):
    picture = ["env=drl/Maze-v0", "env_options.observation=picture"] if env == "picture" else []
    for recipe in (*ROLLOUT_RECIPES, "c51", "qr-dqn", "iqn", "rainbow", "dqn-fast"):
        config = resolve(*picture, recipe=recipe, env=env)
        assert config.convolves == (env != "drl/RobotMaze-v0")
        assert config.eval.sample == (env == "pong" and recipe in ("reinforce", "a2c", "a3c", "ppo"))


def test_a_run_keeps_its_sizes_on_another_device(monkeypatch):
    on_cpu = resolve(recipe="pong", env=None)
    monkeypatch.setattr(machine, "has_device", lambda name: True)
    request = Request("pong", [], ())
    assert (request.resolve().num_envs, request.resolve().envs.groups) == (64, 2)
    assert request.resolve(continued=on_cpu).differences(on_cpu) == []
    assert Request("dqn", [{"env": "CartPole-v1"}], ()).resolve().sized_for == "cpu"


def test_a_users_file_extends_another_and_may_come_from_windows():
    Path("recipes").mkdir()
    Path("recipes/base.toml").write_text('extends = "dqn-nature"\nenv = "qbert"\nseed = 3\n[cpu]\nnum_envs = 2')
    Path("recipes/mine.toml").write_bytes(b'\xef\xbb\xbfextends = "base.toml"\r\n\r\nseed = 4  \r\n')
    config = resolve(recipe="recipes/mine.toml", env=None)
    assert (config.recipe, config.env, config.seed, config.num_envs) == ("mine", "ALE/Qbert-v5", 4, 2)
    assert config.optimizer.kind == "rmsprop"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"seed = 1\nsteps = 1M", "line 2.*quotes"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b'extends = "mine.toml"', "extends itself"),
        (b'extends = "gone.toml"', "Cannot read"),
        (b'extends = "dqm"', "Did you mean dqn"),
        (b'extends = "pong"', "atari environments only"),
        (b"#" * 17_000_000, "too large"),
    ],
    ids=range(7),
)
def test_bad_files_name_their_cause(contents, message):
    Path("mine.toml").write_bytes(contents)
    with pytest.raises(drl.UserError, match=message):
        resolve(recipe="mine.toml")


ANYTHING = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.sampled_from(["1k", "10%", "auto", "cpu"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["start", "end", "points"]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("recipe", ["rainbow", "a3c", "pqn", "sarsa"])
@given(data=st.data())
def test_any_value_of_any_setting_is_refused_plainly_or_survives_a_round_trip(recipe, data):
    key = data.draw(st.sampled_from(known_keys(type(resolve(recipe=recipe)))))
    try:
        changes = [{"env": "CartPole-v1"}, *from_assignments({key: data.draw(ANYTHING)})]
        config = Request(recipe, changes, ()).resolve()
    except drl.UserError as error:
        assert len(str(error)) < 1000
    else:
        assert validate(tomllib.loads(config.to_toml())) == config


def test_every_setting_is_documented():
    manual = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert [key for family in BUILT_IN.values() for key in known_keys(family) if f"`{key}`" not in manual] == []
