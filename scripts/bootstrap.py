"""Runs a command in the project's own virtual environment, and first sets that up if need be.

    python scripts/bootstrap.py drl train pong
    python scripts/bootstrap.py pytest

It needs nothing but Python 3.11 or later.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")


def set_up() -> None:
    wanted = (ROOT / "pyproject.toml").read_bytes()
    installed = VENV / "installed-pyproject.toml"
    if installed.exists() and installed.read_bytes() == wanted:
        return
    print(f"Installing drl and its dependencies into {VENV}", file=sys.stderr)
    if not (PROGRAMS / ("pip.exe" if os.name == "nt" else "pip")).exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip = [PROGRAMS / "python", "-m", "pip", "install", "--editable", ".[dev]"]
    if subprocess.run(pip, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The installation failed. pip's messages above say why.")
    installed.write_bytes(wanted)


def main(command: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python would run)
        sys.exit("drl needs Python 3.11 or later.")
    set_up()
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
