"""What a sweep will train. Each run is resolved here, so that a node needs no recipe or maze file."""

import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from drl.core.errors import UserError
from drl.envs import EnvFunction
from drl.results.variations import Point, describe
from drl.run import machine
from drl.run.assembly import build_trainer
from drl.run.checkpoint import Checkpoints
from drl.run.config import Config
from drl.run.folder import Run, RunFolder, default_path, file_name, own_modules
from drl.run.footprint import host_bytes
from drl.run.request import Request
from drl.run.settings import Settings, from_assignments, merge
from drl.run.startup import plan_maze
from drl.run.user_parts import given_parts

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Job:
    """All that a node needs to train one run."""

    path: Path
    config: Config
    env_function: EnvFunction | None
    modules: Collection[str]  # the user's, which the node must import
    parts: dict[str, Callable[..., Any]]  # the user's networks and losses that were passed as objects
    memory_bytes: int  # of the host's, to reserve for it; 0 if it has finished

    def finished(self) -> Run | None:
        return RunFolder(self.path).finished(self.config)


@dataclass(frozen=True)
class Plan:
    recipe: str | os.PathLike[str]
    envs: Sequence[str | os.PathLike[str] | EnvFunction | None]
    seeds: int
    changes: Sequence[Settings]
    imports: Collection[str]
    out: Path
    on_cluster: bool

    def jobs(self, point: Point) -> list[Job]:
        """Every environment and seed, with these settings."""
        folder = self.out / _folder_name(point)
        jobs: dict[Path, Job] = {}
        for env in self.envs:
            for job in self._seeds(self._request(env, point), env if callable(env) else None, folder):
                earlier = jobs.setdefault(job.path, job)
                if (earlier.config, earlier.env_function) != (job.config, job.env_function):
                    raise UserError(f"Two environments would share the folder {job.path}. Name them apart.")
        return list(jobs.values())

    def rehearse(self, point: Point) -> None:
        """Some mistakes show only when the parts are built. What another machine or a GPU can hold is unknown here."""
        request = self._request(self.envs[0], point)
        config = self._placed(request, request.resolve())
        if not self.on_cluster and config.device == "cpu":
            build_trainer(config, request.source, 1).loop.close()

    def _request(self, env: str | os.PathLike[str] | EnvFunction | None, point: Point) -> Request:
        changes = [{} if env is None else {"env": env}, *self.changes, *from_assignments(point)]
        if self.on_cluster and merge(*changes).get("device") == "cuda":  # though this machine may have none
            changes.insert(0, {"sized_for": "cuda"})
        return Request(self.recipe, changes, self.imports)

    def _seeds(self, request: Request, function: EnvFunction | None, parent: Path) -> Iterator[Job]:
        fresh = request.resolve()
        plan_maze(fresh, request.source)  # refuses one that cannot be learned
        modules = [*self.imports, *own_modules(fresh)]
        fresh_memory = cache(lambda: host_bytes(self._placed(request, fresh), request.source))  # it builds a network
        for seed in range(self.seeds):
            config = fresh.model_copy(update={"seed": seed})
            folder = RunFolder(parent / default_path(config).name)
            if (saved := folder.saved_config()) is not None:
                config = request.resolve(continued=saved).model_copy(update={"seed": seed})
                _require_continuable(folder, saved, config)
            config = self._placed(request, config)
            if saved is None:
                memory = fresh_memory()
            else:
                memory = 0 if folder.finished(config) else host_bytes(config, request.source)
            yield Job(folder.path, config, function, modules, dict(given_parts), memory)

    def _placed(self, request: Request, config: Config) -> Config:
        """`auto` is settled here, or a run would take a GPU that Ray has not given it."""
        if self.on_cluster and config.device == "cuda":
            return config
        device = machine.choose_device(config.device, request.source.spaces)
        return config.model_copy(update={"device": device.type})


def _folder_name(point: Point) -> str:
    """The checksum keeps apart settings whose names come out alike."""
    text = describe(dict(sorted(point.items())))
    return text and f"{file_name(text)[:_LONGEST_NAME].strip('-')}-{zlib.crc32(text.encode()):08x}"


def _require_continuable(folder: RunFolder, saved: Config, config: Config) -> None:
    if differences := saved.differences(config):
        raise UserError(f"{folder.path} holds a different run: its {'; '.join(differences[:3])}. Use another --out.")
    if folder.policy.exists() and not Checkpoints(folder.state).file.exists() and folder.finished(config) is None:
        raise UserError(
            f"{folder.path} cannot go further, since its replay was dropped. Use a new --out, and --keep-replay."
        )
