"""The agents that learn from rollouts, on problems whose answers are known."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support import ROLLOUT_RECIPES, assert_same_state, curve, saved_loop, train
from toy_envs import Aim, Corridor, Loop, Tagged

import drl
from drl import nets
from drl.agents import ActorCritic
from drl.core.errors import NumericalError
from drl.envs import GymVector, ResumableEnvs, find_env
from drl.loops import RolloutLoop
from drl.memory import Rollout
from drl.ops.distributions import Categorical
from drl.policies.evaluation import Evaluator

IN_ONE_PROCESS = [recipe for recipe in ROLLOUT_RECIPES if recipe != "a3c"]


class Logged(Tagged):
    def __init__(self, tag, log):
        super().__init__(tag)
        self.log = log

    def step(self, action):
        state = self.tag, self.episode, self.steps
        assert self.observe()[1]["action_mask"][action]
        result = super().step(action)
        self.log[state] = action, *result[1:4]
        return result


class Spy(ActorCritic):
    """Values every state at its step number, and keeps what it is given in place of learning."""

    def __init__(self):
        network = nets.ActorCriticNetwork(nets.Flatten([3]), Categorical(3), bias=False)
        network.critic.weight.data[:] = torch.tensor([0, 0, 1])
        super().__init__(network, nets.SGD(network.parameters(), 1), gamma=0.5, trace_decay=1)
        self.seen = []

    def update(self, observations, weights, action, returns, **others):
        assert weights.sum().item() == pytest.approx(1)
        rows = zip(*(column[weights > 0].tolist() for column in (observations, action, returns)), strict=True)
        self.seen += rows


@given(
    group_sizes=st.lists(st.integers(1, 2), min_size=1, max_size=2),
    steps=st.integers(1, 6),
    waits=st.booleans(),
    minibatches=st.integers(1, 4),
)
def test_rollouts_equal_a_log_of_the_environments(group_sizes, steps, waits, minibatches):
    log, tags, rng, agent = {}, iter(range(9)), np.random.default_rng(steps), Spy()
    groups = [ResumableEnvs(GymVector([Logged(next(tags), log) for _ in range(n)]), rng) for n in group_sizes]
    rollout = Rollout(steps, sum(group_sizes), (3,), np.float32, wait_steps=20 * waits)
    loop = RolloutLoop(groups, agent, rollout, minibatches=minibatches, rng=rng, graphs=False)
    done = 0
    for turn, _ in enumerate(loop):
        for (tag, episode, start), action, learned in agent.seen[done:]:
            assert action == log[tag, episode, start][0]
            total, step, terminated, truncated = 0, start, False, False
            while (tag, episode, step) in log:  # an episode that goes on is cut where the log ends
                _, reward, terminated, truncated = log[tag, episode, step]
                total, step = total + 0.5 ** (step - start) * reward, step + 1
            assert learned == pytest.approx(total + 0.5 ** (step - start) * step * (not terminated), abs=1e-5)
            assert terminated or truncated or not waits
        done = len(agent.seen)
        if turn > 40 and rollout.row == 1:
            break
    states = [tuple(state) for state, _, _ in agent.seen]
    assert len(states) == len(set(states)) > 0
    if not waits or sum(group_sizes) == 1:
        assert set(states) == set(log)
        assert len(states) == loop.steps


@pytest.mark.parametrize("recipe", ROLLOUT_RECIPES)
def test_a_time_limit_is_not_death(recipe):
    run = train(Loop, recipe, gamma=0.9, max_episode_steps=4, steps=30_000 if recipe == "reinforce" else 12_000)
    assert drl.load(run).value(0) == pytest.approx(10, abs=0.15)


@pytest.mark.parametrize("recipe", ROLLOUT_RECIPES)
def test_masks_hold_in_acting_targets_entropy_and_evaluation(recipe):
    exploring = {"eval.epsilon": 0.5} if recipe == "pqn" else {"eval.sample": True}
    run = train(Corridor, recipe, gamma=1, network="tabular", steps=4000, set=exploring)  # raises on a breach
    policy, masks = drl.load(run), np.eye(3)
    assert [policy.value(cell, masks[cell]) for cell in range(3)] == pytest.approx([-3, -2, -1], abs=0.1)
    if recipe != "pqn":
        assert {entropy for _, entropy in curve(run, "train/entropy")} == {0}
        assert policy.probabilities(1, masks[1]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("recipe", ROLLOUT_RECIPES)
def test_the_default_recipe_finds_the_robots_best_route(recipe):
    workers = ["a3c.workers=2"] if recipe == "a3c" else []
    run = drl.train(recipe, "drl/RobotMaze-v0", steps="10k", quiet=True, set=workers)
    assert (run.config.network, run.score) == ("linear", 80)
    rows = [line.split() for line in drl.show(run).splitlines()]
    if recipe == "pqn":  # a Q-table, in which each state's row ends with its best action
        assert {row[0]: row[-1] for row in rows if row[0] in ("6", "7")} == {"6": "right", "7": "right"}
    else:  # arrows on the grid, whose last row runs from the start to the exit
        assert rows[-1] == [">", ">", "G"]


def test_ppo_learns_cartpole():
    assert drl.train("ppo", "CartPole-v1", steps="40k", quiet=True).score > 200


def test_the_textbook_forms_learn():
    one_env = {"num_envs": 1, "rollout.steps": 1}
    assert train("drl/RobotMaze-v0", "a2c", steps=1500, out="one-step", set=one_env).score == 80
    run = train("drl/RobotMaze-v0", "reinforce", steps=1500, set=one_env | {"actor_critic.baseline": False})
    assert run.score == 80
    assert run.updates == len(curve(run, "episode/return"))
    with pytest.raises(drl.UserError, match="without a baseline"):
        drl.load(run).value(6)


@pytest.mark.parametrize("recipe", ["ppo", "a2c", "reinforce"])
def test_continuous_actions_are_learned_in_any_units_and_the_file_holds_the_normalisers(recipe):
    run = train(Aim, recipe, steps=4000, set={"optimizer.learning_rate.start": 0.01})
    policy = drl.load(Path(run, "policy.safetensors").rename("alone.safetensors"))
    for side in (-1, 1):
        action = policy.act([1e6 + 1000 * side])
        assert Aim.action_space.contains(action)
        assert action[0] == pytest.approx([200 + 50 * side, -5e-4 * side], rel=0.2)
    assert policy.value([1e6 + 1000]) == pytest.approx(np.mean(curve(run, "episode/return")[-300:], 0)[1], abs=60)


@pytest.mark.parametrize("recipe", ["dqn", "rainbow", "pqn", "q-learning"])
def test_q_agents_name_the_recipes_for_continuous_actions(recipe):
    with pytest.raises(drl.UserError, match="ppo, a2c, a3c and reinforce"):
        drl.train(recipe, "Pendulum-v1")


def test_other_action_spaces_are_refused_by_name():
    env = Loop()
    env.action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)])
    with pytest.raises(drl.UserError, match="has Tuple"):
        train(lambda: env, "ppo")


@pytest.mark.parametrize(
    ("env", "recipe", "settings"),
    [
        *(("CartPole-v1", recipe, {}) for recipe in IN_ONE_PROCESS),
        ("Pendulum-v1", "ppo", {"envs.groups": 2, "max_episode_steps": 30}),
        ("BreakoutNoFrameskip-v4", "a2c", {"num_envs": 2, "max_episode_steps": 100, "envs.reseed_steps": 70}),
    ],
)
def test_split_run(env, recipe, settings):
    train(env, recipe, out="whole", horizon_steps=500, set=settings)
    for steps in (333, 600) if "Breakout" in env else (1, 28, 333, 600):
        train(env, recipe, out="split", steps=steps, horizon_steps=500, set=settings)
    assert_same_state("whole", "split")
    assert Path("whole/policy.safetensors").read_bytes() == Path("split/policy.safetensors").read_bytes()
    assert curve("whole", "episode/return") == curve("split", "episode/return") != []


def test_sampled_evaluation_does_not_depend_on_the_number_of_envs():
    policy = drl.load(train(recipe="ppo", steps=50))
    results = [Evaluator(find_env("CartPole-v1"), 1, n).evaluate(policy, 9, 0, 0, sample=True) for n in (1, 4)]
    assert results[0] == results[1] != drl.evaluate(policy, episodes=9)
    assert {policy.act(np.zeros(4), sample=True) for _ in range(50)} == {0, 1}


@pytest.mark.parametrize("recipe", IN_ONE_PROCESS)
def test_a_nan_stops_the_run_and_spares_the_checkpoint(recipe):
    calls = iter(range(10**6))

    def spoilt():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: r * 1e38 if next(calls) > 450 else r)

    with pytest.raises(NumericalError, match="checkpoint of step 30"), np.errstate(all="ignore"):
        train(spoilt, recipe, steps=2000, set={"checkpoint.every_steps": 300})
    assert drl.load("run").steps == saved_loop("run")["steps"] < 310
    assert np.isfinite(drl.load("run").value(np.zeros(4)))


def test_minibatches_of_one_stay_finite():
    for steps in (1, 3):
        settings = {"rollout.steps": steps, "rollout.minibatches": 8, "actor_critic.normalise_advantages": True}
        run = train(recipe="ppo", num_envs=1, steps=100, out=f"{steps}", set=settings)
        assert run.updates >= 190
        assert {bool(np.isfinite(loss)) for _, loss in curve(run, "train/policy_loss")} == {True}


@pytest.mark.parametrize("recipe", ["ppo", "pqn"])
def test_the_size_of_rewards_changes_nothing_but_the_values(recipe):
    def scaled(factor):
        return lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)

    small, large = (drl.load(train(scaled(factor), recipe, out=f"{factor}")) for factor in (2.0**-10, 2.0**10))
    assert large.value(np.zeros(4)) == pytest.approx(2**20 * small.value(np.zeros(4)), rel=1e-3)


def test_pixels_are_scaled_alike_as_bytes_and_as_floats():
    def picture(dtype):
        return lambda: gym.wrappers.DtypeObservation(gym.make("drl/RobotMaze-v0", observation="picture"), dtype)

    observation = picture(np.uint8)().reset()[0]
    cases = {np.uint8: {"features.codes": False}, np.float32: {}}  # so small an image of bytes would get more channels
    runs = [train(picture(dtype), "ppo", changes, steps=1, out=dtype.__name__) for dtype, changes in cases.items()]
    assert drl.load(runs[0]).value(observation) == pytest.approx(drl.load(runs[1]).value(observation), rel=1e-4)


def test_mistakes_that_would_show_late_are_refused_at_the_start():
    for env, recipe, settings, message in [
        ("Pendulum-v1", "ppo", {"eval.epsilon": 0.1}, "eval.epsilon is for discrete"),
        ("CartPole-v1", "ppo", {"actor_critic.loss": "drl.ops.value_losses:squared_loss"}, "must take 3 arguments"),
        ("CartPole-v1", "a2c", {"actor_critic.baseline": False}, "only with whole returns"),
        ("pong", "a2c", {"network": "impala", "model.width": 8, "rollout.steps": 20_000}, "minibatch needs"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            train(env, recipe, set=settings)
    assert not Path("run").exists()
