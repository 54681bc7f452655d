import itertools

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import drl
from drl.core.mdp import FiniteMDP
from drl.planning import policy_evaluation, policy_iteration, value_iteration

PLANNERS = pytest.mark.parametrize("planner", [value_iteration, policy_iteration])


def random_mdp(seed, states, actions, lowest_reward=-5, highest_reward=5):
    """Sparse enough to have dead ends, and with whole rewards, so that ties and free cycles are common."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    for row in transitions.reshape(-1, states):
        outcomes = rng.integers(1, 3)
        np.add.at(row, rng.integers(states, size=outcomes), rng.dirichlet(np.full(outcomes, 3)))
    legal = rng.random((states, actions)) < 0.8
    legal[:, 0] |= ~legal.any(axis=1)
    rewards = rng.integers(lowest_reward, highest_reward + 1, (states, actions))
    return FiniteMDP.from_arrays(transitions, rewards, legal=legal, terminal=[states - 1])


def naive_values(mdp, policy, gamma):
    """By dense algebra. At γ 1, NaN wherever some chance of playing on remains after 2**20 steps."""
    states = np.arange(mdp.num_states)
    moves = mdp.transitions.toarray()[states * mdp.num_actions + policy, :-1]
    ends = np.linalg.matrix_power(gamma * moves, 2**20).sum(axis=1) < 1e-9
    values = np.full(mdp.num_states, np.nan)
    system = np.eye(ends.sum()) - gamma * moves[ends][:, ends]
    values[ends] = np.linalg.solve(system, mdp.rewards[states, policy][ends])
    return values


@PLANNERS
def test_the_robots_optimal_values(planner):
    solution = planner(FiniteMDP.from_env(gym.make("drl/RobotMaze-v0")), 0.8)
    assert solution.values == pytest.approx([21.68, 39.6, 62, 39.6, 0, 90, 62, 90, 0])
    assert solution.policy[[6, 7]].tolist() == [1, 1]
    assert solution.q_values[6].tolist() == pytest.approx([-np.inf, 62, 21.68, -np.inf])


@PLANNERS
@pytest.mark.parametrize(("env", "value"), [("CliffWalking-v1", -13), ("FrozenLake-v1", 14 / 17)])
def test_known_start_values_at_gamma_1(planner, env, value):
    assert planner(FiniteMDP.from_env(gym.make(env)), 1).start_value == pytest.approx(value)


@given(seed=st.integers(0, 10**6), gamma=st.sampled_from([0, 0.5, 0.99, 1]))
def test_both_planners_find_the_best_of_all_policies(seed, gamma):
    mdp = random_mdp(seed, 5, 3, -2, 0 if gamma == 1 else 2)
    choices = [np.flatnonzero(row) if row.any() else [0] for row in mdp.legal]
    best = np.fmax.reduce([naive_values(mdp, np.array(policy), gamma) for policy in itertools.product(*choices)])
    for planner in (value_iteration, policy_iteration):
        solution = planner(mdp, gamma)
        np.testing.assert_allclose(solution.values, best, atol=1e-7)
        finite = ~np.isnan(best)
        np.testing.assert_allclose(policy_evaluation(mdp, solution.policy, gamma)[finite], best[finite], atol=1e-7)


@given(seed=st.integers(0, 10**6), states=st.integers(2, 60), gamma=st.sampled_from([0.9, 0.9999, 1]))
def test_both_planners_agree_or_both_refuse(seed, states, gamma):
    mdp, results = random_mdp(seed, states, 3, -9, 2), []
    for planner in (value_iteration, policy_iteration):
        try:
            results.append(planner(mdp, gamma).values)
        except drl.UserError:
            assert gamma == 1
            results.append(np.full(states, np.inf))
    np.testing.assert_allclose(*results, rtol=1e-6, atol=1e-6)


def test_evaluating_a_random_walk():
    # From state k of a fair walk between 0 and 4, the ends are k × (4 − k) steps away on average.
    moves = np.stack([np.eye(5, k=-1), np.eye(5, k=1)], axis=1)
    mdp = FiniteMDP.from_arrays(sparse.csr_array(moves.reshape(10, 5)), np.ones((5, 2)), terminal=[0, 4], start=2)
    assert policy_evaluation(mdp, None, 1) == pytest.approx([0, 3, 4, 3, 0])
    assert policy_evaluation(mdp, np.tile([0.0, 1.0], (5, 1)), 0.5) == pytest.approx([0, 1.75, 1.5, 1, 0])
    np.testing.assert_array_equal(policy_evaluation(mdp, np.array([0, 1, 0, 1, 0]), 1), [0, np.nan, np.nan, 1, 0])
    for planner in (value_iteration, policy_iteration):
        with pytest.raises(drl.UserError, match="cycle with positive reward"):
            planner(mdp, 1)


def test_an_absorbing_state_is_terminal():
    mdp = FiniteMDP.from_arrays([[[0, 1]], [[0, 1]]], [[-1], [0]])
    assert value_iteration(mdp, 1).values.tolist() == [-1, 0]


def test_bad_models_and_policies_are_explained():
    swap, rewards = np.eye(2)[::-1, None], np.zeros((2, 1))
    mdp = FiniteMDP.from_env(gym.make("drl/RobotMaze-v0"))
    for call, message in [
        (lambda: FiniteMDP.from_arrays(swap / 2, rewards), "action 0 in state 0 .* sum to 1"),
        (lambda: FiniteMDP.from_arrays([[[2, -1]], [[0, 1]]], rewards), "must be 0 or more"),
        (lambda: FiniteMDP.from_arrays(swap, np.zeros((3, 1))), "shapes"),
        (lambda: FiniteMDP.from_arrays(swap, rewards + np.nan), "finite"),
        (lambda: FiniteMDP.from_arrays(swap, rewards, start=2), "start must be"),
        (lambda: FiniteMDP.from_arrays(swap, rewards, terminal=[0, 0, 1]), "terminal must list"),
        (lambda: FiniteMDP.from_arrays(swap, rewards, terminal=[2]), "terminal must list"),
        (lambda: FiniteMDP.from_env(gym.make("CartPole-v1")), "CartPole-v1 has no table P"),
        (lambda: policy_evaluation(mdp, np.zeros(9, int), 0.8), "In state 0 .* legal"),
        (lambda: value_iteration(mdp, 1.5), "gamma must be"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            call()
