"""The pure functions, against cases worked by hand."""

from math import log

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drl.core import schedules
from drl.ops.distributional import project, quantile_loss
from drl.ops.distributions import Categorical, Gaussian
from drl.ops.masks import epsilon_greedy
from drl.ops.policy_losses import clipped_loss
from drl.ops.returns import lambda_returns, n_step_return
from drl.ops.value_losses import huber_loss, squared_loss


@pytest.mark.parametrize(
    ("terminal", "first", "expected"),
    [
        ([0, 0, 0], [0, 0, 0], (1 + 1 + 1, 0.125, 3)),
        ([0, 1, 0], [0, 0, 1], (1 + 1, 0, 2)),  # death
        ([0, 0, 0], [0, 0, 1], (1 + 1, 0.25, 2)),  # a time limit
        ([1, 0, 0], [0, 0, 0], (1, 0, 1)),  # a lost life: the game goes on
        ([0, 0, 1], [0, 1, 0], (1, 0.5, 1)),  # a death in the next episode is not ours
    ],
)
def test_n_step_return(terminal, first, expected):
    rewards = np.array([[1.0], [2.0], [4.0]])
    result = n_step_return(rewards, np.array(terminal, bool)[:, None], np.array(first, bool)[:, None], 0.5)
    assert tuple(column.item() for column in result) == expected


def column(*values, dtype=float):
    return np.array(values, dtype)[:, None]


@pytest.mark.parametrize(
    ("terminal", "cut", "trace_decay", "expected"),
    [
        # Rewards are 1, 2, 4 and the next values 8, 16, 32, at γ 0.5.
        ([0, 0, 0], [0, 0, 1], 0.5, [1 + 2 + 11 / 4, 2 + 4 + 20 / 4, 4 + 16]),
        ([0, 1, 0], [0, 0, 1], 0.5, [1 + 2 + 2 / 4, 2, 20]),  # death
        ([0, 0, 0], [0, 1, 1], 0.5, [1 + 2 + 10 / 4, 2 + 8, 20]),  # a time limit
        ([0, 1, 0], [0, 1, 1], 0.5, [1 + 2 + 2 / 4, 2, 20]),  # both at once
        ([0, 0, 0], [0, 0, 1], 0.0, [5, 10, 20]),  # one-step targets
        ([0, 0, 1], [0, 0, 1], 1.0, [1 + 1 + 1, 2 + 2, 4]),  # Monte Carlo
    ],
)
def test_lambda_returns(terminal, cut, trace_decay, expected):
    flags = column(*terminal, dtype=bool), column(*cut, dtype=bool)
    assert lambda_returns(column(1, 2, 4), column(8, 16, 32), *flags, 0.5, trace_decay).ravel().tolist() == expected


def test_lambda_returns_less_values_are_gae():
    rewards, values = np.random.default_rng(0).normal(size=(2, 7, 1))
    errors = rewards[:-1] + 0.9 * values[1:] - values[:-1]
    gae = [sum((0.9 * 0.8) ** k * error for k, error in enumerate(errors[t:, 0])) for t in range(6)]
    returns = lambda_returns(rewards[:-1], values[1:], np.zeros((6, 1), bool), column(*range(6)) == 5, 0.9, 0.8)
    assert (returns - values[:-1]).ravel() == pytest.approx(gae, abs=1e-6)


def test_ppo_gains_nothing_past_its_clip_but_still_undoes_harm():
    log_prob = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    losses = clipped_loss(log_prob, torch.zeros(5), torch.tensor([2.0, -2, 2, -2, 2]), clip=0.2)
    assert losses.tolist() == pytest.approx([-2.4, 3, -1, 1.6, -2.2])
    assert torch.autograd.grad(losses.sum(), log_prob)[0].tolist() == pytest.approx([0, 3, -1, 0, -2.2])


def test_a_masked_categorical_draws_and_measures_legal_actions_only():
    logits = torch.tensor([[1.0, 50.0, 3.0]]).log().requires_grad_()
    restricted = Categorical.restrict(logits, torch.tensor([[True, False, True]]))
    log_prob, entropy = Categorical.log_prob_and_entropy(restricted, torch.tensor([2]))
    assert (log_prob.exp().item(), entropy.item()) == pytest.approx((0.75, -0.25 * log(0.25) - 0.75 * log(0.75)))
    (gradient,) = torch.autograd.grad(entropy + log_prob, logits)
    assert gradient.isfinite().all()
    assert gradient[0, 1] == 0
    drawn = Categorical.sample(restricted.detach().numpy().repeat(20_000, 0), np.random.default_rng(0))
    assert np.bincount(drawn) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert 1 not in drawn


