import io
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from support import ROOT, flags, python, train
from toy_envs import FakeAle

import drl
from drl import cli
from drl.runtime import machine
from drl.training.progress import ProgressDisplay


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
        "capped": 0, "env": "CartPole-v1", "protocol": None, "variant": "", "skipped_steps": 0,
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
        "solve CartPole-v1",
        "solve missing.txt",
        "solve drl/Maze-v0 --gamma 2",
        "solve drl/Maze-v0 --method guess",
        "solve drl/Maze-v0 --plot values.doc",
        "train dqn --env drl/Maze-v0 --explain",
    ],
)
def test_a_mistake_gets_status_2_and_one_line(run, line, tmp_path):
    status, out, err = run(*line.split(), *(["--quiet"] if line.startswith("train") else []))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert list(tmp_path.iterdir()) == []


def test_help_shows_each_commands_whole_summary(run):
    status, out, _ = run("--help")
    summaries = out.partition("Commands:\n")[2].splitlines()
    assert (status, len(summaries)) == (0, len(cli.app.registered_commands))
    assert not [line for line in summaries if line.endswith("...")]


def test_list_names_every_recipe(run):
    status, out, _ = run("list")
    names = (
        "a2c a3c c51 dqn dqn-fast dqn-nature drq expected-sarsa iqn mc-prediction monte-carlo pong ppo pqn q-learning "
        "qr-dqn rainbow reinforce sac sarsa td-prediction td3"
    )
    assert (status, " ".join(line.split()[0] for line in out.splitlines())) == (0, names)


def test_solve_prints_the_grid_or_json_and_draws(run):
    status, out, _ = run("solve", "drl/RobotMaze-v0", "--plot", "pictures/values.png")
    assert (status, " ".join(out.split()[:18])) == (0, "21.68 39.6 62 39.6 0 90 62 90 0 v > v v X v > > G")
    assert Path("pictures/values.png").read_bytes().startswith(b"\x89PNG")
    Path("$maze$.txt").write_text("S#.\n.G#")
    line = "solve $maze$.txt --method policy-iteration --gamma 0.5 --json --plot values.svg"
    result = json.loads(run(*line.split())[1])
    assert result["values"] == [-1.5, None, 0, -1, 0, None]
    assert (result["policy"], result["unreachable"]) == ([3, None, None, 1, None, None], [2])
    assert result["start_value"] == -1.5
    assert "Best values of $maze$.txt" in Path("values.svg").read_text(encoding="utf-8")


def test_explain_prints_true_sums_and_show_marks_illegal_moves(run):
    out = run("train", "q-learning", "--env", "drl/RobotMaze-v0", "--steps", "300", "--explain", "--out", "run")[1]
    updates = [line.split(" = ") for line in out.splitlines() if line.startswith("Q(")]
    assert len(updates) == 300
    assert all(eval(working) == pytest.approx(float(result), abs=2e-3) for _, working, result in updates)
    rows = {row[0]: row[1:] for row in map(str.split, run("show", "run", "--plot", "learned.png")[1].splitlines())}
    assert rows["state"] == ["left", "right", "up", "down", "best"]
    assert [cell == "x" for cell in rows["6"][:4]] == [True, False, False, True]
    last_update = next(result for name, _, result in reversed(updates) if name == "Q(6, right)")
    assert float(rows["6"][1]) == pytest.approx(float(last_update), abs=0.01)
    assert Path("learned.png").exists()


@pytest.mark.parametrize("line", ["--help", "list", "solve drl/Maze-v0"])
def test_quick_commands_do_not_import_torch(line):
    result = python(f"import sys, drl.cli\ntry: drl.cli.main({line.split()})\nfinally: print('torch' in sys.modules)")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "False")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(terminal, capsys, monkeypatch):
    monkeypatch.setattr("drl.training.progress._LINE_SECONDS", 0)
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
        "drl.envs.ale.atari.AtariVectorEnv", lambda *a, **k: threads.append(k["num_threads"]) or FakeAle(*a, **k)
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


@pytest.mark.parametrize("page", ["python.md", "extending.md", "optimizers.md", "tutorial.md"])
def test_the_examples_in_the_manual_run(page, run):
    """Each page runs from top to bottom. Long trainings are cut short, and every shown output is checked."""
    shutil.copytree(ROOT / "checkpoints/pretrained", "checkpoints/pretrained")
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```(python|sh)\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL)
    assert len(blocks) >= 3
    names = {"__name__": "__main__"}
    for language, code, shown in blocks:
        if language == "python":
            with redirect_stdout(io.StringIO()) as printed:
                exec(code.replace("steps=100_000", "steps=2000"), names)
            out = printed.getvalue()
        else:
            results = [run(*shlex.split(line)[1:], *shortened(line)) for line in code.splitlines()]
            assert [status for status, _, _ in results] == [0] * len(results), results
            out = "".join(out for _, out, _ in results)
        assert shown in out


def shortened(line):
    if line.startswith("drl eval"):
        return ["--episodes", "1"]
    slow = line.startswith("drl train") and any(
        name in line for name in ("dqn", "ppo", "reinforce", "pong", "Bicycle", "MountainCar")
    )
    return ["--steps", "1200", "--set", "eval.episodes=1"] if slow else []


def test_training_without_a_maze_does_not_wait_for_scipys_sparse_matrices():
    assert python("import sys, drl.api; print('scipy.sparse' in sys.modules)").stdout == "False\n"
