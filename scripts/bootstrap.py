"""Runs a command in the project's own virtual environment, and first installs what that command needs.

    python scripts/bootstrap.py drl train pong
    python scripts/bootstrap.py pytest

Training installs only drl and its dependencies. `drl watch`, `drl export` and `drl sweep` each add their extra. Any
other program, or no command at all, adds the `dev` extra: those three, and the tools for tests and checks.

It needs nothing but Python 3.11 or later.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
RECORD = VENV / "installed.json"

# The first entry that a command starts with gives its extras. A command that is not here gets `dev`.
EXTRAS = {
    ("drl", "watch"): {"video"},
    ("drl", "export"): {"export"},
    ("drl", "sweep"): {"sweep"},
    ("drl",): set(),
    ("python", "scripts/train.py"): set(),
    ("python", "scripts/evaluate.py"): set(),
    ("tensorboard",): set(),
}


def extras_for(command: list[str]) -> set[str]:
    extras = next((extras for start, extras in EXTRAS.items() if tuple(command[: len(start)]) == start), {"dev"})
    records_clips = any("clip_steps" in word for word in command)
    return extras | {"video"} if records_clips else extras


def set_up(needed: set[str]) -> None:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    checksum = hashlib.sha256(project.encode()).hexdigest()
    try:
        record = json.loads(RECORD.read_bytes())
    except (FileNotFoundError, ValueError):
        record = {"pyproject": None, "extras": []}
    installed = set(record["extras"])
    if record["pyproject"] == checksum and ("dev" in installed or needed <= installed):
        return
    extras = sorted(installed | needed)  # pip keeps to the requirements of only those that it is given
    install(extras, project)
    RECORD.write_text(json.dumps({"pyproject": checksum, "extras": extras}))


def install(extras: list[str], project: str) -> None:
    import tomllib  # not at the top, where an older Python would fail before it is told why

    selected = f"[{','.join(extras)}]" if extras else ""
    print(f"Installing drl{selected} and its dependencies into {VENV}", file=sys.stderr)
    if not (PROGRAMS / ("pip.exe" if os.name == "nt" else "pip")).exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    # Every install keeps to dev's versions. Otherwise adding dev would replace PyTorch, and a run that had begun
    # before could not resume exactly.
    pins = VENV / "constraints.txt"
    pins.write_text("\n".join(tomllib.loads(project)["project"]["optional-dependencies"]["dev"]))
    pip = [str(PROGRAMS / "python"), "-m", "pip", "install", "--constraint", str(pins), "--editable", f".{selected}"]
    if not os.environ.get("PYTHONDONTWRITEBYTECODE"):
        pip.append("--no-compile")  # most modules are never imported, and the first import compiles the rest
    if subprocess.run(pip, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The installation failed. pip's messages above say why.")


def main(command: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python would run)
        sys.exit("drl needs Python 3.11 or later.")
    set_up(extras_for(command))
    if not command:
        return
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    program = shutil.which(command[0])
    if program is None:
        sys.exit(f"There is no command called {command[0]!r}.")
    if os.name == "nt":  # Windows cannot replace a process
        sys.exit(subprocess.run([program, *command[1:]]).returncode)
    os.execv(program, [program, *command[1:]])  # so that signals reach the command itself


if __name__ == "__main__":
    main(sys.argv[1:])
