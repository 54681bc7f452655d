"""A run's folder: its layout, and the rules that keep one run from overwriting anything else."""

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from drl.algorithms import Algorithm
from drl.algorithms.registry import validate_saved
from drl.config.plugins import home_of, named_parts
from drl.config.recipes import read_toml
from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.core.spelling import option, spells_flags
from drl.envs.names import FUNCTION_PREFIX, MAZE_SUFFIXES, module_of, without_checksum
from drl.runtime import ranks
from drl.storage.checkpoint import Checkpoints
from drl.storage.files import PARTIAL_SUFFIX, write_atomically
from drl.storage.history import History
from drl.storage.record import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STARTING_SECONDS = 5


class FolderInUse(UserError):
    """Another process has it."""


@dataclass(frozen=True, repr=False)
class Run:
    """What `drl.train` and `drl.resume` return. It can stand for its folder, as in `drl.load(run)`.

    Attributes:
        path: The run's folder.
        config: All of its settings, as in `run.config.gamma`. `config.model_dump()` gives them as a dict.
        steps: Environment steps so far, summed over all environments.
        updates: Gradient steps, or a classic agent's updates.
        seconds: Time spent training, evaluating and saving, summed over all of the run's starts.
        steps_per_second: `steps` divided by `seconds`.
        score: The mean return of its last evaluation, in `eval_env` if it has one. None with `eval.episodes = 0`.
    """

    path: Path
    config: Algorithm
    steps: int
    updates: int
    seconds: float
    steps_per_second: float
    score: float | None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        score = "" if self.score is None else f", score {format_number(self.score)}"
        return f"Run({self._title}: {self.steps:,} steps{score}, in {self.path})"

    @property
    def _title(self) -> str:
        return f"{self.config.recipe} on {without_checksum(self.config.env)}"

    @property
    def history(self) -> History:
        """The curves by TensorBoard tag. `run.history["episode/return"]` is (steps, values), each in shape [point]."""
        return History(self.path)

    def plot(self, path: str | os.PathLike[str] | None = None, *, tags: str | Sequence[str] = ()) -> "Figure":
        """Draws curves against steps, and returns the Matplotlib figure.

        Args:
            path: A .png, .svg, .pdf or .jpg to write. Without one, a notebook shows the figure and a script opens a
                window. With no display, it is written to curves.png in the run's folder.
            tags: The curves. Default: the scores of training and of evaluation.
        """
        from drl.storage.figures import plot_history  # Matplotlib is slow to import

        if isinstance(path, str) and not Path(path).suffix and path in self.history:
            raise UserError(f"plot's first argument is a file. For that curve, write run.plot(tags={path!r}).")
        file = None if path is None else user_path(path)
        return plot_history(self.path, self._title, file, [tags] if isinstance(tags, str) else tags)


def default_name(recipe: str, env: str, seed: int) -> str:
    return file_name(f"{recipe}-{Path(env).stem if env.lower().endswith(MAZE_SUFFIXES) else env}-{seed}")


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)  # valid on Windows too


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A name that the system cannot take is refused."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        expanded.exists()
    except OSError as error:
        raise UserError(f"Cannot use {expanded}: {error.strerror}.") from error
    return expanded


def output_path(given: str | os.PathLike[str]) -> Path:
    """Where a user asked for a file, once it is known that one can go there."""
    path = user_path(given)
    user_path(f"{path}{PARTIAL_SUFFIX}")
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: give a file's name, in a folder that exists.")
    return path


def own_modules(config: Algorithm) -> list[str]:
    """The user's, which the run's environment, algorithm, network and loss come from."""
    modules = [module_of(config.env), module_of(config.eval_env), *map(home_of, named_parts(config.model_dump()))]
    return list(dict.fromkeys(filter(None, modules)))


def command_for(command: str, path: Path, config: Algorithm, *options: str) -> str:
    """What to type to use a run: a command, quoted for a shell, or a call."""
    modules = own_modules(config)
    size = config.ranks if command == "resume" else 1
    if not spells_flags():
        names = {"env": config.env, "eval_env": config.eval_env} if command == "resume" else {"env": config.scored_env}
        env = [f"{key}=..." for key, name in names.items() if name.startswith(FUNCTION_PREFIX)]
        imports = [option("imports", modules)] if modules else []
        call = f"drl.{command}({', '.join([repr(str(path)), *env, *imports, *options])})"
        return f"{call}, in a script that torchrun starts on {size} ranks" if size > 1 else call
    folder = f"./{path}" if str(path).startswith("-") else str(path)
    words = ["drl", command, folder, *(word for module in modules for word in ("--import", module))]
    return " ".join([shlex.join([*(_torchrun(size) if size > 1 else []), *words]), *options])


