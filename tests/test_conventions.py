"""Environments that follow other libraries' conventions, or that break Gymnasium's."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from support import curve
from support import train as train_deep

import drl
from drl.envs import Spaces, find_env
from drl.policies.deployed import Deployed
from drl.policies.recording import _rgb_bytes

RECIPES = ["dqn", "ppo", "sarsa"]


def train(env, recipe="dqn", steps=120, set=None, **settings):
    if recipe != "sarsa":
        return train_deep(env, recipe, set, steps=steps, **settings)
    chosen = {"features.kind": "raw", "eval.episodes": 3, "log.episode_gap_steps": 0} | (set or {})
    return drl.train(recipe, env, steps=steps, set=chosen, **{"out": "run", "quiet": True} | settings)


class Signs(gym.Env):
    """Five steps, each of which pays 1 for naming the sign of the first number."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def look(self):
        self.numbers = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.numbers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.look(), {}

    def step(self, action):
        reward, self.left = float(action == (self.numbers[0] > 0)), self.left - 1
        return self.look(), reward, self.left == 0, False, {}


class Masked(Signs):
    """The action that pays is never legal."""

    def step(self, action):
        assert self.legal()[action]
        return super().step(action)

    def legal(self):
        assert self.left, "asked about a finished game"
        return np.arange(2) != (self.numbers[0] > 0)


class MaskMethod(Masked):
    action_masks = Masked.legal


class MaskInObservation(Masked):
    observation_space = spaces.Dict(seen=Signs.observation_space, action_mask=spaces.MultiBinary(2))

    def look(self):
        return {"seen": super().look(), "action_mask": np.int8(self.legal() if self.left else [0, 0])}


@pytest.mark.parametrize("recipe", [*RECIPES, "pqn"])
@pytest.mark.parametrize(
    "env",
    [lambda: gym.Wrapper(MaskMethod()), MaskInObservation, lambda: wrappers.FlattenObservation(MaskInObservation())],
    ids=["method", "key", "flattened"],
)
def test_every_kind_of_mask_is_honoured(env, recipe):
    run = train(env, recipe, set={"eval.epsilon": 0.5})
    assert {run.score} == {score for _, score in curve(run, "episode/return")} == {0}


def test_a_mask_in_the_observation_is_honoured_in_acting_and_export():
    policy = drl.load(train(MaskInObservation))
    masks, seen = np.eye(2, dtype=np.int8), np.zeros((2, 2), np.float32)
    assert [policy.act({"seen": seen[0], "action_mask": mask}) for mask in masks] == [0, 1]
    parts = [torch.from_numpy({"seen": seen, "action_mask": masks}[key]) for key in policy.spaces.observation]
    assert Deployed(policy)(parts, None, torch.ones(1, 2, dtype=torch.bool))["action"].tolist() == [0, 1]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("limit", [3, 9], ids=["cut", "whole"])
def test_a_recorded_score_is_the_score(recipe, limit):
    def shaped():
        real = wrappers.RecordEpisodeStatistics(wrappers.TransformReward(Signs(), lambda _: -1.0))
        return wrappers.NormalizeReward(wrappers.TransformReward(real, lambda reward: reward + 100))

    run = train(shaped, recipe, max_episode_steps=limit)
    assert {run.score} == {score for _, score in curve(run, "episode/return")} == {-min(limit, 5)}


class Centred(gym.ObservationWrapper):
    def __init__(self, env, rate):
        super().__init__(env)
        self.rate, self.centre = rate, 0.0

    def observation(self, observation):
        self.centre += self.rate * (observation - self.centre)
        return observation - self.centre


