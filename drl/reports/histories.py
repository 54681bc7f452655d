"""Finding runs, and reading from each what a report needs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drl.algorithms import Algorithm
from drl.core.errors import UserError
from drl.core.records import Array
from drl.experiments.origin import Origin
from drl.storage.events import read_points
from drl.storage.folder import Run, RunFolder


@dataclass(frozen=True, eq=False)
class History:
    path: Path
    config: Algorithm
    result: Run | None  # None until the run has finished
    origin: Origin | None
    steps: Array  # this and the next two have an entry for each training episode
    seconds: Array
    returns: Array
    code: int = 1  # which version of the user's code and data it had, among runs that are otherwise alike


def read_histories(paths: Sequence[Path]) -> tuple[list[History], list[str]]:
    """Every run in or under these folders, and a note on each that could not be read."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        if not (found := list(_runs_under(path))):
            raise UserError(f"There is no run in {path}. Give a run's folder, or a folder that holds runs.")
        folders |= {folder.path.resolve(): folder for folder in found}
    histories, mistakes = [], []
    for folder in folders.values():
        try:
            histories.append(_read(folder))
        except (UserError, OSError) as error:
            mistakes.append(str(error))
    if not histories:
        raise UserError(mistakes[0])
    return histories, [f"Left out a run: {mistake}" for mistake in mistakes]


def _runs_under(path: Path) -> Iterator[RunFolder]:
    seen = set()
    for parent, children, _ in os.walk(path, followlinks=True):
        if (place := Path(parent).resolve()) in seen:  # links may lead round in a circle
            children.clear()
            continue
        seen.add(place)
        children.sort()
        folder = RunFolder(parent)
        if folder.holds_run() or (folder.summary.exists() and (folder.config.exists() or folder.policy.exists())):
            children.clear()
            yield folder


def _read(folder: RunFolder) -> History:
    config = folder.read_config()
    points = np.array(read_points(folder.path, "episode/return"), float).reshape(-1, 3)
    result, origin = folder.finished(config), Origin.read(folder.request)
    return History(folder.path, config, result, origin, *points[np.isfinite(points).all(axis=1)].T)
