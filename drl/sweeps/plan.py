"""What a sweep will train. Each run is resolved here, so that a node needs no recipe or maze file."""

import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drl.algorithms import Algorithm, Resources, devices
from drl.algorithms.starting_point import StartingPoint
from drl.config.overrides import Settings, from_assignments, merge
from drl.config.plugins import given_parts, remember_parts
from drl.core.errors import UserError
from drl.core.spelling import option
from drl.envs import EnvFunction
from drl.experiments.idle_settings import IdleSettings
from drl.experiments.matching import place_in_sweep
from drl.experiments.origin import Origin
from drl.experiments.request import RecipeName, Request
from drl.storage.checkpoint import Checkpoints
from drl.storage.folder import Run, RunFolder, file_name, own_modules
from drl.sweeps.variations import Point, describe
from drl.training.env_settings import configure_source
from drl.training.startup import plan_maze

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Job:
    """All that a node needs to train one run."""

    path: Path
    config: Algorithm
    env_function: EnvFunction | None
    eval_env_function: EnvFunction | None
    modules: Collection[str]  # the user's, which the node must import
    parts: dict[str, Callable[..., Any]]  # the user's algorithms, networks and losses that were passed as objects
    memory_bytes: int  # of the host's, to reserve for it; 0 if it has finished
    origin: Origin
    idle_settings: dict[str, str]  # of those that the user gave, with the reasons
    start: StartingPoint | None  # what `init_from` names, since a node may not have the file

    def finished(self) -> Run | None:
        return RunFolder(self.path).complete(self.config)


@dataclass(frozen=True)
class Plan:
    recipe: RecipeName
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
            function = None if isinstance(env, str | os.PathLike) else env
            for job in self._seeds(self._request(env, point), function, folder):
                earlier = jobs.setdefault(job.path, job)
                if (earlier.config, earlier.env_function) != (job.config, job.env_function):
                    raise UserError(f"Two environments would share the folder {job.path}. Name them apart.")
        return list(jobs.values())

    def rehearse(self, point: Point) -> None:
        """Some mistakes show only when the parts are built. What another machine or a GPU can hold is unknown here."""
        request = self._request(self.envs[0], point)
        if request.lacks_start:  # then every run has started, or `jobs` would have refused
            return
        config = self._placed(request, request.resolve())
        if not self.on_cluster and config.device == "cpu":
            config.build_trainer(Resources(request.source)).loop.close()

    def _request(self, env: str | os.PathLike[str] | EnvFunction | None, point: Point) -> Request:
        changes = [{} if env is None else {"env": env}, *self.changes, *from_assignments(point)]
        if self.on_cluster and merge(*changes).get("device") == "cuda":  # though this machine may have none
            changes.insert(0, {"sized_for": "cuda"})
        return Request(self.recipe, changes, self.imports)

    def _seeds(self, request: Request, function: EnvFunction | None, parent: Path) -> Iterator[Job]:
        fresh_memory = 0  # worked out once, since that builds a network
        for seed in range(self.seeds):
            found = place_in_sweep(request.with_seed(seed), parent)
            config, modules = found.config, [*self.imports, *own_modules(found.config)]
            if seed == 0:
                plan_maze(config, request.source)  # refuses one that cannot be learned
            _require_continuable(found.folder, config)
            remember_parts(found.folder.path, config.model_dump())
            idle = request.idle_settings(config) if found.is_new else {}
            config = self._placed(request, config)
            if found.is_new:
                memory = fresh_memory = fresh_memory or config.host_bytes(configure_source(request.source, config))
            else:
                memory = (
                    0 if found.folder.complete(config) else config.host_bytes(configure_source(request.source, config))
                )
            path, parts = found.folder.path, dict(given_parts)
            yield Job(
                path, config, function, request.eval_function, modules, parts, memory, found.origin, idle, request.start
            )

    def _placed(self, request: Request, config: Algorithm) -> Algorithm:
        """`auto` is settled here, or a run would take a GPU that Ray has not given it."""
        if config.device != config.device_type:
            raise UserError("Ray gives each run its GPU. Use the device cuda, and choose GPUs by CUDA_VISIBLE_DEVICES.")
        if self.on_cluster and config.device == "cuda":
            return config
        device = devices.choose_device(config.device, request.source.spaces)
        return config.model_copy(update={"device": device.type})


def _folder_name(point: Point) -> str:
    """The checksum keeps apart settings whose names come out alike."""
    text = describe(dict(sorted(point.items())))
    return text and f"{file_name(text)[:_LONGEST_NAME].strip('-')}-{zlib.crc32(text.encode()):08x}"


def refuse_idle_settings(jobs: Sequence[Job]) -> None:
    """Those that have an effect in no run."""
    if idle := {
        key: why for key, why in jobs[0].idle_settings.items() if all(key in job.idle_settings for job in jobs)
    }:
        raise IdleSettings(idle)


def _require_continuable(folder: RunFolder, config: Algorithm) -> None:
    if folder.policy.exists() and not Checkpoints(folder.state).file.exists() and folder.complete(config) is None:
        raise UserError(
            f"{folder.path} cannot go further, since its replay was dropped. "
            f"Use a new {option('out')}, and {option('keep_replay', True)}."
        )
