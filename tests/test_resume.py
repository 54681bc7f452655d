"""A run that is stopped and resumed must end with the same bits as one that was not."""

import errno
import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_state, command, contents, curve, flags, saved_loop, train
from toy_envs import Corridor, Unrepeatable

import drl
from drl.core.records import TimeStep
from drl.memory import Replay, replay
from drl.storage import checkpoint
from drl.storage.checkpoint import Checkpoints
from drl.storage.folder import RunFolder

ATARI = {"envs.reseed_steps": 70, "envs.groups": 2, "dqn.n_step": 3, "dqn.update_every_steps": 16}


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"num_envs": 1, "set": {"dqn.target_mix": 0.1, "optimizer.kind": "rmsprop"}}),
        ("FrozenLake-v1", {"num_envs": 3, "set": {"envs.groups": 2, "envs.reseed_steps": 20}}),
        (Corridor, {"network": "tabular", "set": {"dqn.update_every_steps": 0.7}}),
        ("BreakoutNoFrameskip-v4", {"num_envs": 3, "set": ATARI}),
    ],
)
def test_split_run(env, options):
    train(env, out="whole", steps=900, horizon_steps=500, **options)
    for steps in (500, 900) if options.get("set") is ATARI else (1, 60, 333, 500, 900):
        train(env, out="split", steps=steps, horizon_steps=500, **options)
    assert_same_state("whole", "split")
    assert Path("whole/policy.safetensors").read_bytes() == Path("split/policy.safetensors").read_bytes()
    assert curve("whole", "episode/return") == curve("split", "episode/return") != []


def test_sticky_emulators_resume_in_a_new_process():
    options = {"num_envs": 3, "max_episode_steps": 45, "set": ATARI}
    train("SpaceInvaders", out="whole", steps=900, horizon_steps=600, **options)
    train("SpaceInvaders", out="split", steps=600, **options)
    journal = saved_loop("split")["groups"]["0"]["journal"]
    assert len(journal) <= 70 + 45 + 2  # it has been reseeded, so catching up does not grow with the run
    result = command("resume", "split", "--steps", "900")
    assert (result.returncode, "not deterministic" in result.stderr) == (0, False)
    assert_same_state("whole", "split")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("trap", "status", "saved_at"),
    [
        ("SIGINT 50", 130, 5),  # in the warm-up
        ("SIGTERM 410", 143, 40),  # in an evaluation
        ("SIGKILL 640", -9, 50),
    ],
)
def test_a_signal_loses_nothing(trap, status, saved_at):
    settings = {"checkpoint.every_steps": 250, "eval.every_steps": 400, "log.every_steps": 20}
    train("toy_envs:Trap-v0", out="whole", steps=900, num_envs=2, set=settings)
    line = ["train", "dqn", "--env", "toy_envs:Trap-v0", "--steps", 900, "--num-envs", 2, "--out", "split"]
    result = command(*line, "--device", "cpu", *flags(settings), TRAP=trap)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert saved_loop("split")["steps"] // 10 == saved_at
    assert ("drl resume split --import toy_envs" in result.stderr) == (status > 0)

    drl.resume("split", imports=["toy_envs"], quiet=True)
    assert_same_state("whole", "split")
    for name in ("policy", "best"):
        assert Path(f"whole/{name}.safetensors").read_bytes() == Path(f"split/{name}.safetensors").read_bytes()
    for tag in ("episode/return", "eval/return"):
        assert curve("whole", tag) == curve("split", tag)
    steps = [step for step, _ in curve("split", "train/epsilon")]
    assert steps == sorted(set(steps))


def test_ctrl_c_in_python_saves_and_then_raises(monkeypatch):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    write_tree = checkpoint.write_tree
    monkeypatch.setattr(checkpoint, "write_tree", lambda *a: (signal.raise_signal(signal.SIGTERM), write_tree(*a)))
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train()  # signalled in the middle of a save
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual), signal.signal(signal.SIGTERM, terminate)
    assert drl.load("run").steps == saved_loop("run")["steps"] == 0


def test_a_disk_that_fills_at_any_write_leaves_the_last_checkpoint_whole(monkeypatch):
    monkeypatch.setattr(replay, "BLOCK_BYTES", 5000)
    train(out="whole", steps=600, horizon_steps=300)
    train(steps=300)
    fsync, failures = os.fsync, 0
    while True:
        writes = iter(range(1000))

        def failing(descriptor, writes=writes, fatal=failures):
            if next(writes) == fatal:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)
        try:
            train(steps=600, horizon_steps=300)
            break
        except OSError:
            failures += 1
            assert drl.load("run").steps >= saved_loop("run")["steps"] >= 300
    assert failures >= 8
    assert_same_state("whole", "run")
    assert curve("whole", "episode/return") == curve("run", "episode/return")


def test_a_larger_budget_holds_the_schedules_and_the_settings():
    first = train(steps=300)
    for steps in range(400, 900, 100):
        last = drl.resume("run", steps=steps, quiet=True)
    assert last.config == first.config.model_copy(update={"steps": 800}) == RunFolder("run").saved_config()
    assert {round(value, 6) for _, value in curve("run", "train/epsilon")} == {0.02}
    assert {round(value, 9) for _, value in curve("run", "train/learning_rate")} == {1e-5}


def test_the_saved_config_repeats_the_run():
    train(steps=300)
    drl.resume("run", steps=600, quiet=True)
    drl.train("run/config.toml", out="again", quiet=True)
    assert_same_state("run", "again")


def test_an_env_that_does_not_repeat_is_restarted_and_reported(capsys):
    train(Unrepeatable, steps=150, num_envs=3, max_episode_steps=80)
    run = train(Unrepeatable, steps=300, horizon_steps=150, num_envs=3, max_episode_steps=80, quiet=False)
    assert "not deterministic: 3 did not" in capsys.readouterr().err
    stored = saved_loop(run)["replay"]["blocks"]["0"].read()
    assert (stored["age"][::3] == 0).nonzero()[0].tolist() == [0, 51]
    assert not stored["terminal"].any()


def test_a_finished_run_says_so_and_is_left_alone(capsys):
    run = train()
    before = contents("run")
    assert train(quiet=False) == run
    assert drl.resume("run", steps=100).steps == run.steps
    assert "already finished" in capsys.readouterr().err
    assert contents("run") == before


def test_saving_and_loading_hold_no_second_copy_and_rewrite_only_what_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "BLOCK_BYTES", 2**19)
    buffer, twin = (Replay(6000, (1, 84, 84), np.uint8, 2, num_envs=100) for _ in range(2))
    flags = np.zeros(100, bool)
    frames = np.random.default_rng(0).integers(4, size=(100, 1, 84, 84), dtype=np.uint8)
    step = TimeStep(frames, np.ones((100, 2), bool), *[flags] * 8)
    for _ in range(60):
        buffer.add(step)
    files = Checkpoints(tmp_path)

    tracemalloc.start()
    files.save(buffer.state_dict())
    twin.load_state_dict(files.load())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    size = 6000 * buffer.row_bytes
    assert peak < 0.2 * size
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 0.5 * size

    before = {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*.zst")}
    buffer.add(step)
    files.save(buffer.state_dict())
    after = {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*.zst")}
    assert len(after) == len(before) > 50
    assert len(after.items() - before.items()) == 2
