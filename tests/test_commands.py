import json
import os
import re
import runpy
import shlex
import signal
import sys
from pathlib import Path

import pytest
from support import ROOT, flags, python, train
from toy_envs import FakeAle

import drl
from drl import cli
from drl.run import machine
from drl.run.progress import ProgressDisplay


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command, or a script, in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    usual = signal.getsignal(signal.SIGTERM)

    def call(*arguments, script=None):
        monkeypatch.setattr(sys, "argv", ["drl", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(ROOT / "scripts" / script, run_name="__main__") if script else cli.main()
        return stop.value.code, *capsys.readouterr()

    yield call
    signal.signal(signal.SIGTERM, usual)


def test_the_scripts_train_and_evaluate_and_the_advice_works(run):
    folder = "my run; [red]$HOME"
    status, out, _ = run(
        "dqn", "--env", "CartPole-v1", "--steps", "0.3k", "--out", folder, *flags({}), script="train.py"
    )
    assert status == 0
    advice = [shlex.split(line) for line in out.splitlines() if line.startswith("  ")]
    assert [line[:3] for line in advice] == [
        ["drl", "eval", folder], ["tensorboard", "--logdir", folder], ["drl", "resume", folder],
    ]  # fmt: skip
    assert run(*advice[2][1:])[0] == 0
    assert drl.load(folder).steps >= 600

    status, out, _ = run(folder, "--episodes", "3", "--seed", "1", "--json", script="evaluate.py")
    expected = drl.evaluate(folder, episodes=3, seed=1)
    assert json.loads(out) == {
        "mean": expected.mean, "std": expected.std, "returns": expected.returns, "lengths": expected.lengths,
        "capped": 0, "env": "CartPole-v1", "protocol": None,
    }  # fmt: skip


def test_a_module_in_the_current_folder_is_found_and_its_prints_stay_out_of_json(run):
    Path("chatty_envs.py").write_text("import toy_envs\nprint('hello')")
    assert run("train", "dqn", "--env", "chatty_envs:Trap-v0", "--steps", "50", "--out", "run", *flags({}))[0] == 0
    del sys.modules["chatty_envs"]
    _, out, err = run("eval", "run", "--json", "--episodes", "1", "--import", "chatty_envs")
    assert (len(json.loads(out)["returns"]), err) == (1, "hello\n")


@pytest.mark.parametrize(
    "line",
    [
        "train dqn",
        "train nothing --env pong",
        "train dqn --env pong --num-envs 0",
        "train dqn --env pong --seed -1",
        "train dqn --env pong --set env_options.frameskip=0",
        "train dqn --env pong --set replay.capacity=3",
        "train dqn --env combat",
        "resume nowhere",
        "eval nowhere",
        "eval .",
    ],
)
def test_a_mistake_gets_status_2_and_one_line(run, line, tmp_path):
    status, out, err = run(*line.split(), *(["--quiet"] if line.startswith("train") else []))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert list(tmp_path.iterdir()) == []


def test_list_names_every_recipe(run):
    status, out, _ = run("list")
    assert (status, [line.split()[0] for line in out.splitlines()]) == (0, ["dqn", "dqn-nature", "pong"])


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_quick_commands_do_not_import_torch(argument):
    result = python(f"import sys, drl.cli\ntry: drl.cli.main([{argument!r}])\nfinally: print('torch' in sys.modules)")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "False")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(terminal, capsys, monkeypatch):
    monkeypatch.setattr("drl.run.progress._LINE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    display = ProgressDisplay()
    display.show(1000, 7000, 18.25, 100)
    display.say("[red]as typed")
    display.close()
    shown = capsys.readouterr().err
    assert "1,000/7,000 steps  score 18.2  100 steps/s  0:01:00 left" in shown
    assert "[red]as typed" in shown
    assert ("\x1b[" in shown) == terminal


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_respect_cpu_affinity(monkeypatch):
    threads = []
    monkeypatch.setattr(
        "drl.envs.atari.AtariVectorEnv", lambda *a, **k: threads.append(k["num_threads"]) or FakeAle(*a, **k)
    )
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert machine.usable_cores() == 1
        train("pong", steps=20, max_episode_steps=20, set={"machine.threads": 0})
    finally:
        os.sched_setaffinity(0, allowed)
    assert set(threads) == {1}


def test_container_limits_count(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(machine, "_control_groups", lambda file: [tmp_path])
    assert machine.usable_cores() == 1
    assert machine.free_host_bytes() < 1000


def test_the_python_examples_in_the_manual_run():
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 3
    for example in examples:
        exec(example.replace("steps=100_000", "steps=2000"), {})
