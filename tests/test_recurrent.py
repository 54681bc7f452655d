"""Networks with a memory: their maths, their rollouts, and the policies that they give."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stand_in import StandInGraph
from support import assert_same_state, train
from torch import nn
from toy_envs import Tagged

import drl
from drl import nets
from drl.agents import PQN, ActorCritic
from drl.core.schedules import constant
from drl.envs import GymVector, ResumableEnvs
from drl.experiments.request import Request
from drl.loops import RolloutLoop
from drl.memory import Rollout
from drl.ops.distributions import Categorical
from drl.policies import recording
from drl.runtime.tape import Tape

KINDS = ["gru", "lstm"]


def remembering(kind="gru", **settings):
    return {"model.recurrent": kind, "model.recurrent_size": 8, **settings}


class Recall(gym.Env):
    """Shows a cue, then 1 to 3 blanks, then asks for the cue. Its mask forbids the third action."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"
    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = int(self.np_random.integers(2)), int(self.np_random.integers(2, 5))
        return self.cue, {}

    def step(self, action):
        assert action < 2
        self.left -= 1
        return 2 if self.left > 0 else 3, float(self.left < 0 and action == self.cue), self.left < 0, False, {}

    def action_masks(self):
        return np.array([True, True, False])

    def render(self):
        return np.zeros((320, 320, 3), np.uint8)


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_have_the_outputs_and_gradients_of_pytorchs_cells(kind):
    torch.manual_seed(0)
    layers = [nets.Recurrent(kind, 3, 4).double() for _ in range(2)]
    grid = torch.tensor([[0, 9], [1, 2], [9, 3], [4, 5], [6, 9], [7, 8]])  # 9 ends an episode
    places = (grid.flatten() < 9).nonzero()[:, 0]
    features = torch.randn(2, 9, 3, dtype=torch.double, requires_grad=True)
    starts = torch.randn(2, 2 * layers[0].state_size, dtype=torch.double)

    expected = torch.zeros(2, 9, 4, dtype=torch.double)
    for number, layer in enumerate(layers):
        weights = layer.inputs.weight, layer.weight.T, layer.inputs.bias, torch.zeros_like(layer.inputs.bias)
        for rows, start in zip(grid.T, starts.chunk(2, 1)[number], strict=True):
            state = start[None].split(4, 1)
            for row in rows:
                if row == 9:
                    state = [torch.zeros_like(part) for part in state]
                    continue
                inputs = features[number, row][None]
                state = (
                    [torch.gru_cell(inputs, *state, *weights)]
                    if kind == "gru"
                    else torch.lstm_cell(inputs, state, *weights)
                )
                expected[number, row] = state[0][0]

    actual = torch.stack(nets.Memory(starts, grid, places).through(layers, features))
    leaves, direction = [features, *nn.ModuleList(layers).parameters()], torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad((rows * direction).sum(), leaves) for rows in (actual, expected)))


class Checking:
    """Before each rollout's first gradient step, it runs the network on every minibatch of one epoch."""

    def prepare(self, experience):
        self.pending, self.expected_rows = [], np.count_nonzero(experience.valid)
        self.remembered = getattr(self, "remembered", 0)
        return super().prepare(experience) | {"outputs": experience.outputs[:-1][experience.valid]}

    def update(self, observations, weights, *, memory, outputs, **columns):
        self.pending.append((observations, weights, memory, columns))
        self.remembered += bool(memory.state.any())
        assert weights.sum().item() == pytest.approx(1)
        if isinstance(self, ActorCritic):
            parameters, values = self.network.heads(observations, columns["mask"], memory)
            log_prob, _ = self.network.distribution.log_prob_and_entropy(parameters, columns["action"])
            torch.testing.assert_close((log_prob, values[:, 0]), (columns["log_prob"], outputs[:, -1]))
        else:
            torch.testing.assert_close(self.network(observations, outputs > -1e30, memory), outputs)

    def after_update(self, observations):
        rows = torch.cat([seen[weights > 0] for seen, weights, _, _ in self.pending])
        assert len(rows) == len(rows.unique(dim=0)) == self.expected_rows
        for seen, weights, memory, columns in self.pending:
            super().update(seen, weights, memory=memory, **columns)
        super().after_update(observations)


