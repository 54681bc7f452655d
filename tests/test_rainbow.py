"""DQN's switches, alone and together."""

from itertools import combinations
from math import log

import numpy as np
import pytest
import torch
from stand_in import StandInGraph
from support import assert_same_state, train
from toy_envs import Corridor, Gamble, Loop

import drl
from drl import nets
from drl.agents import DQN
from drl.core.records import Transitions
from drl.ops.value_losses import Munchausen

HEADS = {head: {"dqn.head": head} for head in ("categorical", "quantile", "implicit")}
OTHERS = {
    "double": {"dqn.double": True},
    "dueling": {"model.dueling": True},
    "n-step": {"dqn.n_step": 3},
    "priorities": {"replay.prioritised": True, "replay.importance_exponent": {"start": 0.4, "end": 1}},
    "noisy": {"dqn.noisy": True},
    "munchausen": {"dqn.munchausen": True},
}
SWITCHES = HEADS | OTHERS
PAIRS = [pair for pair in combinations(SWITCHES, 2) if not set(pair) <= set(HEADS)]


def settings_of(names):
    plain = {"dqn.double": False, "dqn.n_step": 1, "model.hidden": [8, 8]}
    plain |= {"dqn.atoms": 11} if "categorical" in names else {}
    plain |= {"dqn.quantiles": 4} if {"quantile", "implicit"} & set(names) else {}
    return plain | {key: value for name in names for key, value in SWITCHES[name].items()}


@pytest.mark.usefixtures("stand_in_cuda")
@pytest.mark.parametrize("names", [*PAIRS, *((head, *OTHERS) for head in HEADS)], ids="+".join)
def test_switches_train_resume_and_are_captured_together(names):
    """The robot's maze has masks, and the replay is small enough to wrap."""
    settings = settings_of(names) | {"replay.capacity": 90, "dqn.warmup_steps": 30, "dqn.target_sync_steps": 28}
    options = {"network": "mlp", "num_envs": 3, "horizon_steps": 100}
    whole = train("drl/RobotMaze-v0", out="whole", steps=130, set=settings | {"machine.graphs": False}, **options)
    for steps in (95, 130):
        train("drl/RobotMaze-v0", out="split", steps=steps, set=settings, **options)
    assert StandInGraph.replays > 30
    assert whole.updates >= 25
    assert_same_state("whole", "split")


def targets(online, target, transitions, returns=None, **options):
    """Of a tabular agent with these outputs in [state, action, atom]."""
    states, actions, _ = np.shape(online)
    network = nets.QNetwork(nets.OneHot(states), actions, returns=returns, bias=False)
    agent = DQN(network, nets.SGD(network.parameters(), 1), **options)
    for table, outputs in ((network, online), (agent.target.network, target)):
        table.head.weight.data.copy_(torch.tensor(outputs).flatten(1).T)
    return agent._targets(Transitions(*map(torch.tensor, transitions)), None, None).ravel().tolist()


def test_targets_honour_masks_double_q_and_terminal_states():
    online, target = [[[9.0], [5.0], [0.0]]], [[[9.0], [2.0], [4.0]]]
    masks = [[False, True, True], [False, False, False]]
    transitions = [[0], [0]], [1, 1], [1.0, 1.0], [0.5, 0.0], [[0], [0]], masks, masks
    assert targets(online, target, transitions) == [3, 1]
    assert targets(online, target, transitions, double=True) == [2, 1]


def test_the_munchausen_target():
    # At temperature 0.5 the legal actions have chances 1/4 and 3/4 in state 0, and nearly 0 and 1 in state 1.
    table = [[[0.0], [0.5 * log(3)], [99.0]], [[-50.0], [0.0], [99.0]]]
    masks = [[True, True, False]] * 2
    transitions = [[0], [1]], [0, 0], [1.0, 1.0], [0.5, 0.0], [[0], [0]], masks, masks
    soft_value = 0.5 * log(1 + 3)
    expected = [1 + 0.9 * 0.5 * log(1 / 4) + 0.5 * soft_value, 1 - 0.9]  # the second bonus is clipped
    assert targets(table, table, transitions, munchausen=Munchausen(0.5, 0.9)) == pytest.approx(expected)


