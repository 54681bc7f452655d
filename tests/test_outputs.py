"""What a user is shown and given: numbers at any scale, text in any encoding, and files that are never half written."""

import io
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from support import ROOT, contents

import drl
from drl import cli
from drl.core.formatting import format_number
from drl.storage.files import write_atomically
from drl.training.progress import ProgressDisplay

STORED = ROOT / "tests/data/format-1"
ROBOT_POLICY = ROOT / "checkpoints/pretrained/robot.safetensors"


@pytest.fixture
def command(monkeypatch):
    """Runs a command that must succeed, with its output piped as on Windows, and returns that output."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        piped = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
        with patch.object(sys, "stdout", piped), patch.object(signal, "signal"), pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        assert stop.value.code == 0
        return piped.buffer.getvalue().decode("cp1252")

    return run


def test_numbers_keep_two_decimals_or_three_significant_digits():
    shown = {80: "80.00", -0.0: "0.00", 0.5: "0.50", 0.012345: "0.0123", -1.2345e-5: "-1.23e-05", 1e9: "1000000000.00"}
    assert {value: format_number(value) for value in shown} == shown
    assert [format_number(value, trim=True) for value in (100, 39.6, np.inf, np.nan)] == ["100", "39.6", "inf", "nan"]
    for value in np.geomspace(1e-9, 1e15, 500):
        assert float(format_number(value)) == pytest.approx(value, rel=0.005, abs=0)


@pytest.mark.parametrize("cost", [1.25e-6, 1.25e9])
def test_every_command_prints_scores_and_values_at_any_scale(command, cost, capsys, monkeypatch):
    Path("maze.txt").write_text("S.G")
    costly = f"--set env_options.move_cost={cost}"
    printed = {
        r"Score (\S+) on": command(f"train q-learning --env maze.txt --steps 2000 --out run {costly}"),
        r"Score: (\S+) ±": command("eval run --episodes 1"),
        r"0 +x +(\S+)": command("show run"),
        r"^(\S+)": command(f"solve maze.txt --plot values.svg {costly}"),
        r"is (\S+)\.$": command(f"solve maze.txt {costly}"),
        r"<!-- (-\S+) -->": Path("values.svg").read_text(encoding="utf-8"),
        r"q-learning: (\S+)": command("report run --out report"),
        r'"number">(-\S+)</td>': Path("report/index.html").read_text(encoding="utf-8"),
    }
    monkeypatch.setattr("drl.training.progress._LINE_SECONDS", 0)
    ProgressDisplay().show(1, 2, -2 * cost, 1)
    printed |= dict.fromkeys(
        [r"a value of (\S+)\.", r"2,000: (\S+)", r"1/2 steps  score (\S+)"], capsys.readouterr().err
    )
    for pattern, text in printed.items():
        assert float(re.search(pattern, text)[1]) == pytest.approx(-2 * cost, rel=0.005, abs=0), pattern


def test_a_planned_value_of_zero_is_not_printed_as_its_rounding_error():
    Path("maze.txt").write_text("S...G")
    plan = drl.solve("maze.txt", env_options={"move_cost": 0.1, "exit_reward": 0.3})
    assert plan.values[1] != 0
    assert str(plan).split()[:5] == ["-0.1", "0", "0.1", "0.2", "0"]


def test_commands_print_through_an_encoding_that_lacks_their_letters(command):
    assert "Q(lambda)" in command("list")
    Path("迷路.txt").write_text("S.G")
    assert r"on \u8ff7\u8def.txt" in command("train sarsa --env 迷路.txt --steps 100 --out λ")
    assert r"over 1 episode of \u8ff7\u8def.txt" in command("eval λ --episodes 1")


@contextmanager
def full_disk(room_bytes):
    """No file can grow beyond this size, whichever library or child process writes it."""
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, usual[1]))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # an import would leave a .pyc file cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("values.png", lambda path: drl.solve("drl/RobotMaze-v0").plot(path)),
        ("learned.svg", lambda path: drl.show(ROBOT_POLICY, path)),
        ("play.mp4", lambda path: drl.watch(ROBOT_POLICY, path)),
        ("play.gif", lambda path: drl.watch(ROBOT_POLICY, path)),
        ("policy.safetensors", lambda path: drl.load(ROBOT_POLICY).save(path)),
    ],
)
def test_a_full_disk_leaves_the_earlier_file(name, write):
    Path(name).write_text("earlier")
    with pytest.raises((drl.UserError, OSError), match=r"write|too large"), full_disk(1000):
        write(name)
    assert contents(".") == {Path(name): b"earlier"}


def test_a_full_disk_leaves_the_whole_of_the_earlier_report():
    drl.report(STORED / "cartpole", "report")
    before = contents("report")
    with pytest.raises(drl.UserError, match="Cannot write the report"), full_disk(10_000):
        drl.report(STORED / "prediction", "report")
    assert contents("report") == before


def test_a_file_is_written_through_a_link():
    Path("real.txt").write_text("old")
    Path("link.txt").symlink_to("real.txt")
    write_atomically(Path("link.txt"), b"new")
    assert (Path("link.txt").is_symlink(), Path("real.txt").read_text()) == (True, "new")
