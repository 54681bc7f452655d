"""The pure functions, against cases worked by hand."""

import numpy as np
import pytest
import torch

from drl.core import schedules
from drl.ops.masks import epsilon_greedy
from drl.ops.returns import n_step_return
from drl.ops.value_losses import huber_loss, q_learning_target, squared_loss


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


def test_targets_honour_masks_double_q_and_terminal_states():
    next_q = torch.tensor([[9.0, 2.0, 4.0]] * 2)
    mask = torch.tensor([[False, True, True], [False, False, False]])
    reward, discount = torch.tensor([1.0, 1.0]), torch.tensor([0.5, 0.0])
    assert q_learning_target(reward, discount, next_q, mask, next_q).tolist() == [3, 1]
    online_q = torch.tensor([[9.0, 5.0, 0.0]] * 2)
    assert q_learning_target(reward, discount, next_q, mask, online_q).tolist() == [2, 1]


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


def test_impossible_schedules_are_refused():
    with pytest.raises(ValueError, match="rise"):
        schedules.piecewise([(5, 1), (5, 0)])
    with pytest.raises(ValueError, match="above zero"):
        schedules.exponential(1, 0, 10)
