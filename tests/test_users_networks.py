"""A user's network or loss behaves as it would in plain PyTorch, whatever modes, randomness and Python it has."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from support import ROLLOUT_RECIPES, assert_same_state, saved_loop, train
from torch import nn

import drl
from drl import nets
from drl.agents import DQN
from drl.core.records import Transitions
from drl.ops.value_losses import squared_loss
from drl.runtime.tape import Tape

EXACT_RECIPES = ["dqn", "c51", "qr-dqn", "iqn", "rainbow", "dqn-fast", "reinforce", "a2c", "ppo", "pqn"]


class Regularised(nets.Encoder):
    def __init__(self, spaces):
        super().__init__()
        self.features = 8
        self.frozen = nn.BatchNorm1d(4).eval()
        self.linear, self.norm, self.dropout = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)

    def forward(self, observations):
        return self.dropout(self.norm(self.linear(self.frozen(observations))).relu())


class Unruly(Regularised):
    """Draws from every kind of generator and counts its calls, in evaluation mode too."""

    def __init__(self, spaces):
        super().__init__(spaces)
        self.offset, self.calls = np.random.rand(), 0
        self.rng, self.torch_rng = np.random.default_rng(1), torch.Generator().manual_seed(1)
        self.register_buffer("rows", torch.zeros(()))
        self.register_buffer("lowest", torch.tensor(-torch.inf))

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        assert state == {"version": 2}

    def forward(self, observations):
        self.calls += 1
        self.rows += len(observations)
        noise = np.random.randn() + random.gauss() + torch.randn(()) + self.rng.normal()
        noise += torch.randn((), generator=self.torch_rng) + self.offset + self.calls % 3 + self.rows % 3
        return super().forward(observations + 0.01 * noise).maximum(self.lowest)


@pytest.mark.parametrize("recipe", EXACT_RECIPES)
def test_it_resumes_bit_for_bit_however_often_it_is_evaluated_and_saved(recipe):
    run = partial(train, recipe=recipe, network=Unruly, steps=180, horizon_steps=180, max_episode_steps=9, num_envs=2)
    whole = run(out="whole")
    np.random.seed(1), random.seed(1), torch.manual_seed(1)
    for steps in (140, 180):
        split = run(out="split", steps=steps, set={"eval.every_steps": 60, "checkpoint.every_steps": 110})
    assert_same_state(whole, split)
    assert whole.score == split.score

    # Statistics move once for each gradient step, and never in the layer that the user froze.
    weights = drl.load(whole).network.encoder.state_dict()
    assert weights["norm.num_batches_tracked"] == whole.updates > 2
    assert weights["frozen.num_batches_tracked"] == 0


def test_a3cs_workers_honour_modes():
    run = train(recipe="a3c", network=Regularised, steps=150, num_envs=1, set={"a3c.workers": 1})
    weights = drl.load(run).network.encoder.state_dict()
    assert (weights["norm.num_batches_tracked"], weights["frozen.num_batches_tracked"]) == (run.updates, 0)


def test_training_leaves_the_callers_generators_alone():
    def draws_after(work):
        np.random.seed(3), random.seed(3), torch.manual_seed(3)
        work()
        return np.random.rand(), random.random(), torch.rand(()).item()

    assert draws_after(lambda: drl.load(train(network=Unruly, steps=120))) == draws_after(lambda: None)


def test_updates_equal_those_of_plain_pytorch():
    network = nets.QNetwork(Regularised(None), 2)
    twin, target = copy.deepcopy(network), copy.deepcopy(network).eval()
    agent = DQN(network, nets.Adam(network.parameters(), 0.01), batch_size=6, loss=squared_loss)
    reference, legal = torch.optim.Adam(twin.parameters(), 0.01, eps=1e-8), torch.ones(6, 2, dtype=torch.bool)
    for seed in range(3):
        now, later, reward, action = torch.randn(6, 4), torch.randn(6, 4), torch.randn(6), torch.randint(2, (6,))
        torch.manual_seed(seed)
        agent.act(now[:1], legal[:1])
        agent.update(Transitions(now, action, reward, torch.full((6,), 0.9), later, legal, legal))
        torch.manual_seed(seed)
        reference.zero_grad()
        squared_loss(twin(now)[range(6), action], reward + 0.9 * target(later).amax(1).detach()).mean().backward()
        reference.step()
    # Batch normalisation cancels the bias before it, so that bias's gradient is rounding noise.
    for name in ("encoder.linear.weight", "encoder.norm.weight", "encoder.norm.running_var", "head.weight"):
        torch.testing.assert_close(network.state_dict()[name], twin.state_dict()[name])


@pytest.mark.parametrize("recipe", ["dqn", "ppo", "pqn"])
def test_modes_follow_the_users_own_train_method_and_batches_are_not_padded(recipe):
    seen = set()

    class Watchful(Regularised):
        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()
            return self

        def forward(self, observations):
            seen.add((torch.is_grad_enabled(), self.training, self.dropout.training, self.norm.training))
            if self.training and recipe in ROLLOUT_RECIPES:
                assert len(observations.unique(dim=0)) == len(observations)
            return super().forward(observations)

    train(recipe=recipe, network=Watchful, steps=200, max_episode_steps=5, set={"eval.every_steps": 110})
    assert seen == {(True, True, True, False), (False, False, False, False)}


def test_acting_and_targets_keep_trainings_precision_and_evaluation_is_float32():
    network = nets.QNetwork(nets.MLP(nets.Flatten([4]), [8]), 2, bfloat16=True)
    dtypes, now, legal = [], torch.randn(2, 4), torch.ones(2, 2, dtype=torch.bool)
    network.encoder.register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    agent = DQN(network, nets.SGD(network.parameters(), 0.1), batch_size=2, double=True)
    agent.act(now, legal)
    agent.update(Transitions(now, torch.zeros(2, dtype=torch.int64), now[:, 0], now[:, 0], now, legal, legal))
    network(now)
    assert dtypes == [torch.bfloat16] * 4 + [torch.float32]


def test_an_optimiser_takes_only_its_own_gradients():
    actor, critic = (torch.ones(1, requires_grad=True) for _ in range(2))
    actors, critics = nets.SGD([actor], 1), nets.SGD([critic], 1)
    assert actors.gradients((5 * actor * critic).sum())[0] == 5
    assert critic.grad is None
    (7 * critic).backward()
    assert critics.gradients(critic.sum())[0] == 1


@pytest.mark.parametrize("device", ["cpu", "stand-in"])
@pytest.mark.parametrize(("recipe", "section"), [("dqn", "dqn"), ("pqn", "pqn"), ("ppo", "actor_critic")])
def test_a_users_loss_runs_at_every_update(recipe, section, device, request):
    if device == "stand-in":
        request.getfixturevalue("stand_in_cuda")
    calls = []

    def counted(first, *others):
        calls.append(first.requires_grad)
        return (first - others[-1]).square()

    run = train(recipe=recipe, steps=200, set={f"{section}.loss": counted})
    assert sum(calls) == run.updates > 20


class Capturable(Regularised):
    capturable = True


class Recurrent(nets.Encoder):
    capturable = True

    def __init__(self, spaces):
        super().__init__()
        self.features, self.lstm = 8, nn.LSTM(2, 8, batch_first=True)

    def forward(self, observations):
        return self.lstm(observations.reshape(-1, 2, 2))[0][:, -1]


class Branching(Capturable):
    def forward(self, observations):
        return super().forward(observations if observations.sum() > 0 else -observations)


@pytest.mark.parametrize(("network", "taped"), [(Capturable, True), (Recurrent, None), (Branching, False)])
def test_opting_in_to_capture_changes_no_result(network, taped, monkeypatch):
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: replays.append(replay(tape)))
    eager = train(network=network, steps=200, out="eager", set={"machine.graphs": False})
    assert_same_state(eager, train(network=network, steps=200))
    assert taped is None or bool(replays) == taped


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_failed_capture_falls_back_with_one_line(caplog):
    eager = train(network=Branching, steps=200, out="eager", set={"machine.graphs": False})
    assert_same_state(eager, train(network=Branching, steps=200))
    assert saved_loop(eager)["updates"] > 20
    (line,) = caplog.messages
    assert "could not be captured" in line
    assert "\n" not in line


@pytest.mark.gpu
@pytest.mark.parametrize("network", [Regularised, Capturable])
@pytest.mark.parametrize("recipe", ["dqn", "ppo"])
def test_dropout_on_a_gpu_resumes_bit_for_bit(recipe, network):
    run = partial(train, recipe=recipe, network=network, device="cuda", steps=300, horizon_steps=300)
    run(out="split", steps=200, set={"eval.every_steps": 60})
    assert_same_state(run(out="whole"), run(out="split"))
