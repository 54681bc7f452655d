"""The parts of dqn-fast: attention on the player, held random actions, wider action gaps, and the histogram head."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from support import assert_same_state, saved_loop, train

import drl
from drl import nets
from drl.agents import DQN
from drl.agents.exploration import HeldExploration
from drl.core.records import Transitions
from drl.nets.encoders.egocentric import Focus
from drl.ops.distributional import compress


def test_the_window_is_the_cells_round_the_attended_one_with_zeros_beyond_the_edge():
    focus, cells = Focus(3, 7, channels=2, num_actions=2), torch.rand(21, 3, 7, 2)
    focus.attention.data = torch.tensor([1.0, 0.0])
    cells.view(21, 21, 2)[range(21), range(21), 0] = 9
    for place, window in enumerate(focus(cells, cells).view(21, 5, 5, 2)):
        for down, across in np.ndindex(5, 5):
            row, column = place // 7 + down - 2, place % 7 + across - 2
            inside = 0 <= row < 3 and 0 <= column < 7
            assert window[down, across].tolist() == (cells[place, row, column].tolist() if inside else [0, 0])


def test_attention_settles_on_what_the_actions_move():
    """Two things move left or right, each in a cell of its own. Only the first follows the action."""
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        focus = Focus(4, 4, channels=4, num_actions=2)
    optimizer, batch = nets.Adam(focus.parameters(), 0.03), torch.arange(64)
    for _ in range(60):
        action, whim = torch.randint(2, (2, 64), generator=generator)
        player, other = torch.rand(64, 16, generator=generator).argsort(1)[:, :2].T
        cells = torch.zeros(64, 16, 4)
        cells[batch, player, action] = cells[batch, other, 2 + whim] = 1
        window = focus(*[cells.view(64, 4, 4, 4)] * 2)
        optimizer.step(optimizer.gradients(focus.take_losses(action).mean()))
    assert torch.equal(window.view(64, 25, 4)[:, 12], cells[batch, player])


def play(epsilon, steps, mask=(True,) * 5):
    rng, masks = np.random.default_rng(0), np.tile(mask, (64, 1))
    exploration = HeldExploration(lambda steps: epsilon, 0, 64, 6)
    step = SimpleNamespace(mask=masks, first=np.zeros(64, bool))
    return np.array([exploration.choose(slice(0, 64), np.full(64, -1), step, 0, rng) for _ in range(steps)])


@pytest.mark.parametrize("epsilon", [0, 0.05, 0.5, 1])
def test_epsilon_is_still_the_share_of_random_steps(epsilon):
    assert (play(epsilon, 500) >= 0).mean() == pytest.approx(epsilon, rel=0.12)


def test_random_actions_are_uniform_held_and_legal():
    actions = play(1, 500)
    assert np.bincount(actions.ravel()) / actions.size == pytest.approx([0.2] * 5, abs=0.02)
    # A hold lasts 3.5 steps on average, and one in five is followed by the same action.
    assert (actions[1:] != actions[:-1]).mean() == pytest.approx(0.8 / 3.5, abs=0.01)
    assert set(play(1, 3, mask=[False, True, False, False, True]).ravel()) == {1, 4}


def test_advantage_learning_widens_the_gap_and_keeps_the_best_value():
    """Rewards of 1 and 0.8, and an illegal action of high value. At weight 0.5 the gap of 0.2 doubles."""
    network = nets.QNetwork(nets.OneHot(1), 3, bias=False, head_scale=0)
    network.head.weight.data[2] = 9
    agent = DQN(network, nets.SGD(network.parameters(), 1), batch_size=2, advantage_weight=0.5)
    masks = [[True, True, False]] * 2
    batch = Transitions(*map(torch.tensor, ([[0], [0]], [0, 1], [1.0, 0.8], [0.0, 0.0], [[0], [0]], masks, masks)))
    for _ in range(60):
        agent.update(batch)
    assert network.head.weight.ravel().tolist() == pytest.approx([1, 0.6, 9], abs=1e-4)


def test_a_histogram_learns_the_mean_of_its_targets():
    """One state for each pair of equally likely returns: near 0, large, negative, and far apart."""
    returns = torch.tensor([[0, 0], [0.05, 0.05], [0, 1], [20, 20], [-3, -3], [-5, 30]])
    network = nets.QNetwork(nets.OneHot(6), 1, returns=nets.HistogramHead(73, 50), bias=False, head_scale=0)
    agent = DQN(network, nets.Adam(network.parameters(), 0.3), batch_size=12)
    states, legal = torch.arange(6).repeat_interleave(2)[:, None], torch.ones(12, 1, dtype=torch.bool)
    batch = Transitions(
        states, torch.zeros(12, dtype=torch.int64), returns.ravel(), torch.zeros(12), states, legal, legal
    )
    for _ in range(300):
        agent.update(batch)
    assert network(torch.arange(6)).ravel().tolist() == pytest.approx(returns.mean(1).tolist(), abs=0.015, rel=0.003)


def test_a_histogram_keeps_its_values_when_the_unit_grows():
    network = nets.QNetwork(nets.OneHot(2), 1, returns=(head := nets.HistogramHead(73, 400)), bias=False, has_unit=True)
    network.head.weight.data = -(compress(head.support)[:, None] - torch.tensor([8, -12])).square()
    before = network(torch.arange(2)).ravel().tolist()
    network.change_unit(2.5, keep_values=True)
    assert network(torch.arange(2)).ravel().tolist() == pytest.approx(before, rel=0.03)


def test_the_atari_recipe_resumes_exactly_saves_its_target_network_and_exports():
    options = {"num_envs": 3, "max_episode_steps": 40, "horizon_steps": 200}
    options["set"] = {"dqn.update_every_steps": 8, "dqn.target_sync_steps": 8, "eval.episodes": 1}
    train("boxing", "dqn-fast", out="whole", steps=200, **options)
    for steps in (150, 200):
        train("boxing", "dqn-fast", out="split", steps=steps, **options)
    assert_same_state("whole", "split")

    policy, agent = drl.load("whole"), saved_loop("whole")["agent"]
    weights = policy.network.head.weight.detach().numpy()
    assert np.array_equal(weights, agent["target"]["head.weight"])
    assert not np.array_equal(weights, agent["network"]["head.weight"])

    drl.export("whole", "agent.onnx")
    frames = np.random.default_rng(0).integers(256, size=(5, 4, 84, 84), dtype=np.uint8)
    (q_values,) = onnxruntime.InferenceSession("agent.onnx").run(["q_values"], {"observation": frames})
    np.testing.assert_allclose(q_values, [policy.q_values(stack) for stack in frames], atol=1e-4)


def test_what_cannot_work_is_refused():
    def small_screen():
        return gym.wrappers.TransformObservation(
            drl.make_env("pong"), lambda frames: frames[:, :16, :16], gym.spaces.Box(0, 255, (4, 16, 16), np.uint8)
        )

    with pytest.raises(drl.UserError, match="needs 20 pixels a side"):
        train(small_screen, "dqn-fast")
    with pytest.raises(drl.UserError, match="egocentric has no effect"):
        train(set={"dqn.egocentric": True})
    with pytest.raises(drl.UserError, match="advantage_weight must be 0"):
        train(recipe="c51", set={"dqn.advantage_weight": 0.5})
