"""Drawing a run's curves, and writing any figure to a file."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from drl.core.errors import UserError
from drl.core.records import Array
from drl.storage.files import replacing
from drl.storage.history import History

_USUAL_TAGS = ("episode/return", "eval/return")
_MOST_POINTS = 100  # a longer curve is drawn faintly, under its means over this many windows
_COLUMNS = 3
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


def plot_history(folder: Path, title: str, path: str | os.PathLike[str] | None, tags: Sequence[str] | None) -> Figure:
    history = History(folder)
    if not tags:
        known = list(history)
        tags = [tag for tag in _USUAL_TAGS if tag in known] or known or _USUAL_TAGS
    curves = {tag: history[tag] for tag in tags}
    columns, rows = min(len(curves), _COLUMNS), math.ceil(len(curves) / _COLUMNS)
    size = 1 + 4.5 * columns, 0.5 + 3 * rows
    if path is not None:
        save_figure(figure := _drawn(Figure(size, layout="constrained"), title, curves, rows, columns), path)
        return figure

    from matplotlib import pyplot  # it chooses a backend, which a file does not need

    figure = _drawn(pyplot.figure(figsize=size, layout="constrained"), title, curves, rows, columns)
    if (backend := pyplot.get_backend().lower()) in _FILE_BACKENDS:
        save_figure(figure, file := folder / "curves.png")
        print(f"There is no display, so the picture is {file}", file=sys.stderr)
    elif "inline" not in backend:
        pyplot.show()
        return figure
    pyplot.close(figure)  # a notebook shows the figure that is returned, and would show an open one a second time
    return figure


def _drawn(figure: Figure, title: str, curves: dict[str, tuple[Array, Array]], rows: int, columns: int) -> Figure:
    figure.suptitle(title, parse_math=False)
    for number, (tag, curve) in enumerate(curves.items(), 1):
        _draw_curve(figure.add_subplot(rows, columns, number), tag, *curve)
    return figure


def _draw_curve(axes: Axes, tag: str, steps: Array, values: Array) -> None:
    if len(steps) > _MOST_POINTS:
        axes.plot(steps, values, color="C0", alpha=0.25, linewidth=0.7)
        means = [window.mean(axis=1) for window in np.array_split(np.stack([steps, values]), _MOST_POINTS, axis=1)]
        axes.plot(*np.transpose(means), color="C0")
    else:
        axes.plot(steps, values, color="C0", marker=".")
    axes.set_title(tag, parse_math=False)
    axes.set(xlabel="steps", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(color="0.9")


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    file = Path(path)
    if file.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise UserError(f"A picture's name must end in .png, .svg, .pdf or .jpg, and {file} does not.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as [partial]:
            figure.savefig(partial, format=file.suffix[1:].lower(), dpi=120)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from error