def test_the_gaussian_agrees_with_pytorch():
    parameters, action = torch.tensor([[1.0, -2.0, 0.5, -1.0]]), torch.tensor([[0.0, -1.5]])
    normal = torch.distributions.Normal(parameters[:, :2], parameters[:, 2:].exp())
    expected = normal.log_prob(action).sum(1), normal.entropy().sum(1)
    torch.testing.assert_close(Gaussian.log_prob_and_entropy(parameters, action), expected)
    drawn = Gaussian.sample(parameters.numpy().repeat(20_000, 0), np.random.default_rng(0))
    assert [*drawn.mean(0), *np.log(drawn.std(0))] == pytest.approx(parameters[0].tolist(), abs=0.03)


def test_the_categorical_projection():
    returns = torch.tensor([[0.25, 1.0, 7.0], [-9.0, -0.5, 0.0]])  # between atoms, on one, and beyond both ends
    projected = project(returns, torch.tensor([[0.4, 0.5, 0.1]] * 2), torch.tensor([-1.0, 0.0, 1.0]))
    assert projected.ravel().tolist() == pytest.approx([0, 0.3, 0.1 + 0.5 + 0.1, 0.4 + 0.25, 0.25 + 0.1, 0])


@pytest.mark.parametrize(
    ("kappa", "expected"),
    [
        # Quantiles 0 and 2, at fractions 1/4 and 3/4, against samples 0.5 and 4.
        (0, (0.25 * 0.5 + 0.25 * 4 + 0.25 * 1.5 + 0.75 * 2) / 2),
        (1, (0.25 * 0.125 + 0.25 * 3.5 + 0.25 * 1 + 0.75 * 1.5) / 2),
    ],
)
def test_the_quantile_loss(kappa, expected):
    quantiles, samples = torch.tensor([[0.0, 2.0]]), torch.tensor([[0.5, 4.0]])
    for fractions in (torch.tensor([0.25, 0.75]), torch.tensor([[0.25, 0.75]])):
        assert quantile_loss(quantiles, fractions, samples, kappa).item() == expected


def test_losses():
    prediction, target = torch.tensor([0.5, -3.0]), torch.zeros(2)
    assert squared_loss(prediction, target).tolist() == [0.25, 9]
    assert huber_loss(prediction, target).tolist() == [0.125, 2.5]


def test_exploration_is_uniform_over_legal_actions():
    mask = np.tile([True, False, True, True], (30_000, 1))
    actions = epsilon_greedy(np.zeros(30_000, int), mask, 0.3, np.random.default_rng(0))
    assert np.bincount(actions) / 30_000 == pytest.approx([0.8, 0, 0.1, 0.1], abs=0.01)
    assert not (actions == 1).any()


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.constant(0.3), [0.3, 0.3, 0.3, 0.3]),
        (schedules.linear(1, 0.2, 100), [1, 0.6, 0.2, 0.2]),
        (schedules.exponential(1, 0.01, 100), [1, 0.1, 0.01, 0.01]),
        (schedules.piecewise([(10, 1), (90, 0.5), (110, 0.1)]), [1, 0.75, 0.3, 0.1]),
    ],
)
def test_schedules(schedule, values):
    assert [schedule(step) for step in (0, 50, 100, 10**9)] == pytest.approx(values)


@given(
    points=st.dictionaries(st.integers(0, 10**9), st.floats(1e-9, 1e3), min_size=2, max_size=5),
    step=st.integers(0, 10**10),
)
def test_schedules_equal_interpolation_and_then_hold(points, step):
    steps, values = zip(*sorted(points.items()), strict=True)
    assert schedules.piecewise(sorted(points.items()))(step) == pytest.approx(np.interp(step, steps, values), abs=1e-9)
    ends = values[0], values[-1]
    expected = np.exp(np.interp(step, (0, steps[-1]), np.log(ends)))
    assert schedules.exponential(*ends, steps[-1])(step) == pytest.approx(expected)


def test_impossible_schedules_are_refused():
    with pytest.raises(ValueError, match="rise"):
        schedules.piecewise([(5, 1), (5, 0)])
    with pytest.raises(ValueError, match="above zero"):
        schedules.exponential(1, 0, 10)
