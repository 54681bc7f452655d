"""Atari's variants, its settings for learning, and games inside a user's wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from support import assert_same_state, curve, saved_loop, train
from test_conventions import RECIPES, Signs, showing, stepping
from test_conventions import train as train_any
from toy_envs import FakeAle

import drl
from drl.envs import AtariVector, find_env
from drl.envs.ale import atari
from drl.experiments.request import Request


@pytest.fixture
def fake_atari(monkeypatch):
    monkeypatch.setattr(atari, "AtariVectorEnv", FakeAle)


def stored(run):
    return saved_loop(run)["replay"]["blocks"]["0"].read()


def test_emulators_stepped_from_python_play_as_ales_vector_env_does(monkeypatch):
    native = AtariVector("breakout", 1, mode=0, difficulty=0, max_episode_steps=145, life_loss_ends_episode=True)
    monkeypatch.setattr(atari, "_unusual_variant", lambda game, **asked: True)
    ours = AtariVector("breakout", 1, max_episode_steps=145, life_loss_ends_episode=True)
    assert (native.is_native, ours.is_native) == (True, False)
    actions = np.random.default_rng(0).integers(4, size=(330, 1))
    expected, played = ([envs.reset([5]), *map(envs.step, actions)] for envs in (native, ours))
    assert {"reward", "life_lost", "terminated", "truncated"} <= {
        name for step in played for name, field in step._asdict().items() if field.any()
    }
    for theirs, step in zip(expected, played, strict=True):
        assert all(map(np.array_equal, theirs, step))


def test_a_variant_is_the_one_that_gymnasium_makes():
    options = {"mode": 3, "difficulty": 1, "obs_type": "ram", "repeat_action_probability": 0.0}
    ours, theirs = drl.make_env("freeway", **options), gym.make("ALE/Freeway-v5", **options)
    assert ours.observation_space == theirs.observation_space
    assert np.array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for action in [1, 1, 2, 0] * 10:
        assert np.array_equal(ours.step(action)[0], theirs.step(action)[0])


def test_stacked_ram_of_a_variant_trains_and_resumes():
    options = {"obs_type": "ram", "frame_stack": 2, "difficulty": 1}
    settings = {"num_envs": 1, "max_episode_steps": 70, "horizon_steps": 120, "set": {"eval.episodes": 1}}
    train("pong", steps=60, env_options=options, **settings)
    run = drl.resume("run", steps=120, quiet=True)
    assert_same_state(run, train("pong", steps=120, env_options=options, out="whole", **settings))
    assert (run.config.network, stored(run)["frames"].shape[1:], drl.load(run).spaces.shape) == ("mlp", (128,), (256,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": 9}, r"mode of pong must be one of \[0, 1\]"),
        ({"obs_type": "rgb"}, "obs_type cannot be 'rgb'"),
        ({"frame_stack": 0}, "frame_stack cannot be 0"),
        ({"repeat_action_probability": 2}, "probability cannot be 2"),
        ({"clip_rewards": False}, "settings of their own"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(drl.UserError, match=message):
        find_env("pong", options)


@pytest.mark.usefixtures("fake_atari")
@pytest.mark.parametrize(("env", "lives"), [("BreakoutNoFrameskip-v4", False), ("breakout", True)])
def test_clipping_and_lives_are_settings_that_leave_the_score_alone(env, lives):
    settings = {"clip_rewards": False, "life_loss_ends_episode": lives, "env_options": {"frame_stack": 2}}
    run = train(env, steps=100, num_envs=1, set={"eval.epsilon": 1}, **settings)
    games = [score for _, score in curve(run, "episode/return")]
    assert {run.score, *games} == {105}
    assert set(stored(run)["reward"]) == {0, 7}
    assert stored(run)["terminal"].sum() // len(games) == (3 if lives else 1)
    assert drl.load(run).spaces.shape == (2, 84, 84)
    assert "protocol, frame_stack=2)" in str(drl.evaluate(run, episodes=1, epsilon=1))


def test_unclipped_rewards_are_scaled_for_rollout_agents(fake_atari):
    assert Request("ppo", [{"env": "pong", "clip_rewards": False}], ()).resolve().rollout.normalise_rewards


@pytest.mark.parametrize("recipe", RECIPES)
def test_rewards_can_be_clipped_in_any_environment(recipe):
    clipped = train_any(stepping(1, 50.0), recipe, clip_rewards=True)
    small = train_any(stepping(1, 1.0), recipe, out="small")
    assert (clipped.score, small.score) == (250, 5)
    assert drl.load(clipped).value([1, 1]) == drl.load(small).value([1, 1])
    with pytest.raises(drl.UserError, match="for deep agents on Atari"):
        train_any(Signs, recipe, life_loss_ends_episode=True, out="lives")


def test_a_cube_can_have_its_channels_first():
    board = np.random.default_rng(0).random((3, 3, 3), np.float32)
    cube = showing(gym.spaces.Box(0, 1, board.shape), board)
    run = train(cube, steps=8, features={"channels": "first"})
    assert np.array_equal(stored(drl.resume(run, cube, steps=16, quiet=True))["frames"][-1], board)
    assert np.array_equal(drl.load(run).spaces.encode(board), board)


@pytest.mark.usefixtures("fake_atari")
@pytest.mark.parametrize("name", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_a_wrapper_that_does_nothing_changes_nothing(name):
    def wrapped():
        return gym.Wrapper(drl.make_env(name))

    for recipe in ("dqn", "ppo"):
        bare, ours = (Request(recipe, [{"env": env}], ()).resolve().model_dump() for env in (name, wrapped))
        assert ours | {"env": name} == bare
    bare, ours = (
        train(env, steps=90, num_envs=2, out=str(i), set={"eval.epsilon": 1}) for i, env in enumerate([name, wrapped])
    )
    for column in ("frames", "reward", "terminal"):
        assert np.array_equal(stored(bare)[column], stored(ours)[column])


@pytest.mark.usefixtures("fake_atari")
def test_stacks_that_a_wrapper_alters_are_stored_whole():
    def altered(alter):
        return lambda: wrappers.TransformObservation(drl.make_env("pong", max_episode_steps=60), alter, None)

    assert find_env(altered(lambda stack: stack[::-1])).stack == 1

    class Late(gym.ObservationWrapper):
        def observation(self, stack):
            self.unwrapped.calls = getattr(self.unwrapped, "calls", 0) + 1
            return stack[::-1] if self.unwrapped.calls > 50 else stack

    def late():
        return Late(drl.make_env("pong", max_episode_steps=60))

    with pytest.raises(drl.UserError, match=r"envs\.share_frames=false"):
        train(late, steps=90, num_envs=1)
    assert stored(train(late, steps=90, num_envs=1, out="whole", envs={"share_frames": False}))["frames"].shape[1] == 4


def test_a_game_from_gymnasium_gets_ataris_recipe_and_no_protocols_name():
    class EpisodicLifeEnv(gym.Wrapper):
        pass

    request = Request("dqn", [{"env": lambda: EpisodicLifeEnv(gym.make("ALE/Pong-v5", obs_type="ram"))}], ())
    config = request.resolve()
    assert (config.protocol, config.clip_rewards, config.eval.epsilon) == ("custom", True, 0.001)
    with pytest.raises(drl.UserError, match="life_loss_ends_episode=true"):
        request.source.require_trainable()
