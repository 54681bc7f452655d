"""Choosing a device, and leaving PyTorch's settings for it as they were."""

import pytest
import torch
from stand_in import StandInGraph
from support import train

from drl.algorithms import devices
from drl.algorithms import replay as placing
from drl.envs import find_env
from drl.nets import optimizers
from drl.runtime import machine
from drl.runtime.capture import Capturer


@pytest.fixture
def apple(monkeypatch):
    """A machine that reports an Apple GPU. This build of PyTorch may not be able to use one."""
    monkeypatch.setattr(machine, "has_device", lambda name: name != "cuda")
    devices.passes_trial.cache_clear()
    yield find_env("drl/Maze-v0", {"observation": "picture"}).spaces
    devices.passes_trial.cache_clear()


@pytest.mark.parametrize("fault", [None, "missing operator", "wrong arithmetic", "nan"])
def test_auto_takes_an_apple_gpu_only_after_a_trial(apple, fault, monkeypatch, caplog):
    learn, step = devices._weight_change, optimizers.Adam.step

    def faulty_step(optimizer, gradients):
        if fault == "missing operator":
            raise NotImplementedError("aten::_fused_adam_ is not implemented\nfor this device")
        gradients[0].mul_({None: 1, "wrong arithmetic": -1, "nan": torch.nan}[fault])
        step(optimizer, gradients)

    def learn_on_a_pretend_gpu(device):
        with monkeypatch.context() as patch:
            if device.type == "mps":
                patch.setattr(optimizers.Adam, "step", faulty_step)
            return learn(torch.device("cpu"))

    monkeypatch.setattr(devices, "_weight_change", learn_on_a_pretend_gpu)
    with torch.no_grad():
        chosen = [devices.choose_device(wanted, apple).type for wanted in ("auto", "auto", "mps")]
    assert chosen == (["cpu", "cpu", "mps"] if fault else ["mps"] * 3)
    assert [message.count("\n") for message in caplog.messages] == ([0] if fault else [])


def test_precision_settings_come_back_as_they_were():
    def observe():
        """What convolutions use, by themselves and under each setting for all of PyTorch."""
        seen = []
        for overall in ("ieee", "tf32", "none"):
            torch.backends.fp32_precision = overall
            seen.append(torch.backends.cudnn.conv.fp32_precision)
        return seen

    before = observe()
    with machine.torch_settings(1, tf32=True):
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
        with machine.torch_settings(1, tf32=False):
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert observe() == before
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: out of memory", True),
        ("MPS backend out of memory (MPS allocated: 9.01 GiB)", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_running_out_of_memory_is_recognised_in_every_library(message, expected):
    assert machine.is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.usefixtures("stand_in_cuda")
def test_each_loop_captures_on_a_stream_of_its_own(monkeypatch):
    streams, replay = [], StandInGraph.replay
    monkeypatch.setattr(StandInGraph, "replay", lambda graph: (streams[-1].add(graph.stream), replay(graph)))
    for out in ("first", "second"):
        streams.append(set())
        train(steps=160, out=out)
    assert [len(used) for used in streams] == [1, 1]
    assert streams[0] != streams[1]


@pytest.mark.gpu
def test_graphs_outlive_a_failed_capture_and_another_loops_end(caplog):
    device, inputs = torch.device("cuda"), torch.rand(64, 64).numpy()
    weights = torch.rand(64, 64, device=device)
    lasting, passing = Capturer(device), Capturer(device)
    sound, other = lasting(lambda x: x @ weights), passing(lambda x: x @ weights)
    reading = lasting(lambda x: x @ weights * (x.sum().item() > 0))
    for function in (sound, other, reading):
        for _ in range(5):
            function(inputs)
    passing.close()
    torch.cuda.empty_cache()
    sound(inputs)
    assert sound.result() == pytest.approx(reading.result(), rel=1e-4)
    assert (len(caplog.messages), passing.failure) == (1, None)
    assert torch.rand(1, device=device).item() < 1  # the generator is not left in its capturing state


@pytest.mark.parametrize(("wanted", "said"), [("auto", True), ("host", False)])
def test_a_replay_that_does_not_fit_on_the_gpu_is_announced(wanted, said, monkeypatch, capsys):
    """The run is on the CPU, and only the placing of its replay is told of a GPU with little memory."""
    gpu, place, note = torch.device("cuda"), placing.place_replay, placing.note_on_placement
    monkeypatch.setattr(machine, "free_bytes", lambda device: 100_000 if device == gpu else 10**9)
    monkeypatch.setattr(placing, "place_replay", lambda needed, _, wanted: place(needed, gpu, wanted))
    monkeypatch.setattr(placing, "note_on_placement", lambda wanted, replay, _: note(wanted, replay, gpu))
    train(steps=1, quiet=False, set={"replay.capacity": 10_000, "machine.replay": wanted})
    output = capsys.readouterr().err
    assert ("do not fit on the GPU" in output, "capacity=3000'] would fit" in output) == (said, said)
