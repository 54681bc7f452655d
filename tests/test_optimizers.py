"""PyTorch's optimisers in drl's agents, and the recipes' optimisers against PyTorch's."""

import copy
from pathlib import Path

import pytest
import stand_in
import torch
from support import as_bytes, assert_same_state, curve, saved_loop, train
from torch.optim import lr_scheduler

import drl
from drl import nets
from drl.agents import DQN, PQN, ActorCritic
from drl.algorithms import DQNAlgorithm
from drl.algorithms.actor_critic import A3CAlgorithm, ActorCriticAlgorithm
from drl.config.overrides import from_assignments
from drl.core import schedules
from drl.core.records import Transitions
from drl.experiments.request import Request
from drl.ops.distributions import Categorical
from drl.ops.value_losses import squared_loss
from drl.runtime.tape import Tape
from drl.storage.trees import read_tree, write_tree

ROWS = 6
EVEN, LEGAL = torch.full((ROWS,), 1 / ROWS), torch.ones(ROWS, 2, dtype=torch.bool)
# Muon takes only matrices, and SparseAdam only sparse gradients.
TORCH_OPTIMIZERS = sorted(
    {name for name, kind in vars(torch.optim).items() if isinstance(kind, type)} - {"Optimizer", "Muon", "SparseAdam"}
)


def new_agent(kind, make_optimizer, **options):
    torch.manual_seed(0)
    encoder = nets.MLP(nets.Flatten([3]), [4], tanh=True)
    network = nets.ActorCriticNetwork(encoder, Categorical(2)) if kind is ActorCritic else nets.QNetwork(encoder, 2)
    own = {DQN: {"batch_size": ROWS, "loss": squared_loss}, PQN: {"epsilon": schedules.constant(0)}, ActorCritic: {}}
    return kind(network, make_optimizer(network), **own[kind], **options)


def data(seed):
    numbers = torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(seed))
    return numbers[:, :3], (numbers[:, 3] > 0).long(), numbers[:, 4]


def update(agent, seed):
    seen, action, target = data(seed)
    if isinstance(agent, DQN):
        agent.update(Transitions(seen, action, target, torch.zeros(ROWS), seen, LEGAL, LEGAL))
    elif isinstance(agent, PQN):
        agent.update(seen, EVEN, action=action, target=target)
    else:
        agent.update(seen, EVEN, mask=LEGAL, action=action, log_prob=0 * target, advantage=target, returns=target)


def plain_step(network, optimizer, seed, max_norm=float("inf")):
    seen, action, target = data(seed)

    def closure():
        optimizer.zero_grad()
        outputs = network(seen)
        if isinstance(network, nets.QNetwork):
            loss = (outputs[range(ROWS), action] - target).square().mean()
        else:
            log_probs = outputs[:, :2].log_softmax(1)[range(ROWS), action]
            loss = (0.5 * (outputs[:, 2] - target).square() - target * log_probs).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), max_norm)
        return loss

    optimizer.step(closure)


def through_a_file(state):
    write_tree(Path("state"), "state", state)
    return read_tree(Path("state"), "state")


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("kind", [DQN, PQN, ActorCritic])
def test_an_agent_steps_any_torch_optimiser_as_plain_pytorch_does_and_restores_it(kind, name):
    def make(network):
        return getattr(torch.optim, name)(network.parameters(), 0.05, **({"max_iter": 3} if name == "LBFGS" else {}))

    max_norm = float("inf") if name == "LBFGS" else 0.6  # clipping would spoil its estimate of the curvature
    agent, restored, copied = (new_agent(kind, make, max_gradient_norm=max_norm) for _ in range(3))
    twin, first = copy.deepcopy(agent.network), as_bytes(agent.network.state_dict())
    reference = make(twin)
    for seed in range(2):
        update(agent, seed)
        plain_step(twin, reference, seed, max_norm)
    torch.testing.assert_close(agent.network.state_dict(), twin.state_dict())
    assert as_bytes(agent.network.state_dict()) != first

    restored.load_state_dict(through_a_file(agent.state_dict()))
    copied.load_state_dict(agent.state_dict())
    for seed in range(2, 4):
        for each in (agent, restored, copied):
            update(each, seed)
    assert as_bytes(agent.state_dict()) == as_bytes(restored.state_dict()) == as_bytes(copied.state_dict())


