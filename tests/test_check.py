"""`drl check` passes a sound machine, and each of its checks catches the fault that it is there for."""

from functools import partial

import pytest
import torch
from toy_envs import FakeAle

from drl import cli
from drl import diagnostics as check
from drl.diagnostics import Bench, correctness, speed
from drl.diagnostics.bench import CheckFailed
from drl.envs.ale import atari
from drl.memory import Replay
from drl.nets import layers, optimizers
from drl.runtime import capture

TINY = {"network": "cnn", "model.channels": [2, 2, 2], "model.hidden": [8], "dqn.batch_size": 2, "num_envs": 2}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(atari, "AtariVectorEnv", FakeAle)
    monkeypatch.setattr(check, "Bench", partial(Bench, settings=TINY))
    monkeypatch.setattr(speed, "TRAINING_SECONDS", 0)
    monkeypatch.setattr(speed, "EMULATOR_SECONDS", 0)


def run_command(*arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main(["check", *arguments])
    return ended.value.code


def test_a_sound_machine_passes(capsys):
    assert run_command("--device", "cpu") == 0
    heading, *lines = capsys.readouterr().out.splitlines()
    assert heading.startswith("Checking dqn-fast on ALE/Breakout-v5, with cpu")
    assert [line[:2] for line in lines] == ["ok"] * 5
    assert "of the emulators' limit" in lines[-1]


def test_a_failure_gives_status_1_and_the_other_checks_still_run(monkeypatch, capsys):
    def crash(bench):
        raise RuntimeError("CUDA error: no kernel image\nand much advice")

    monkeypatch.setattr(check, "_CHECKS", {"First": crash, "Second": lambda bench: "fine"})
    assert run_command("--device", "cpu") == 1
    assert capsys.readouterr().out.splitlines()[1:] == [
        "FAILED First: RuntimeError: CUDA error: no kernel image",
        "ok     Second: fine",
    ]


def test_an_unknown_device_is_refused(capsys):
    assert run_command("--device", "tpu") == 2
    assert "device cannot be 'tpu'" in capsys.readouterr().err


def after(monkeypatch, owner, name, spoil):
    original = getattr(owner, name)

    def spoiled(self, *arguments):
        result = original(self, *arguments)
        spoil(self, result)
        return result

    monkeypatch.setattr(owner, name, spoiled)


def flip_a_bit(replay, _):
    replay._frames[::2, 0, 5, 5] ^= 1


def bend_fast_convolutions(layer, features):
    features *= 1 + torch.backends.mkldnn.enabled * torch.arange(features.shape[-1])


def lose_momentum(optimizer, _):
    torch._foreach_zero_(next(iter(optimizer._slots.values())))


@pytest.mark.parametrize(
    ("name", "owner", "method", "spoil"),
    [
        ("frames_survive", Replay, "load_state_dict", flip_a_bit),
        ("update_agrees", layers.PixelConv, "forward", bend_fast_convolutions),
        ("split_equals_whole", optimizers.Optimizer, "load_state_dict", lose_momentum),
    ],
)
def test_planted_faults_are_caught(name, owner, method, spoil, monkeypatch):
    after(monkeypatch, owner, method, spoil)
    with pytest.raises(CheckFailed):
        getattr(correctness, name)(Bench("cpu", TINY))


@pytest.mark.usefixtures("stand_in_cuda")
@pytest.mark.parametrize(("fault", "message"), [("stale", "parts of the state differ"), ("refused", "not be captured")])
def test_faulty_graphs_are_caught(fault, message, monkeypatch):
    def capture_badly(runner):
        if fault == "stale":
            runner._replay = lambda: None
        else:
            runner._capturer.give_up(RuntimeError("no graphs here"))

    monkeypatch.setattr(capture._CudaGraph, "_capture", capture_badly)
    with pytest.raises(CheckFailed, match=message):
        correctness.captured_equals_eager(Bench("cpu", TINY))
