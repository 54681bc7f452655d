"""scripts/bootstrap.py in a fresh clone, with stand-ins for pip and for the programs that pip would install."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-ins are shell scripts")

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
CLONE = Path("a clone")
PIP_CALLS = CLONE / "pip-calls"
PYTHON = """
[ "$2" = pip ] || { echo python "$@"; exit; }
echo "$@" >> pip-calls
exit "${PIP_STATUS:-0}"
"""


@pytest.fixture(autouse=True)
def _clone(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for folder in ("scripts", ".venv/bin"):
        (CLONE / folder).mkdir(parents=True)
    for file in ("pyproject.toml", "scripts/bootstrap.py"):
        shutil.copy(ROOT / file, CLONE / file)
    names = ("pip", "drl", "tensorboard", "pytest", "ruff", "mypy", "lint-imports")
    for name, body in ({name: f'echo {name} "$@"' for name in names} | {"python": PYTHON}).items():
        (program := CLONE / ".venv/bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)


def bootstrap(command, **environment):
    PIP_CALLS.write_text("")
    line = [sys.executable, "-S", CLONE / "scripts/bootstrap.py", *command.split()]  # -S hides installed packages
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


def installs(command, **environment):
    """What pip was asked to install before the command ran."""
    result = bootstrap(command, **environment)
    assert (result.returncode, result.stdout.strip()) == (0, command), result.stderr
    return re.findall(r"--editable (\S+)", PIP_CALLS.read_text())


def test_training_installs_no_extra_and_later_commands_add_theirs():
    assert installs("drl train pong") == ["."]
    assert installs("python scripts/train.py pong") == installs("tensorboard --logdir checkpoints") == []
    assert installs("drl watch run --out play.gif") == [".[video]"]
    assert installs("drl export run --out run.onnx") == [".[export,video]"]
    assert installs("drl sweep ppo") == [".[export,sweep,video]"]
    assert installs("drl watch run --out play.gif") == []
    assert installs("pytest") == [".[dev,export,sweep,video]"]


@pytest.mark.parametrize("first", ["pytest", "ruff check .", "mypy", "lint-imports", "python mine.py", ""])
def test_any_other_command_installs_everything(first):
    assert installs(first) == [".[dev]"]
    assert installs("drl sweep ppo") == []


def test_dev_includes_the_extras_of_the_commands():
    def names(extra):
        return {re.match(r"[\w-]+", requirement)[0] for requirement in EXTRAS[extra]}

    assert names("video") | names("export") | names("sweep") <= names("dev")


def test_clips_of_evaluations_need_the_video_extra():
    assert installs("drl train pong --set eval.clip_steps=300") == [".[video]"]


def test_training_gets_the_versions_that_the_tests_will_ask_for():
    installs("drl train pong")
    pins = Path(re.search(r"--constraint (.*) --editable", PIP_CALLS.read_text())[1]).read_text().splitlines()
    assert pins == EXTRAS["dev"]
    assert not any("[" in pin for pin in pins)  # pip refuses a constraint that has an extra


def test_a_changed_project_is_installed_again_with_its_extras():
    installs("pytest")
    with (CLONE / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    assert installs("drl list") == [".[dev]"]


def test_a_failed_install_runs_nothing_and_is_tried_again():
    installs("drl list")
    failed = bootstrap("pytest", PIP_STATUS="1")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "The installation failed" in failed.stderr
    assert installs("drl list") == []
    assert installs("pytest") == [".[dev]"]


@pytest.mark.parametrize(("setting", "deferred"), [("", True), ("1", False)])
def test_pip_compiles_only_if_imports_would_not_keep_their_bytecode(setting, deferred):
    installs("drl list", PYTHONDONTWRITEBYTECODE=setting)
    assert ("--no-compile" in PIP_CALLS.read_text()) == deferred
