"""What a user's agent keeps in its attributes comes back from a checkpoint, or the run says that it cannot."""

import enum
import logging
import threading
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from drl import nets
from drl.agents import DQN
from drl.storage.trees import read_tree, write_tree

Phase = enum.Enum("Phase", "early late")
Pair = namedtuple("Pair", "low high")


@dataclass
class Helper:
    agent: DQN
    layer: nn.Module
    calls: int = 0


def new_agent():
    network = nets.QNetwork(nets.Flatten([1]), 2)
    return DQN(network, nets.SGD(network.parameters(), 1))


def reloaded(agent, fresh):
    write_tree(Path("agent"), "state", agent.state_dict())
    fresh.load_state_dict(read_tree(Path("agent"), "state"))
    return fresh


def researchers_agent():
    agent = new_agent()
    agent.moments, agent.helper = RunningMeanStd(shape=(2,)), Helper(agent, nn.Linear(1, 1))
    agent.phase, agent.stage, agent.cache, agent.bounds = Phase.early, "warm-up", torch.ones(1), Pair(0, 1)
    agent.total, agent.scale, agent.seen = torch.tensor(0), np.float64(1), np.zeros(3, int)
    agent.memory, agent.traces = deque(maxlen=2), [torch.zeros(2)] * 2
    agent.temperatures = {"actor": nn.Parameter(torch.zeros(1))}
    agent.visits, agent.windows = defaultdict(Counter), [deque(maxlen=2), deque(maxlen=2)]
    agent.logger, agent.squash = logging.getLogger("mine"), torch.tanh
    return agent


def test_objects_text_and_containers_of_tensors_come_back(caplog):
    agent = researchers_agent()
    agent.moments.update(np.array([[1.0, 2.0], [3.0, 8.0]]))
    agent.helper.calls, agent.phase, agent.stage, agent.cache, agent.bounds = 3, Phase.late, "main", None, Pair(-2, 5)
    agent.total, agent.scale = agent.total + 0.5, agent.scale / 3
    agent.memory.extend(torch.full((2,), number) for number in (1.0, 2.0, 3.0))
    agent.traces[1] = torch.ones(2)
    agent.temperatures["actor"].data += 2
    agent.visits[1, 2]["left"] += 1
    agent.windows[0].extend([1, 2])

    fresh = researchers_agent()
    temperature = fresh.temperatures["actor"]
    reloaded(agent, fresh)
    assert (fresh.moments.var.tolist(), fresh.moments.count) == (agent.moments.var.tolist(), agent.moments.count)
    assert (fresh.helper.calls, fresh.helper.agent) == (3, fresh)
    assert torch.equal(fresh.helper.layer.weight, agent.helper.layer.weight)
    assert (fresh.phase, fresh.stage, fresh.cache, fresh.bounds.high) == (Phase.late, "main", None, 5)
    assert (fresh.total.item(), type(fresh.scale), fresh.scale) == (0.5, np.float64, 1 / 3)
    assert (torch.stack(list(fresh.memory))[:, 0].tolist(), fresh.memory.maxlen) == ([2, 3], 2)
    assert torch.stack(fresh.traces).tolist() == [[0, 0], [1, 1]]
    assert fresh.temperatures["actor"] is temperature  # an optimiser may hold it
    assert temperature.item() == 2
    assert (fresh.visits[1, 2]["left"], fresh.visits[1, 2]["right"]) == (1, 0)
    fresh.windows[0].append(3)
    fresh.seen[0] += 1
    assert list(fresh.windows[0]) == [2, 3]
    assert not caplog.text


def test_what_cannot_come_back_is_named(caplog):
    agent, fresh = new_agent(), new_agent()
    agent.guard, agent.made_later, fresh.made_later = [threading.Lock()], nn.Linear(1, 1), None
    assert reloaded(agent, fresh).made_later is None
    assert "guard holds a lock" in caplog.text
    assert "made_later starts afresh, so this resume is not exact" in caplog.text