@pytest.mark.parametrize(
    ("agent", "kind", "group_sizes", "steps", "wait_steps", "minibatches", "padded"),
    [
        (ActorCritic, "gru", [2, 1], 7, 0, 2, True),
        (ActorCritic, "lstm", [1, 2], 9, 0, 7, False),  # sequences are cut in time as well
        (ActorCritic, "lstm", [2], 1, 0, 2, True),
        (ActorCritic, "gru", [1, 1], 3, 20, 1, True),
        (PQN, "lstm", [2, 2], 8, 0, 2, True),
    ],
)
def test_learning_starts_from_the_outputs_that_acted(agent, kind, group_sizes, steps, wait_steps, minibatches, padded):
    """Across masks, time limits, episodes of one step, groups, and rollouts whose updates changed the weights."""
    torch.manual_seed(0)
    (encoder, other), layers = (
        [nets.MLP(nets.Flatten([3]), [5]) for _ in "ab"],
        [nets.Recurrent(kind, 5, 4) for _ in "ab"],
    )
    if agent is PQN:
        network, options = nets.QNetwork(encoder, 3, recurrent=layers[0]), {"epsilon": constant(0.5)}
    else:
        parts = {"critic_encoder": other, "recurrent": layers[0], "critic_recurrent": layers[1]}
        network, options = (
            nets.ActorCriticNetwork(encoder, Categorical(3), observations=nets.RunningMoments((3,)), **parts),
            {},
        )
    agent = type("Spy", (Checking, agent), {})(network, nets.Adam(network.parameters(), 0.05), **options)
    tags, rng = iter(range(9)), np.random.default_rng(0)
    groups = [ResumableEnvs(GymVector([Tagged(next(tags)) for _ in range(size)]), rng) for size in group_sizes]
    rollout = Rollout(steps, sum(group_sizes), (3,), np.float32, wait_steps=wait_steps)
    loop = RolloutLoop(groups, agent, rollout, minibatches=minibatches, rng=rng, graphs=False, padded=padded)
    list(zip(range(40), loop, strict=False))
    assert loop.updates > 3
    assert agent.remembered > 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = remembering(
        "lstm", **{"model.hidden": [8], "rollout.steps": 8, "rollout.epochs": 4, "rollout.minibatches": 1}
    )
    out = tmp_path_factory.mktemp("recall")
    return drl.train("ppo", Recall, steps=3000, out=out, quiet=True, optimizer={"learning_rate": 0.02}, set=settings)


def test_it_learns_what_needs_a_memory(trained):
    assert trained.config.network == "mlp"
    assert drl.evaluate(trained, Recall, episodes=40).mean == 1  # more episodes than environments, which are reused
    assert drl.evaluate(trained, Recall, episodes=40, sample=True).mean > 0.8
    assert "has a memory" in drl.show(trained, env=Recall)


def test_a_policy_remembers_until_it_is_reset(trained):
    policy = drl.load(trained)
    fresh = policy.value(3)
    for cue in (0, 1):
        policy.act(cue)
        policy.act(2)
        assert policy.value(3) == policy.value(3) != fresh
        assert policy.probabilities(3).argmax() == policy.act(3) == cue
        policy.reset()
        assert policy.value(3) == fresh

    for observations in ([0, 1, 0], [2, 2, 2]):
        policy.act_batch(observations)
    policy.reset([False, False, True])
    with pytest.raises(drl.UserError, match="remembers 3 episodes, and was given 1"):
        policy.act(2)
    with pytest.raises(drl.UserError, match="a flag for each of the 3 episodes"):
        policy.reset([2])
    for observations in ([2, 2, 1], [2, 2, 2]):
        policy.act_batch(observations)
    assert policy.act_batch([3, 3, 3]).tolist() == [0, 1, 1]


def test_a_videos_overlay_shows_the_probabilities_that_acted(trained, monkeypatch):
    shown, bars = [], recording._Panel._bars
    monkeypatch.setattr(
        recording._Panel, "_bars", lambda *given: shown.append((given[1].given, bars(*given)[1])) or ("", [])
    )
    drl.watch(trained, "play.mp4", Recall, overlay=True)
    policy = drl.load(trained)
    assert len(shown) > 2
    for observation, rows in shown:
        assert [number for _, number, _ in rows] == pytest.approx(policy.probabilities(observation, [1, 1, 0])[:2])
        policy.act(observation)


def test_an_exported_policy_takes_and_gives_its_state(trained):
    session, policy = onnxruntime.InferenceSession(drl.export(trained, "policy.onnx")), drl.load(trained)
    assert [(given.name, given.shape) for given in session.get_inputs()][1] == ("state", ["batch", 32])
    state = np.zeros((3, 32), np.float32)
    for observations in np.array([[0, 1, 1], [2, 2, 2], [3, 3, 3]]):
        expected = policy.network.predict(policy.encode_batch(observations), state=torch.from_numpy(state))
        actions, state = session.run(["action", "next_state"], {"observation": observations, "state": state})
        np.testing.assert_allclose(state, expected["state"].detach(), atol=1e-5)
    assert actions.tolist() == [0, 1, 1]


def test_init_from_keeps_a_memory_where_it_can(trained):
    same = drl.train("a2c", Recall, steps=1, init_from=trained, out="same", quiet=True)
    assert (same.config.model.recurrent, same.score) == ("lstm", 1)
    request = Request("ppo", [{"env": Recall, "init_from": trained, "model": {"recurrent": "none"}}], ())
    fit = request.resolve().fit(request.start, request.source.spaces)
    assert (fit.keeps_policy, fit.fresh) == (False, ["actor", "critic"])  # though their shapes are the same
    assert Request("dqn", [{"env": Recall, "init_from": trained}], ()).resolve().model.recurrent == "none"


class Normed(nets.Encoder):
    def __init__(self, spaces):
        super().__init__()
        self.features, self.layers = 4, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize(
    ("recipe", "env", "kind", "options"),
    [("ppo", "Pendulum-v1", "lstm", {}), ("pqn", "CartPole-v1", "gru", {"network": Normed})],
)
def test_a_split_run_ends_with_the_same_bits(recipe, env, kind, options):
    settings = remembering(
        kind, **{"envs.groups": 2, "max_episode_steps": 9, "horizon_steps": 100, "machine.graphs": False}
    )
    for out, steps in (("whole", 100), ("split", 45), ("split", 100)):
        train(env, recipe, settings, out=out, steps=steps, **options)
    assert_same_state("whole", "split")


@pytest.mark.parametrize(("recipe", "kind"), [("ppo", "lstm"), ("pqn", "gru")])
def test_tapes_and_graphs_give_the_same_bits_as_eager_calls(recipe, kind, request, monkeypatch, caplog):
    settings, replayed, replay = remembering(kind, max_episode_steps=6), set(), Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: (replayed.add(tape), replay(tape)))
    train("CartPole-v1", recipe, settings | {"machine.graphs": False}, out="eager", steps=80)
    train("CartPole-v1", recipe, settings, out="taped", steps=80)
    request.getfixturevalue("stand_in_cuda")
    train("CartPole-v1", recipe, settings, out="captured", steps=80)
    assert (len(replayed) >= 2, StandInGraph.replays > 20, "could not be" in caplog.text) == (True, True, False)
    assert_same_state("eager", "taped")
    assert_same_state("eager", "captured")


@pytest.mark.parametrize("recipe", ["dqn", "a3c", "reinforce", "q-learning"])
def test_other_algorithms_say_what_to_use(recipe):
    with pytest.raises(drl.UserError, match=f"model.recurrent is for ppo, a2c and pqn, and not {recipe}"):
        drl.train(recipe, "CartPole-v1", model={"recurrent": "gru"})


def test_settings_that_need_a_memory_or_cannot_have_one():
    with pytest.raises(drl.UserError, match=r"recurrent_size has no effect without model\.recurrent"):
        drl.train("ppo", "CartPole-v1", model={"recurrent_size": 8})
    with pytest.raises(drl.UserError, match="a table has no memory"):
        drl.train("pqn", Recall, network="tabular", model={"recurrent": "gru"})
    with pytest.raises(drl.UserError, match=r"Did you mean model\.recurrent\?"):
        drl.train("ppo", Recall, recurrent="gru")
    with pytest.raises(drl.UserError, match="is a recurrent policy"):
        train(Recall, "ppo", remembering(), steps=1)
        drl.train("td-prediction", Recall, classic={"policy": "run"}, out="values")