def test_distributional_targets_follow_the_best_mean():
    transitions = [[0]], [0], [1.0], [0.5], [[0]], [[True, True]], [[True, True]]
    quantiles = [[[-4.0, 6.0], [2.0, 4.0]]]
    assert targets(quantiles, quantiles, transitions, nets.QuantileHead(2)) == [2, 3]
    logits = np.log([[[0.5, 0.25, 0.25], [0.2, 0.2, 0.6]]]).astype(np.float32)  # the returns become 0, 1 and 2
    assert targets(logits, logits, transitions, nets.CategoricalHead(3, -2, 2)) == pytest.approx([0, 0.3, 0.7])


@pytest.mark.parametrize("head", HEADS)
def test_distributional_heads_learn_a_known_distribution(head):
    atoms, quantiles = {"dqn.atoms": 9, "dqn.value_range": [-8, 8]}, {"dqn.quantiles": 8, "dqn.kappa": 0}
    settings = {"dqn.head": head} | (atoms if head == "categorical" else quantiles)
    settings |= {"dqn.epsilon": 1.0, "dqn.batch_size": 32, "replay.capacity": 10_000, "model.hidden": [32, 32]}
    settings |= {"optimizer.learning_rate": {"start": 0.03, "end": 1e-4}}
    policy = drl.load(train(Gamble, steps=10_000 if head == "implicit" else 4000, network="mlp", set=settings))
    sure, risky = policy.network.outputs(torch.tensor([[0]])).detach()[0]
    if head == "categorical":
        assert sure.softmax(0)[5] > 0.99
        assert risky.softmax(0).tolist() == pytest.approx([0.25, *[0] * 7, 0.75], abs=0.03)
    else:
        sure, risky = sure * policy.network.unit, risky * policy.network.unit
        assert sure.tolist() == pytest.approx([2] * 8, abs=0.2)
        assert risky.tolist() == pytest.approx([-8] * 2 + [8] * 6, abs=0.6)
    assert policy.q_values(0) == pytest.approx([2, 4], abs=0.5)


@pytest.mark.parametrize("recipe", ["c51", "qr-dqn", "iqn", "rainbow", "dqn-fast"])
def test_a_time_limit_is_not_death(recipe):
    settings = {"dqn.target_sync_steps": 16, "dqn.n_step": 3}
    if recipe not in ("c51", "rainbow"):
        settings["dqn.quantiles"] = 4
    if recipe in ("iqn", "dqn-fast"):
        settings["optimizer.learning_rate.start"] = 0.01
    run = train(Loop, recipe, gamma=0.9, max_episode_steps=4, steps=4000, set=settings)
    assert drl.load(run).value(0) == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("recipe", ["rainbow", "dqn-fast"])
def test_masks_hold_with_noise_and_in_soft_targets(recipe):
    settings = {"optimizer.learning_rate.start": 0.1 if recipe == "rainbow" else 0.01}
    settings |= {"dqn.value_range": [-5, 5]} if recipe == "rainbow" else {"dqn.quantiles": 4}
    policy = drl.load(train(Corridor, recipe, gamma=1, steps=2500, set=settings))
    assert [policy.value(cell, np.eye(3)[cell]) for cell in range(3)] == pytest.approx([-3, -2, -1], abs=0.1)


def test_importance_weights_undo_the_bias_of_priorities():
    """Priorities favour the rare loss of 8, and would drag the gamble's value of 4 down."""
    settings = {"dqn.epsilon": 1.0, "dqn.batch_size": 64, "replay.capacity": 10_000, "replay.prioritised": True}
    settings |= {"replay.priority_exponent": 1}
    runs = [train(Gamble, steps=3000, out=f"{b}", set=settings | {"replay.importance_exponent": b}) for b in (0, 1)]
    biased, corrected = (drl.load(run).q_values(0)[1] for run in runs)
    assert biased < 3
    assert corrected == pytest.approx(4, abs=0.6)


def test_combinations_that_make_no_sense_are_refused_by_name():
    with pytest.raises(drl.UserError, match=r"dqn\.head=implicit needs hidden layers"):
        train(Loop, network="tabular", set={"dqn.head": "implicit"})
    with pytest.raises(drl.UserError, match=r"dqn\.loss can be your own only with the scalar head"):
        train(recipe="c51", set={"dqn.loss": torch.dist})
    with pytest.raises(drl.UserError, match="impala network needs image"):
        train(network="impala")
