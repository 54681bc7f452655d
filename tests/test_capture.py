"""Captured and eager calls must agree."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stand_in import StandInGraph
from support import assert_same_state, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_envs import Corridor

from drl.loops import replay as replay_loop
from drl.runtime.capture import Capturer
from drl.runtime.tape import Tape

CPU = torch.device("cpu")


@pytest.mark.usefixtures("stand_in_cuda")
def test_the_stand_in_catches_frozen_numbers_and_host_reads():
    numbers = iter(range(10))
    frozen = Capturer(CPU)(lambda x: x + next(numbers))
    results = [frozen(np.array([10 * i])) or frozen.result().item() for i in range(6)]
    assert results == [0, 11, 22, 33, 43, 53]

    reading = (capture := Capturer(CPU))(lambda x: x * x.item())
    assert [reading(np.array([i])) or reading.result().item() for i in range(6)] == [0, 1, 4, 9, 16, 25]
    assert "cannot be captured" in capture.failure


ATARI = {"num_envs": 5, "max_episode_steps": 60}
ANNEALED = {"optimizer.learning_rate": {"start": 1e-3, "end": 1e-4}}
CASES = [
    ("CartPole-v1", {"set": {"optimizer.max_gradient_norm": 0.5, "model.dueling": True, "dqn.target_mix": 0.5}}),
    ("CartPole-v1", {"set": {"optimizer.kind": "rmsprop", "dqn.double": False, "dqn.loss": "huber"}}),
    (Corridor, {"network": "tabular", "set": {"optimizer.kind": "sgd"}}),
    (
        "pong",
        {
            **ATARI,
            "set": {
                "envs.groups": 2,
                "model.layer_norm": True,
                "model.centre_filters": True,
                "dqn.double": True,
                **ANNEALED,
            },
        },
    ),
    ("pong", {**ATARI, "recipe": "ppo", "set": {"envs.groups": 2}}),
    ("Pendulum-v1", {"recipe": "ppo", "set": {}}),
    (
        "Pendulum-v1",
        {
            "recipe": "sac",
            "set": {"model.hidden": [8, 8], "machine.precision": "bfloat16", "sac.update_every_steps": 8},
        },
    ),
    ("Pendulum-v1", {"recipe": "td3", "set": {"replay.prioritised": True, "td3.update_every_steps": 8}}),
    (Corridor, {"recipe": "reinforce", "num_envs": 2, "set": {"rollout.steps": 2}}),
    ("drl/Maze-v0", {"recipe": "pqn", "set": {"env_options.observation": "picture"}}),
    (
        "drl/Maze-v0",
        {
            "recipe": "dqn-fast",
            "network": "impala",
            "set": {
                "env_options.observation": "picture",
                "features.codes": False,  # their planes would make the update too large for a tape
                "model.spectral_norm": True,
                "model.pool": 1,
                "dqn.noisy": True,
                "dqn.update_every_steps": 16,
                "replay.prioritised": True,
                "machine.precision": "bfloat16",
            },
        },
    ),
]


def train_with(env, options, extra, **more):
    return train(env, **(options | more | {"set": options["set"] | extra}))


@pytest.mark.usefixtures("stand_in_cuda")
@pytest.mark.parametrize(("env", "options"), CASES)
def test_the_trainer_obeys_the_rules_of_graphs(env, options, caplog):
    train_with(env, options, {"machine.graphs": False}, out="eager", steps=400)
    assert StandInGraph.replays == 0
    train_with(env, options, {}, out="captured", steps=400)
    assert StandInGraph.replays > 30
    assert "could not be captured" not in caplog.text
    assert_same_state("eager", "captured")


@pytest.mark.parametrize(("env", "options"), CASES)
def test_tapes_give_the_same_bits_as_eager_calls(env, options, monkeypatch):
    replayed, replay = set(), Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: (replayed.add(tape), replay(tape)))
    train_with(env, options, {"machine.graphs": False}, out="eager", steps=400)
    assert not replayed
    train_with(env, options, {}, out="taped", steps=400)
    assert len(replayed) >= 2  # acting and learning
    assert_same_state("eager", "taped")


def test_what_a_tape_would_get_wrong_runs_eagerly():
    numbers = iter(range(10))
    for function, expected in [
        (lambda x: x + next(numbers), [0, 2, 4, 6, 8]),
        (lambda x: x + (x.item() > 2), [0, 1, 2, 4, 5]),
        (lambda x: x[x > 2].sum(), [0, 0, 0, 3, 4]),
        (lambda x: x + torch.from_numpy(np.array([next(numbers)])), [5, 7, 9, 11, 13]),
        (lambda x: x + torch.tensor([1]).add_(1), [2, 3, 4, 5, 6]),
        (lambda x: torch.rrelu(x.float(), training=True), [0, 1, 2, 3, 4]),
    ]:
        call = Capturer(CPU)(function)
        assert [call(np.array([i])) or call.result().item() for i in range(5)] == expected


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_replay_in_host_memory_gives_the_same_run(monkeypatch):
    train(out="device")
    build = replay_loop.ReplayLoop.__init__

    def build_with_host_replay(loop, *args, **kwargs):
        build(loop, *args, **kwargs)
        loop._replay_on_device = False

    monkeypatch.setattr(replay_loop.ReplayLoop, "__init__", build_with_host_replay)
    assert_same_state("device", train(out="host"))


def test_nothing_on_a_device_is_float64():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            dtypes.update(leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            return operator(*args, **(kwargs or {}))

    def with_float64():
        return gym.wrappers.DtypeObservation(gym.make("CartPole-v1"), np.float64)

    dtypes = set()
    with Watch():
        train(with_float64, steps=150, set={"machine.graphs": False})
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes
