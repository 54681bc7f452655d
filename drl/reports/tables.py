"""A report's tables, as rows that both the page and the CSV files are made from."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from drl.reports import estimates
from drl.reports.curves import Curve
from drl.reports.groups import Group, Suite

Row: TypeAlias = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@")


def score_rows(groups: Iterable[Group]) -> Iterator[Row]:
    for group in groups:
        finished, normalised = [run.result for run in group.runs if run.result], group.normalised_scores
        yield {
            **_identity(group),
            "seeds": len(finished),
            "unfinished": len(group.runs) - len(finished),
            "steps": round(np.mean([run.steps for run in finished])) if finished else None,
            "seconds": float(np.mean([run.seconds for run in finished])) if finished else None,
            **_columns("score", estimates.mean_over_seeds(group.scores)),
            **_columns("normalised", estimates.mean_over_seeds(np.empty(0) if normalised is None else normalised)),
        }


def suite_rows(suites: Iterable[Suite]) -> Iterator[Row]:
    for suite in suites:
        games, seeds = suite.scores.shape
        yield {
            "protocol": suite.protocol,
            "agent": suite.agent,
            "games": games,
            "seeds": seeds,
            **_columns("iqm", estimates.stratified_bootstrap(estimates.interquartile_mean, suite.scores)),
            **_columns("median", estimates.stratified_bootstrap(estimates.median_game, suite.scores)),
            **_columns("mean", estimates.stratified_bootstrap(estimates.mean_game, suite.scores)),
            "envs": " ".join(suite.games),
        }


def run_rows(groups: Iterable[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            results = {name: run.result and getattr(run.result, name) for name in ("steps", "seconds", "score")}
            yield {**_identity(group), "seed": run.config.seed, **results, "path": str(run.path)}


def curve_rows(curves: Iterable[Curve]) -> Iterator[Row]:
    for curve in curves:
        identity = _identity(curve.group) | {"axis": curve.axis}
        for position, seeds, *estimate in zip(curve.positions, curve.seeds, *curve.mean, strict=True):
            if seeds:
                yield {**identity, "position": float(position), "seeds": int(seeds), **_columns("score", estimate)}


def _identity(group: Group) -> Row:
    return {"env": group.task, "protocol": group.config.protocol, "agent": group.agent}


def _columns(name: str, estimate: Iterable[Any]) -> Row:
    numbers = (float(number) if math.isfinite(number) else None for number in estimate)
    return dict(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))


def to_csv(rows: Sequence[Row]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(rows[0])
    writer.writerows(map(_inert, row.values()) for row in rows)
    return file.getvalue().encode(errors="replace")


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula. An apostrophe keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
