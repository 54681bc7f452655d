"""Moving a run between the sweep's folder and a node that shares no disk with it."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import ray

from drl.storage.checkpoint import Checkpoints
from drl.storage.files import PARTIAL_SUFFIX, sync_folder, write_atomically
from drl.storage.folder import RunFolder

Version: TypeAlias = tuple[int, int, int]

_POLL_SECONDS = 0.5


class Home:
    """An actor on the machine that has the sweep's folder. Files are named relative to their run."""

    def names(self, run: Path) -> list[str]:
        return _names(run)

    def read(self, run: Path, name: str) -> bytes:
        return (run / name).read_bytes()

    def write(self, run: Path, files: dict[str, bytes]) -> None:
        state = RunFolder(run).state
        state.mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            (run / name).parent.mkdir(exist_ok=True)  # for kept policies
            write_atomically(run / name, contents)
        sync_folder(state)

    def prune(self, run: Path, kept: list[str]) -> None:
        state = RunFolder(run).state
        unwanted = [path for path in Checkpoints(state).own_files() if path.relative_to(run).as_posix() not in kept]
        for path in unwanted:
            path.unlink()
        if all(path.name == "lock" for path in state.iterdir()):
            (state / "lock").unlink(missing_ok=True)
            state.rmdir()


def _names(run: Path) -> list[str]:
    files = (path for path in run.rglob("*") if path.is_file() and path.suffix != PARTIAL_SUFFIX)
    return sorted(path.relative_to(run).as_posix() for path in files if path.name != "lock")


@contextmanager
def working_copy(home: Any, run: Path) -> Iterator[RunFolder]:
    """A copy of the run on this node. Each of its checkpoints is sent home while training goes on."""
    with tempfile.TemporaryDirectory(prefix="drl-") as scratch:
        copy = _Copy(home, run, RunFolder(scratch))
        over = threading.Event()
        sender = threading.Thread(target=copy.send_until, args=[over], daemon=True)
        sender.start()
        try:
            yield copy.folder
        finally:
            over.set()
            sender.join()
            copy.send()


class _Copy:
    def __init__(self, home: Any, run: Path, folder: RunFolder) -> None:
        self._home, self._run, self.folder = home, run, folder
        self._state = Checkpoints(folder.state).file
        folder.state.mkdir()
        for name in ray.get(home.names.remote(run)):
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            (folder.path / name).write_bytes(ray.get(home.read.remote(run, name)))
        self._sent = {path: _version(path) for path in (folder.path / name for name in _names(folder.path))}

    def send_until(self, over: threading.Event) -> None:
        while not over.wait(_POLL_SECONDS):
            with suppress(FileNotFoundError):  # a newer checkpoint has removed a block, and is sent next time
                if _version(self._state) != self._sent.get(self._state):
                    self.send()

    def send(self) -> None:
        """The replay's blocks go first and the state last, so the checkpoint at home is always whole."""
        folder = self.folder
        if not folder.holds_run():
            return
        # Read in the reverse of the order in which a run saves, so that none is ahead of those that it vouches for.
        last = self._changed(path for path in (self._state, folder.summary) if path.exists())
        names = _names(folder.path)
        if self._state in last and last[self._state][0] != _version(self._state):
            return  # the list of blocks may belong to a newer checkpoint
        others = [folder.path / name for name in names if folder.path / name not in (self._state, folder.summary)]
        for path in (folder.config, *(path for path in others if path.parent == folder.state)):
            self._write(self._changed([path]))
        self._write(self._changed(others) | dict(reversed(last.items())))
        ray.get(self._home.prune.remote(self._run, names))

    def _changed(self, paths: Iterable[Path]) -> dict[Path, tuple[Version, bytes]]:
        versions = ((path, _version(path)) for path in paths)
        return {path: (version, path.read_bytes()) for path, version in versions if version != self._sent.get(path)}

    def _write(self, files: dict[Path, tuple[Version, bytes]]) -> None:
        if files:
            named = {path.relative_to(self.folder.path).as_posix(): contents for path, (_, contents) in files.items()}
            ray.get(self._home.write.remote(self._run, named))
            self._sent |= {path: version for path, (version, _) in files.items()}


def _version(path: Path) -> Version:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
