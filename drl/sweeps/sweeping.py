"""`drl sweep`: environments × seeds × settings, checked in full, trained on Ray, and reported."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import filelock

from drl.config.overrides import from_assignments, merge, read_count
from drl.core.errors import UserError
from drl.core.extras import require_extra
from drl.core.spelling import option
from drl.envs import EnvFunction
from drl.envs.names import module_list
from drl.experiments.request import RecipeName
from drl.reports import output
from drl.reports.atari import game_set
from drl.reports.reporting import Report, report
from drl.runtime import machine, ranks
from drl.storage.folder import Run, user_path
from drl.sweeps.plan import Plan, refuse_idle_settings
from drl.sweeps.variations import Point, Variations, edge_points, grid_points, read_space, refuse_own_options
from drl.training.progress import ProgressDisplay

Env: TypeAlias = str | os.PathLike[str] | EnvFunction


@dataclass(frozen=True)
class Sweep:
    """What `drl.sweep` returns. It can stand for its folder, as in `drl.report(sweep, out)`.

    Attributes:
        path: The sweep's folder.
        runs: A `Run` for each run that finished.
        failures: The reason for each failed run, by the run's folder.
        best: A search's best settings by their dotted keys, or None.
        report: The `Report`, or None if no run finished.
    """

    path: Path
    runs: list[Run]
    failures: dict[Path, str]
    best: Point | None
    report: Report | None

    def __fspath__(self) -> str:
        return str(self.path)


def sweep(
    recipe: RecipeName,
    env: Env | Iterable[Env] | None = None,
    *,
    seeds: int | str,
    out: str | os.PathLike[str],
    address: str | None = None,
    grid: Variations = (),
    search: Variations = (),
    trials: int | str = 20,
    trials_at_once: int | str = 4,
    cores: int | str | None = None,
    gpus: float | None = None,
    retries: int | str = 3,
    keep_replay: bool = False,
    set: Iterable[str] | Mapping[str, Any] = (),
    imports: Collection[str] = (),
    quiet: bool = False,
    **settings: Any,
) -> Sweep:
    """Trains environments × seeds × settings on Ray, and writes a report. Returns a `Sweep`.

    It needs the `sweep` extra. If `out` already holds the sweep, the sweep continues.

    Args:
        recipe: As in `train`.
        env: An id, a function, or a list of them. "atari-5" and "atari-57" stand for sets of games.
        seeds: Trains the seeds from 0 to `seeds - 1`.
        out: The folder for the runs and the report.
        address: "auto", or the "HOST:PORT" of a Ray cluster's head. By default Ray starts on this machine.
        grid: Values to try in every combination, as in `{"dqn.n_step": [1, 3]}`.
        search: Ranges or lists for Optuna to choose from, as in `{"gamma": "0.9..0.999"}`.
        trials: How many settings a search tries.
        trials_at_once: How many of a search's trials run at a time.
        cores: CPU cores for each run. The default is an even share.
        gpus: Each run's share of one GPU, from 0.01 to 1. It implies `device="cuda"`.
        retries: How often a run restarts from its checkpoint, after a crash or the loss of its node.
        keep_replay: Keeps the replay of each finished run, so that the run can be extended.
        set, imports, quiet, settings: As in `train`.
    """
    if "callback" in settings:
        raise UserError("A sweep's runs train in other processes, so it takes no callback. Read each run.history.")
    if ranks.launch().size > 1:
        raise UserError("A sweep starts its own processes. Run it without torchrun.")
    require_extra("sweep", "ray", "optuna")
    from drl.sweeps.cluster import require_reachable
    from drl.sweeps.pool import Pool
    from drl.sweeps.search import require_one_scale, run_search

    seeds, trials = _positive("seeds", seeds), _positive("trials", trials)
    at_once, retries = _positive("trials_at_once", trials_at_once), read_count("retries", retries)
    cores = None if cores is None else _positive("cores", cores)
    if gpus is not None and not 0.01 <= gpus <= 1:
        raise UserError(f"gpus cannot be {gpus}: it is a run's share of one GPU, from 0.01 to 1.")
    typed = {key: value for key, value in settings.items() if value is not None}
    changes = [{"device": "cuda"} if gpus else {}, typed, *from_assignments(set)]
    refuse_own_options(merge(*changes))
    space = read_space(search)
    if space and grid:
        raise UserError(f"Use either {option('grid')} or {option('search')}. A search takes lists of values too.")

    folder = user_path(out)
    marker = output.marker_of(folder, "sweep")
    output.marker_of(folder / "report", "report")
    modules = module_list(imports)
    plan = Plan(recipe, _environments(env), seeds, changes, modules, folder, on_cluster=address is not None)
    points = edge_points(space) if space else grid_points(read_space(grid))
    batches = [plan.jobs(point) for point in points]
    for point, batch in zip(points, batches, strict=True):
        if not all(job.finished() for job in batch):
            plan.rehearse(point)
    jobs = [job for batch in batches for job in batch]
    refuse_idle_settings(jobs)
    if space:
        require_one_scale(jobs)
    if address is not None:
        require_reachable(address)
    elif cores and cores > machine.usable_cores():
        raise UserError(f"cores cannot be {cores}: this machine offers {machine.usable_cores()}.")

    say = ProgressDisplay(quiet, bar=False).say
    runs_at_once = len(batches[0]) * min(trials, at_once) if space else len(jobs)
    best = None
    with _locked(marker):
        with Pool(address, runs_at_once, cores, gpus, retries, keep_replay, say) as pool:
            if space:
                best = run_search(plan, pool, space, trials, at_once)
            else:
                say(f"{sum(job.finished() is None for job in jobs)} of {len(jobs)} runs to train, in {folder}.")
                pool.submit(jobs)
                pool.wait_for(jobs)
        runs = [pool.finished[path] for path in sorted(pool.finished)]
        return Sweep(folder, runs, pool.failures, best, report(folder, folder / "report") if runs else None)


def _positive(name: str, value: int | str) -> int:
    if (count := read_count(name, value)) < 1:
        raise UserError(f"{name} cannot be {value!r}: it should be at least 1.")
    return count


def _environments(env: Env | Iterable[Env] | None) -> list[Env | None]:
    """None stands for the recipe's own."""
    given = list(env) if isinstance(env, Iterable) and not isinstance(env, str) else [env]
    envs: list[Env | None] = []
    for one in given or [None]:
        games = game_set(one) if isinstance(one, str) else None
        envs += games or [one]
    return envs


@contextmanager
def _locked(marker: Path) -> Iterator[None]:
    output.claim(marker)
    try:
        lock = filelock.FileLock(marker.with_name(".lock"), timeout=0).acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another sweep is running in {marker.parent}. Stop it, or use another {option('out')}."
        ) from None
    with lock:
        yield
