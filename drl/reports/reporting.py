"""`drl report`: from run folders to one page, with its pictures and tables beside it."""

import base64
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.core.spelling import option
from drl.reports import charts, output, tables
from drl.reports.curves import AXES, Curve, learning_curve
from drl.reports.estimates import CONFIDENCE
from drl.reports.groups import Suite, atari_suites, group_seeds
from drl.reports.histories import read_histories
from drl.storage.files import write_atomically, write_together
from drl.storage.folder import file_name, user_path

_PAGE = "index.html"
_LONGEST_FILE_STEM = 60


@dataclass(frozen=True)
class Report:
    """What `drl.report` returns.

    Attributes:
        page: The path of index.html.
        scores: The rows of scores.csv as dicts, one for each agent on each task.
        atari: The rows of atari.csv as dicts, with human-normalised scores over several games.
        notes: Sentences about the runs that are unfinished or were left out.
    """

    page: Path
    scores: list[tables.Row]
    atari: list[tables.Row]
    notes: list[str]


class _Chart(NamedTuple):
    title: str
    png: bytes


def report(runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], out: str | os.PathLike[str]) -> Report:
    """Compares runs on one HTML page, with charts and CSV files beside it. Returns a `Report`.

    Args:
        runs: A run's folder, a folder that holds runs, or a list of either.
        out: The folder to write. An earlier report there is replaced.
    """
    paths = [user_path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not paths:
        raise UserError("A report needs at least one run.")
    marker = output.marker_of(user_path(out), "report")
    histories, notes = read_histories(paths)
    tasks, repeats = group_seeds(histories)
    groups = [group for task in tasks for group in task]
    unfinished = [run.path for group in groups for run in group.runs if run.result is None]
    notes += repeats + [f"{path} is unfinished: it is in the curves, and not in the scores." for path in unfinished]

    suites = atari_suites(groups)
    curves = [[[learning_curve(group, axis) for axis in AXES] for group in task] for task in tasks]
    rows = {
        "scores": list(tables.score_rows(groups)),
        "atari": list(tables.suite_rows(suites)),
        "runs": list(tables.run_rows(groups)),
        "curves": list(tables.curve_rows(curve for task in curves for agent in task for curve in agent)),
    }
    suite_charts, curve_charts = list(_suite_charts(suites)), [chart for task in curves for chart in _task_charts(task)]
    page = _render(notes=notes, suite_charts=suite_charts, curve_charts=curve_charts, **rows)

    files = {_PAGE: page} | {f"{name}.csv": tables.to_csv(table) for name, table in rows.items() if table}
    for number, chart in enumerate(suite_charts + curve_charts, 1):
        files[f"{number:02}-{file_name(chart.title)[:_LONGEST_FILE_STEM].strip('-')}.png"] = chart.png
    _replace_files(marker, files)
    return Report(marker.with_name(_PAGE), rows["scores"], rows["atari"], notes)


def _suite_charts(suites: Sequence[Suite]) -> Iterator[_Chart]:
    for protocol in dict.fromkeys(suite.protocol for suite in suites):
        title = f"Atari ({protocol})"
        yield _Chart(title, charts.draw_suites(title, [suite for suite in suites if suite.protocol == protocol]))


def _task_charts(agents: Sequence[Sequence[Curve]]) -> Iterator[_Chart]:
    """A search can have more agents than there are colours. They then take several charts."""
    drawn = [curves for curves in agents if curves[0].seeds.any()]
    group = agents[0][0].group
    title = group.task if group.config.protocol == "none" else f"{group.task} ({group.config.protocol})"
    for first in range(0, len(drawn), charts.MOST_CURVES):
        yield _Chart(title, charts.draw_curves(title, drawn[first : first + charts.MOST_CURVES]))


def _render(**contents: Any) -> bytes:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    pages.filters.update(number=_number, grouped=_grouped, base64=lambda png: base64.b64encode(png).decode())
    page = pages.get_template("page.html").render(confidence=f"{CONFIDENCE:.0%}", **contents)
    return page.encode(errors="replace")


def _number(value: float | None) -> str:
    return "" if value is None else format_number(value, decimals=0)


def _grouped(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _replace_files(marker: Path, files: dict[str, bytes]) -> None:
    """The marker lists the report's files, so that a later one removes those and none of the user's."""
    output.claim(marker)
    earlier = marker.read_text(encoding="utf-8").splitlines()
    if theirs := [name for name in files if name not in earlier and marker.with_name(name).exists()]:
        raise UserError(
            f"{marker.with_name(theirs[0])} is not from the earlier report. Move it, or use another {option('out')}."
        )
    # Until the outdated files are gone the marker lists them too, so a report that is killed midway can be replaced.
    outdated = [path for path in marker.parent.iterdir() if path.name in earlier and path.name not in files]
    listing = "\n".join([*files, *(path.name for path in outdated)])
    try:
        write_together({marker: listing.encode()} | {marker.with_name(name): data for name, data in files.items()})
        for path in outdated:
            path.unlink()
        write_atomically(marker, "\n".join(files).encode())
    except OSError as error:
        raise UserError(f"Cannot write the report in {marker.parent}: {error.strerror}.") from error
