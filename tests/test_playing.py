"""Scoring a function, evaluating in a changed environment, and acting on a batch."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from support import ROOT, train

import drl
from drl.cli import app
from drl.envs import Spaces
from drl.experiments.request import Request

PRETRAINED = ROOT / "checkpoints/pretrained"


def test_a_function_plays_the_episodes_that_a_policy_does():
    policy = drl.load(train("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", steps=16))
    options = {"episodes": 3, "seed": 4, "epsilon": 0.5, "max_episode_steps": 30}
    result = drl.evaluate(policy, **options)
    assert result.lengths == [30] * 3 and drl.evaluate(policy.act, policy.config.env, **options) == result


def test_a_function_sees_the_environments_own_observations_one_episode_at_a_time():
    seen = []
    drl.evaluate(lambda state: seen.append(state) or 2, "FrozenLake-v1", env_options={"is_slippery": "no"}, episodes=2,
                 max_episode_steps=3)  # fmt: skip
    assert seen == [0, 1, 2] * 2
    drl.evaluate(lambda frames: seen.append(frames) or 0, "ALE/Pong-v5", episodes=1, max_episode_steps=2)
    assert (seen[-1].shape, seen[-1].dtype, len(seen)) == ((4, 84, 84), np.uint8, 8)


def test_a_functions_continuous_actions_are_in_the_environments_units():
    taken = []

    def pendulum():
        env = gym.make("Pendulum-v1", max_episode_steps=1)
        return gym.wrappers.TransformAction(env, lambda action: taken.append(action) or action, None)

    drl.evaluate(lambda _: torch.tensor(1.5, requires_grad=True), pendulum, episodes=1)
    assert (taken[-1].tolist(), taken[-1].dtype) == ([1.5], np.float32)


@pytest.mark.parametrize("action", [2, 0.5, None, (0, None), [0, 1], "left", np.nan])
def test_a_functions_bad_action_is_refused(action):
    with pytest.raises(drl.UserError, match=r"must return one action in Discrete\(2\)"):
        drl.evaluate(lambda _: action, "CartPole-v1")


def test_options_replace_the_runs_key_by_key():
    run = train("FrozenLake-v1", env_options={"map_name": "8x8", "is_slippery": False}, max_episode_steps=7, steps=16)
    assert drl.evaluate(run, env_options={"is_slippery": True}, episodes=2).lengths == [7, 7]
    with pytest.raises(drl.UserError, match=r"The policy is for Discrete\(64\)"):
        drl.evaluate(run, env_options={"map_name": "4x4"})
    for mistake, message in [({"max_episode_steps": 0}, "from 1 to"), ({"env_options": {"nope": 1}}, "nope")]:
        with pytest.raises(drl.UserError, match=message):
            drl.evaluate(run, **mistake)


def test_the_command_takes_a_function_and_the_options(monkeypatch, capsys):
    Path("baseline.py").write_text("def right(observation):\n    return 2\n")
    monkeypatch.syspath_prepend(".")
    words = "eval baseline:right --env FrozenLake-v1 --set env_options.is_slippery=false --max-episode-steps 9 --json"
    app(words.split(), standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["lengths"] == [9] * 30


def untrained(observation, action, recipe="ppo"):
    class Stub(gym.Env):
        observation_space, action_space = observation, action

    config, described = Request(recipe, [{"env": Stub, "device": "cpu"}], ()).resolve(), Spaces(observation, action)
    return drl.Policy(config.initial_network(described).eval(), described, config, 0)


NESTED = spaces.Dict(
    action_mask=spaces.MultiBinary(3),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 255, (2, 2), np.uint8)]),
    digits=spaces.MultiDiscrete([[2, 3]], start=[[1, 5]]),
    level=spaces.Box(-1, 1, (), np.float64),
)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(9, start=2),
        spaces.Box(-1, 1, (3,), np.float64),
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
        spaces.Box(0, 1, (2, 6, 6, 1)),
        spaces.Tuple([spaces.Discrete(4), spaces.Discrete(5)]),
        NESTED,
    ],
)
def test_a_batch_in_any_form_acts_as_its_observations_do_singly(space):
    policy = untrained(space, spaces.Discrete(3, start=10))
    space.seed(0)
    rows = [space.sample() for _ in range(20)]
    stacked = concatenate(space, rows, create_empty_array(space, 20))
    forms = [rows, stacked, torch.utils.data.default_collate(rows)] if "Tuple" not in str(space) else [rows, stacked]
    forms += [np.array(rows)] if isinstance(space, spaces.Tuple) else []
    forms += [list(map(torch.tensor, rows))] if isinstance(space, spaces.Box) else []
    for batch in forms:
        np.testing.assert_array_equal(policy.encode_batch(batch), [policy.spaces.encode(row) for row in rows])
        assert policy.act_batch(batch).tolist() == [policy.act(row) for row in rows]
    assert policy.act_batch([]).shape == (0,)


def test_batches_heed_masks_bounds_and_probabilities():
    box, states = spaces.Box(-1, 1, (2,)), np.zeros((5000, 2))
    policy, masks = untrained(box, spaces.Discrete(3)), np.eye(3, dtype=np.int8)[np.arange(5000) % 3]
    np.testing.assert_array_equal(policy.act_batch(states, masks), np.arange(5000) % 3)
    np.testing.assert_allclose(np.bincount(policy.act_batch(states, sample=True)) / 5000, 1 / 3, atol=0.03)
    policy = untrained(box, spaces.Box(10, 20, (2, 1)))
    np.testing.assert_allclose(policy.act_batch(states[:3]), [policy.act(states[0])] * 3)


@pytest.mark.parametrize(
    ("observations", "masks", "message"),
    [
        (3, None, "For one observation, use act"),
        ([0, 9], None, "number 1 is 9"),
        ([0.5], None, "number 0 is 0.5"),
        ([[0], [1, 2]], None, "to have the shape"),
        ([0, 1], [1, 1, 1, 1], r"in shape \(2, 4\)"),
        ([0], [[0, 0, 0, 0]], "allows no action"),
        ([0], [[0, 2, 0, 0]], "holds True or 1"),
    ],
)
def test_a_bad_batch_is_refused(observations, masks, message):
    with pytest.raises(drl.UserError, match=message):
        drl.load(PRETRAINED / "robot.safetensors").act_batch(observations, masks)