class TakesTurns(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.calls = 0

    def observation(self, observation):
        self.calls += 1
        return observation * (-1) ** self.calls


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (wrappers.NormalizeObservation, "NormalizeObservation.*actor_critic.normalise_observations"),
        (wrappers.NormalizeReward, "NormalizeReward.*normalise_rewards"),
        (lambda env: Centred(env, 0.01), "Centred.*actor_critic.normalise_observations"),
    ],
)
def test_wrappers_that_learn_statistics_are_refused(wrap, message):
    with pytest.raises(drl.UserError, match=message):
        train(lambda: wrap(Signs()), "ppo")
    assert not Path("run").exists()


def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


class ShowsLastAction(gym.ObservationWrapper):
    """Its reset does not clear that."""

    def __init__(self, env):
        super().__init__(env)
        self.last_action = 0

    def observation(self, observation):
        return np.float32([observation[0], self.last_action])

    def step(self, action):
        self.last_action = action
        return super().step(action)


@pytest.mark.parametrize("wrap", [frozen, lambda env: Centred(env, 0), TakesTurns, ShowsLastAction])
def test_wrappers_that_learn_nothing_are_accepted(wrap):
    assert train(lambda: wrap(Signs()), steps=8).steps >= 8


def altered(**methods):
    return type("Altered", (Signs,), methods)


def stepping(index, value):
    return altered(
        step=lambda self, action: tuple(value if i == index else x for i, x in enumerate(Signs.step(self, 0)))
    )


def showing(space, observation):
    return altered(observation_space=space, look=lambda self: (Signs.look(self), observation)[1])


BYTES, PAIR = spaces.Box(0, 255, (2,), np.uint8), spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Box(0, 1, (2,)))
MISFITS = [
    (BYTES, np.array([0.5, 1]), "whole numbers from 0 to 255"),
    (BYTES, [-1, 300], "whole numbers from 0 to 255"),
    (spaces.MultiDiscrete([2, 2]), [2, 0], r"MultiDiscrete\(\[2 2\]\), but got \[2, 0\]"),
    (spaces.MultiDiscrete([2, 2]), [0, -1], "MultiDiscrete"),
    (spaces.MultiBinary(2), [0, 2], "MultiBinary"),
    (spaces.Tuple([spaces.Discrete(2)] * 2), (0, -1), r"observation\[1\] in Discrete\(2\)"),
    (PAIR, {"a": [0, 0]}, r"observation\['b'\], but the observation lacks it"),
    (PAIR, {"a": [0], "b": [0, 0, 0]}, r"observation\['a'\] of shape \(2,\)"),
    (Signs.observation_space, "text", "but got 'text'"),
]
MISTAKES = [
    (altered(step=lambda self, action: (self.look(), 0.0, False, {})), "Altered.step must return .* 4 values"),
    (altered(reset=lambda self, **_: self.look()), r"Altered.reset must return \(observation, info\)"),
    (altered(reset=lambda self: (self.look(), {})), "Altered.reset must take seed and options"),
    (stepping(4, None), "its info was None"),
    (stepping(2, {"__all__": False}), "True or False as terminated, not {"),
    (stepping(3, np.zeros(2, bool)), "True or False as truncated, not array"),
    (altered(action_space=property()), "Altered has no action_space"),
    (stepping(1, None), "reward must be one number.* None"),
    (stepping(1, np.ones(2)), "reward must be one number.* array"),
    (stepping(4, {"action_mask": np.array([0, -np.inf])}), "mask holds True or 1"),
    (stepping(4, {"action_mask": [0, 2]}), "mask holds True or 1"),
    *((showing(space, observation), message) for space, observation, message in MISFITS[::2]),
]


@pytest.mark.parametrize("recipe", ["dqn", "sarsa"])
@pytest.mark.parametrize(("env", "message"), MISTAKES)
def test_a_mistake_in_an_environment_is_named(env, message, recipe, monkeypatch):
    monkeypatch.setitem(gym.registry, "Altered-v0", gym.envs.registration.EnvSpec("Altered-v0", env))
    with pytest.raises(drl.UserError, match=message):
        train(
            "Altered-v0" if recipe == "dqn" else env,
            recipe,
            set={"features.kind": "auto"} if "Multi" in message else {},
        )


