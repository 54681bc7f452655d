"""Deep agents learn alike whatever the size of the rewards, and give values in the environment's units."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import curve, train
from toy_envs import Loop

import drl
from drl import nets
from drl.agents.reward_scaling import ReturnRange, RewardScaling


def scaled(make, factor):
    return lambda: gym.wrappers.TransformReward(make(), lambda reward: reward * factor)


class Prizes(gym.Env):
    """One step, which pays 200 or 1,000."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 200.0 + 800 * action, True, False, {}


@pytest.mark.parametrize(
    "recipe", ["dqn", "c51", "rainbow", "qr-dqn", "iqn", "dqn-fast", "pqn", "ppo", "a2c", "reinforce"]
)
def test_the_scale_of_rewards_changes_nothing_but_the_values(recipe):
    """Powers of two near 1e-6 and 1e6 scale without rounding, so even the smallest dependence would show."""
    values, charted = [], []
    for power in (-20, 20):
        env = scaled(lambda: gym.make("CartPole-v1"), 2.0**power)
        run = train(env, recipe, steps=200, out=f"run{power}", max_episode_steps=20, set={"eval.episodes": 1})
        values.append(drl.load(run).value(np.full(4, 0.02)) / 2.0**power)
        tag = "train/q" if "q_values" in drl.load(run).network.output_names else "train/value"
        charted.append(curve(run, tag)[-1][1] / 2.0**power)
    assert values[0] == pytest.approx(values[1], rel=1e-3)
    assert charted[0] == pytest.approx(charted[1], rel=1e-3)
    assert abs(values[0]) > 1e-3


def test_c51_finds_its_own_range():
    settings = {"optimizer.learning_rate": 0.03, "dqn.epsilon": 1.0, "dqn.batch_size": 16}
    policy = drl.load(train(Prizes, "c51", steps=1000, set=settings))
    assert policy.q_values(np.ones(1)) == pytest.approx([200, 1000], rel=0.05)


@pytest.mark.parametrize(("recipe", "factor"), [("dqn", -1e6), ("c51", 1e-6)])
def test_values_are_in_the_environments_units(recipe, factor):
    settings = {"dqn.target_sync_steps": 16}
    run = train(scaled(Loop, factor), recipe, gamma=0.9, max_episode_steps=4, steps=5000, set=settings)
    assert drl.load(run).value(0) == pytest.approx(10 * factor, rel=0.05)


def observe(scaling, *rewards, trained=True):
    for reward in rewards:
        scaling.observe(slice(0, 1), np.array([reward]), np.array([False]), np.array([False]), trained)


def test_a_larger_reward_raises_the_unit_and_keeps_the_values():
    network, inputs = nets.QNetwork(nets.Flatten([3]), 2, dueling=True, has_unit=True), torch.rand(5, 3)
    nets.make_noisy(network)
    scaling = RewardScaling([network])
    observe(scaling, 0, 0, *[-0.01] * 999)
    assert network.unit.item() == pytest.approx(0.01)
    before = network(inputs)
    observe(scaling, 500)
    assert network.unit.item() == pytest.approx(5)  # a hundredth of the largest, which is above their mean
    torch.testing.assert_close(network(inputs), before)


def test_atoms_follow_the_returns_and_keep_the_values():
    network = nets.QNetwork(nets.Flatten([1]), 1, returns=nets.CategoricalHead(movable=True), has_unit=True)
    scaling = RewardScaling([network], ReturnRange(1, gamma=0.5))
    observe(scaling, 10, 10)  # the best sum is 15
    with torch.no_grad():
        network.head.bias.copy_(-((network.returns.support * network.unit - 7) ** 2) / 4)
    observe(scaling, -30, 25)
    returns = network.returns.support * network.unit
    assert returns[0] < -30
    assert returns[-1] > 25
    assert network(torch.zeros(1, 1)).item() == pytest.approx(7, abs=0.1)


def test_an_untrained_network_keeps_its_initial_weights():
    network = nets.QNetwork(nets.Flatten([3]), 2, returns=nets.CategoricalHead(movable=True), has_unit=True)
    scaling, before = RewardScaling([network], ReturnRange(1, gamma=0.9)), network.head.weight.clone()
    observe(scaling, 1, 1, 1, 50, trained=False)
    assert network.returns.support[-1] * network.unit > 50
    assert torch.equal(network.head.weight, before)


def test_the_warm_up_is_uniformly_random_and_exploration_outlasts_it():
    taken = Counter()

    class Counting(Prizes):
        def step(self, action):
            taken[action] += 1
            return super().step(action)

    settings = {"dqn.warmup_steps": 600, "dqn.epsilon": {"start": 0.5, "end": 0.0, "over": "10%"}}
    run = train(Counting, steps=640, set=settings | {"eval.episodes": 1, "log.every_steps": 320})
    assert 270 < taken[0] < 370
    assert [epsilon for _, epsilon in curve(run, "train/epsilon")][-2:] == pytest.approx([1, 0.5 * (1 - 640 / 1200)])