def _torchrun(size: int) -> list[str]:
    """The words before `drl`. A run on several machines is started as it was before."""
    launch = ranks.launch()
    is_spread = launch.local_size < launch.size == size
    return ["torchrun", *(["..."] if is_spread else ["--nproc-per-node", str(size)]), "-m"]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self.config = self.path / "config.toml"
        self.request = self.path / "request.json"
        self.policy = self.path / "policy.safetensors"
        self.best = self.path / "best.safetensors"
        self.initial = self.path / "initial.safetensors"  # a copy of what `init_from` named
        self.summary = self.path / "summary.json"
        self.state = self.path / "state"
        self._lock = self.state / "lock"

    def kept_policy(self, steps: int) -> Path:
        return self.path / "policies" / f"step-{steps:010d}.safetensors"  # the zeros sort the names by step

    def holds_run(self) -> bool:
        return self.config.is_file() and (self.state.is_dir() or self.policy.exists())

    def wait_for_run(self) -> bool:
        """For the settings that a process writes just after it has locked the folder."""
        deadline = time.monotonic() + _STARTING_SECONDS
        while not self.holds_run() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.holds_run()

    def has_policy(self) -> bool:
        return self.policy.exists() or self.best.exists()

    def steps_saved(self) -> int:
        try:
            return int(json.loads(self.summary.read_bytes())["steps"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return 0  # the next save writes it again

    def saved_config(self) -> Algorithm | None:
        """The settings of the run that is here, or None if nothing is. Anything else here is refused."""
        if self.holds_run():
            return self.read_config()
        if self.path.exists() and not self._is_empty():
            raise UserError(f"{self.path} exists and is not a drl run. Choose another folder with {option('out')}.")
        return None

    def read_config(self) -> Algorithm:
        settings = read_toml(self.config)
        try:
            return validate_saved(settings)
        except UserError as error:
            raise UserError(f"{self.config}: {error}") from None

    def _is_empty(self) -> bool:
        """Apart from what a start leaves if it is killed before its settings are written."""
        leftovers = {self.state, self._lock, *(Path(f"{path}{PARTIAL_SUFFIX}") for path in (self.config, self.request))}
        leftovers |= {self.request} if self.state.is_dir() else set()
        return self.path.is_dir() and all(path in leftovers for path in self.path.rglob("*"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other processes out. The system frees the lock if this one dies."""
        lock = filelock.FileLock(self._lock, timeout=0)
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise FolderInUse(
                f"Another process is training in {self.path}. Stop it, or use another {option('out')}."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Use another {option('out')}.") from error
        try:
            yield
        finally:
            lock.release()

    def require_disk(self, checkpoint_bytes: int) -> None:
        existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        needed = checkpoint_bytes - sum(path.stat().st_size for path in self.state.glob("*.zst"))
        if needed > (free := shutil.disk_usage(existing).free):
            raise UserError(
                f"Checkpoints may need {needed / 1e9:.2f} GB in {self.path}, and {free / 1e9:.2f} GB is free. "
                f"Free some space, use another {option('out')}, or lower replay.capacity."
            )

    def write_config(self, config: Algorithm) -> None:
        write_atomically(self.config, config.to_toml().encode())

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary, (json.dumps(summary, indent=2) + "\n").encode())

    def result(self, config: Algorithm, record: Record) -> Run:
        return Run(
            self.path, config, record.steps, record.updates, record.seconds, record.steps_per_second, record.score
        )

    def finished(self, config: Algorithm) -> Run | None:
        """The result, if the run has gone as far as `config` asks. This needs no `state/`."""
        if not self.summary.exists():
            return None
        try:
            record = Record.from_summary(json.loads(self.summary.read_bytes()))
            return self.result(config, record) if record.is_finished(config) else None
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.summary} is damaged. Copy it again from its source.") from error

    def complete(self, config: Algorithm) -> Run | None:
        """The result, if the run is finished, has its policy, and was scored as `config` asks."""
        run = self.finished(config)
        if run is None or not self.policy.exists():
            return None
        return run if not config.eval.episodes or self.read_config().eval.scores_like(config.eval) else None

    def drop_replay(self) -> None:
        """The rest of the state is no use without it. A run that has no replay keeps its state."""
        if any(self.state.glob("loop.replay.*")):
            for path in (*Checkpoints(self.state).own_files(), self._lock):
                path.unlink(missing_ok=True)
            if not any(self.state.iterdir()):
                self.state.rmdir()