@pytest.mark.parametrize(("space", "observation", "message"), MISFITS)
def test_an_observation_that_does_not_fit_is_refused(space, observation, message):
    with pytest.raises(drl.UserError, match=message):
        Spaces(space, spaces.Discrete(2)).encode(observation)


def test_parts_are_flattened_as_gymnasium_flattens_them():
    grid = spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[-1, 0], [5, 2]])
    space = spaces.Dict(z=spaces.Tuple([spaces.Discrete(3, start=-1), grid]), b=BYTES, m=spaces.MultiBinary([2, 2]))
    space.seed(0)
    for observation in (space.sample() for _ in range(20)):
        assert np.array_equal(Spaces(space, spaces.Discrete(2)).encode(observation), spaces.flatten(space, observation))


def test_act_refuses_a_nan():
    policy = drl.load(train(Signs, steps=8))
    for call in (policy.act, policy.value, policy.q_values):
        with pytest.raises(drl.UserError, match="NaN"):
            call([np.nan, 0])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_reward_may_be_an_array_of_one(recipe):
    assert train(stepping(1, np.array([2.0])), recipe).score == 10


@pytest.mark.parametrize("recipe", RECIPES)
def test_environments_may_share_one_array(recipe):
    shared = np.zeros(2, np.float32)
    sharing = altered(look=lambda self: (np.copyto(shared, Signs.look(self)), shared)[1])
    policy = drl.load(train(Signs, recipe, steps=300))
    assert drl.evaluate(policy, sharing, episodes=9).returns == drl.evaluate(policy, Signs, episodes=9).returns


@pytest.mark.parametrize(
    ("shape", "planes_axis"),
    [
        ((10, 10, 4), 2),
        ((8, 8, 119), 2),
        ((19, 8, 8), 0),
        ((4, 84, 84), 0),
        ((9, 9, 9), 2),
        ((3, 6, 7), 0),
        ((6, 7, 3), 2),
    ],
)
def test_the_two_equal_sides_are_the_picture(shape, planes_axis):
    board = np.random.default_rng(0).random(shape, np.float32)
    read = Spaces(spaces.Box(0, 1, shape), spaces.Discrete(2))
    for same in (read, Spaces.from_json(read.to_json())):
        assert np.array_equal(same.encode(board), np.moveaxis(board, planes_axis, 0))


def test_older_policies_read_a_board_as_they_were_trained_to():
    board = showing(spaces.Box(0, 1, (5, 5, 7)), np.zeros((5, 5, 7), np.float32))
    source = find_env(board)
    older = Spaces.from_json({key: part for key, part in source.spaces.to_json().items() if key != "channels_last"})
    assert (older.shape, source.spaces.shape, older.matches(source.spaces)) == ((5, 5, 7), (7, 5, 5), True)


class Camera(Signs):
    """Like highway-env, it draws nothing under SDL's dummy driver."""

    metadata, render_mode, drivers = {"render_modes": ["rgb_array"]}, "rgb_array", set()

    def render(self):
        self.drivers.add(os.environ.get("SDL_VIDEODRIVER"))
        return np.full((8, 8, 3), 0.5)


def test_filming_changes_no_setting_of_the_process(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    train(Camera, steps=8, set={"eval.clip_steps": 2})
    assert Camera.drivers <= {"offscreen", None}
    assert Camera.drivers
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "frame",
    [
        np.full((2, 2, 3), 0.2),
        np.full((2, 2, 3), 51, np.float32),
        np.full((2, 2, 4), 51),
        np.full((2, 2), 51, np.uint8),
        np.full((2, 2, 1), 51 * 257, np.uint16),
    ],
)
def test_frames_of_any_number_type_are_filmed(frame):
    converted = _rgb_bytes(frame, "it")
    assert (converted.dtype, converted.tolist()) == (np.uint8, [[[51] * 3] * 2] * 2)
