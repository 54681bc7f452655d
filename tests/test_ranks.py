"""One run on several processes, under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_same_state, contents, curve, train

import drl
from drl.algorithms import devices
from drl.core.errors import UserError
from drl.envs import find_env
from drl.experiments.request import Request


def start_node(node, port):
    launcher = [sys.executable, ROOT / "scripts" / "benchmarks" / "loopback_torchrun.py", str(port), str(node)]
    options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=1", ROOT / "tests" / "on_two_ranks.py"]
    with Path(f"node-{node}.log").open("w") as log:
        return subprocess.Popen([*launcher, *options], stdout=subprocess.PIPE, stderr=log, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_two_nodes_train_one_run():
    """The checks that need both ranks are in on_two_ranks.py. Its last run loses a rank, and torchrun restarts it."""
    with start_node(0, 0) as first, start_node(1, int(first.stdout.readline())) as second:
        try:
            statuses = [node.wait(1200) for node in (first, second)]  # only a deadlock takes so long
        finally:
            first.terminate(), second.terminate()
    assert statuses == [0, 0], "\n".join(log.read_text() for log in Path().glob("*.log"))

    assert Path("SIGKILL").exists() and Path("SIGUSR1").exists()
    for run in ("signalled", "killed"):
        assert_same_state("unbroken", run)
        assert curve(run, "episode/return") == curve("unbroken", "episode/return")

    before = contents("sac-whole")
    for go_on in (lambda: drl.resume("sac-whole", steps=900), lambda: train("Pendulum-v1", "sac", out="sac-whole")):
        with pytest.raises(UserError, match=r"trained on 2 ranks, and cannot continue on 1.*init_from"):
            go_on()
    assert contents("sac-whole") == before
    assert drl.evaluate("sac-whole", episodes=1).mean < 0
    assert train("Pendulum-v1", "sac", init_from="sac-whole", steps=50).config.ranks == 1


def pretend_launch(monkeypatch, rank, size, local_size):
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_WORLD_SIZE": local_size}
    for name, value in (place | {"TORCHELASTIC_RUN_ID": "none"}).items():
        monkeypatch.setenv(name, str(value))


def test_a_recipes_sizes_are_rounded_up_and_shared_out(monkeypatch):
    pretend_launch(monkeypatch, 0, 3, 3)
    config = Request("dqn", [{"env": "pong", "device": "cpu"}], ()).resolve()
    assert (config.ranks, config.num_envs, config.dqn.batch_size) == (3, 18, 33)
    share = config.share_of(2)
    assert (share.num_envs, share.dqn.batch_size, share.replay.capacity) == (6, 11, 333_333)
    assert share.dqn.update_every_steps == config.dqn.update_every_steps  # steps are those of all ranks


def test_a_rank_of_another_launcher_trains_alone(monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert train(steps=50).config.ranks == 1
    with pytest.raises(UserError, match="torchrun"):
        train(ranks=2)


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    spaces = find_env("pong", {}, None).spaces
    assert [str(devices.choose_device(name, spaces)) for name in ("auto", "cuda:1")] == ["cuda", "cuda:1"]
    with pytest.raises(UserError, match="no cuda:2 device"):
        devices.choose_device("cuda:2", spaces)

    pretend_launch(monkeypatch, 3, 4, 2)
    assert [str(devices.choose_device(name, spaces)) for name in ("auto", "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(UserError, match="GPU of its own"):
        devices.choose_device("cuda:0", spaces)
    pretend_launch(monkeypatch, 0, 4, 4)
    with pytest.raises(UserError, match="GPU of its own"):
        devices.choose_device("auto", spaces)