def two_groups(network):
    groups = [{"params": network.encoder.parameters(), "lr": 0.01}, {"params": network.head.parameters()}]
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (None, [0.01, 0.1]),
        (schedules.linear(0.1, 0.0, 100), [0.005, 0.05]),
        (schedules.linear(0.01, 0.0, 100), [0.005, 0.05]),
        (schedules.linear(0.0, 4.0, 100), [0.2, 2.0]),
    ],
)
def test_parameter_groups_keep_their_ratio_under_a_schedule(schedule, rates):
    agent = new_agent(DQN, two_groups, learning_rate=schedule)
    for steps in (0, 50):
        agent.before_update(steps)
    assert [group["lr"] for group in agent.optimizer.param_groups] == pytest.approx(rates)
    assert agent.take_metrics(50)["learning_rate"] == pytest.approx(rates[0])


SCHEDULERS = {
    "steps": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4, 4]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=10),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_takes_precedence_and_is_restored(name):
    def scheduled():
        agent = new_agent(PQN, two_groups, learning_rate=schedules.constant(7.0))
        agent.scheduler = SCHEDULERS[name](agent.optimizer)
        return agent

    agent = scheduled()
    reference = two_groups(twin := copy.deepcopy(agent.network))
    scheduler, loss = SCHEDULERS[name](reference), [1.0] * (name == "plateau")
    for seed in range(6):
        if seed == 3:
            state, agent = through_a_file(agent.state_dict()), scheduled()
            agent.load_state_dict(state)
        agent.before_update(seed)
        update(agent, seed)
        plain_step(twin, reference, seed)
        agent.scheduler.step(*loss)
        scheduler.step(*loss)
    assert agent.optimizer.param_groups[1]["lr"] == reference.param_groups[1]["lr"] != 0.1
    torch.testing.assert_close(agent.network.state_dict(), twin.state_dict())


def test_a_fused_optimiser_in_a_list_is_restored_in_its_parameters_layout():
    def with_extras():
        agent = new_agent(DQN, two_groups)
        agent.filters = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        agent.extras = [torch.optim.Adam(agent.filters.parameters(), 0.1, fused=True)]
        return agent

    def step(agent):
        agent.extras[0].zero_grad()
        agent.filters(torch.arange(18.0).view(1, 2, 3, 3)).square().sum().backward()
        agent.extras[0].step()

    step(agent := with_extras())
    (restored := with_extras()).load_state_dict(through_a_file(agent.state_dict()))
    step(agent), step(restored)
    assert torch.equal(agent.filters.weight, restored.filters.weight)


def test_what_is_no_optimiser_of_the_network_is_explained():
    with pytest.raises(drl.UserError, match=r"already built, such as torch.optim.AdamW\("):
        new_agent(DQN, lambda network: torch.optim.Adam)
    agent = new_agent(DQN, lambda network: torch.optim.Adam(copy.deepcopy(network).parameters()))
    with pytest.raises(drl.UserError, match="none of the optimiser's parameters"):
        update(agent, 0)


def with_torch_sgd(base, rate=None):
    class TorchSGD(base):
        capturable = True  # plain SGD reads nothing back, so a capture would succeed, and freeze the rate

        def build_optimizer(self, parameters):
            return torch.optim.SGD(parameters, rate or self.first_learning_rate, momentum=0.5)

    return TorchSGD


def train_own(algorithm, **settings):
    small = {"model.hidden": [8], "eval.episodes": 1, "num_envs": 4, "horizon_steps": 160}
    small |= {"dqn.warmup_steps": 40} if issubclass(algorithm, DQNAlgorithm) else {"rollout.steps": 5}
    return drl.train(algorithm, "CartPole-v1", set=small, **{"steps": 160, "quiet": True, "device": "cpu"} | settings)


@pytest.mark.parametrize("base", [DQNAlgorithm, ActorCriticAlgorithm])
def test_an_algorithms_torch_optimiser_follows_the_schedule_resumes_and_is_never_captured(base, monkeypatch):
    algorithm = with_torch_sgd(base)
    eager = train_own(algorithm, out="eager", machine={"graphs": False})
    assert saved_loop(eager)["agent"]["optimizer"]["param_groups"]["$list"]["0"]["lr"] < 2e-4
    train_own(algorithm, out="taped", steps=100)
    assert_same_state(eager, drl.resume("taped", steps=160, quiet=True))
    stand_in.install(monkeypatch)
    assert_same_state(eager, train_own(algorithm, out="graphs"))
    assert stand_in.StandInGraph.replays > 0  # acting is still captured


def test_an_algorithms_own_rate_is_kept(caplog):
    run = train_own(with_torch_sgd(DQNAlgorithm, rate=0.0078125), out="run")
    assert {rate for _, rate in curve(run, "train/learning_rate")} == {0.0078125}
    assert "optimizer.learning_rate is not used" in caplog.text


def test_a3c_refuses_a_torch_optimiser():
    with pytest.raises(drl.UserError, match=r"torch.optim's SGD cannot be shared"):
        train_own(with_torch_sgd(A3CAlgorithm), out="run")
    assert not Path("run").exists()


def resolve(*layers):
    return Request("dqn", [{"env": "CartPole-v1"}, *layers], ()).resolve()


TUNED = {"weight_decay": 0.3, "betas": (0.7, 0.9), "eps": 1e-3}


@pytest.mark.parametrize(
    ("kind", "theirs", "options"),
    [
        ("adamw", torch.optim.AdamW, TUNED),
        (torch.optim.AdamW, torch.optim.AdamW, {}),
        ("Adam", torch.optim.Adam, TUNED),
        ("sgd", torch.optim.SGD, {"weight_decay": 0.3}),
    ],
)
def test_a_recipes_optimiser_matches_pytorchs(kind, theirs, options):
    config = resolve({"optimizer": {"kind": kind, "learning_rate": 0.1, **options}})
    agent = new_agent(PQN, lambda network: config.build_optimizer(list(network.parameters())))
    reference = theirs((twin := copy.deepcopy(agent.network)).parameters(), 0.1, **options)
    for seed in range(8):
        update(agent, seed)
        plain_step(twin, reference, seed)
    torch.testing.assert_close(agent.network.state_dict(), twin.state_dict())


def test_radam_takes_pytorchs_steps_at_other_betas_once_it_moves():
    ours, theirs = (torch.zeros(3, requires_grad=True) for _ in range(2))
    optimizer, reference = nets.RAdam([ours], 0.1, betas=(0.5, 0.9)), torch.optim.RAdam([theirs], 0.1, (0.5, 0.9))
    for step in range(12):
        ours.detach().zero_(), theirs.detach().zero_()
        theirs.grad = data(step)[0][0].clone()
        optimizer.step([theirs.grad])
        reference.step()
        torch.testing.assert_close(ours, theirs * (step >= 5))


@pytest.mark.parametrize("kind", ["rmsprop", "rmsprop-uncentred", "radam"])
def test_weight_decay_is_added_to_the_gradient_of_the_other_kinds(kind):
    decayed, plain = (torch.ones(3, requires_grad=True) for _ in range(2))
    first = resolve({"optimizer": {"kind": kind, "weight_decay": 0.3}}).build_optimizer([decayed])
    second = resolve({"optimizer": {"kind": kind}}).build_optimizer([plain])
    for step in range(9):
        first.step([data(step)[0][0].clone()])
        second.step([data(step)[0][0] + 0.3 * plain.detach()])
    torch.testing.assert_close(decayed - 1, plain - 1, atol=2e-7, rtol=0)


def test_adamw_is_taped_and_resumes_exactly(monkeypatch):
    settings = {"steps": 200, "horizon_steps": 200, "optimizer": {"kind": "adamw", **TUNED}}
    eager, replayed, replay = train(out="eager", set={"machine.graphs": False}, **settings), set(), Tape.replay
    monkeypatch.setattr(
        Tape, "replay", lambda tape: (replayed.update(str(c.operator) for c in tape._calls), replay(tape))
    )
    train(**settings | {"steps": 150})
    assert_same_state(eager, train(**settings))
    assert any("fused_adamw" in operator for operator in replayed)


@pytest.mark.parametrize("text", ["[0.8, 0.9]", "0.8,0.9", "(0.8, 0.9)"])
def test_betas_may_be_typed_in_several_ways(text):
    assert resolve(*from_assignments([f"optimizer.betas={text}"])).optimizer.betas == (0.8, 0.9)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"kind": torch.optim.RMSprop}, "return it from build_optimizer"),
        ({"kind": "lion"}, "one of adam, adamw"),
        ({"betas": 0.9}, "optimizer.betas cannot be 0.9: it should be two numbers"),
        ({"betas": (0.9, 1)}, "less than 1"),
        ({"weight_decay": -1}, "optimizer.weight_decay cannot be -1"),
        ({"kind": "radam", "betas": (0.9, 0.5)}, "from 0.8"),
        ({"kind": "sgd", "betas": (0.5, 0.5)}, "optimizer.betas has no effect with optimizer.kind=sgd"),
        (torch.optim.AdamW, "it is a section"),
    ],
)
def test_bad_optimiser_settings_are_explained(optimizer, message):
    with pytest.raises(drl.UserError, match=message):
        drl.train("dqn", "CartPole-v1", optimizer=optimizer)
