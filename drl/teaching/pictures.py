"""Pictures of values and of the bicycle's progress, drawn with no display."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from drl.core.formatting import format_number
from drl.core.records import Array
from drl.problems.maze import ACTIONS
from drl.storage.figures import save_figure
from drl.teaching.boards import Board, without_rounding_errors

_MOST_ARROWS_ACROSS = 70
_MOST_NUMBERS_ACROSS = 16


def draw_values(board: Board, values: Array, policy: Array | None, title: str, path: str | os.PathLike[str]) -> None:
    """Walls are black, and cells without a value are grey. States with no grid are laid out in rows."""
    across = math.ceil(math.sqrt(len(values)))
    height, width = board.letters.shape if board.is_grid else (math.ceil(len(values) / across), across)
    values = np.where(board.walls, np.nan, without_rounding_errors(values))
    grid = np.append(values, np.full(height * width - len(values), np.nan)).reshape(height, width)
    figure = Figure(figsize=(8, min(8.0, max(2.5, 6.4 * height / width + 0.9))), layout="constrained")
    axes = figure.subplots()
    style: dict[str, Any] = {"interpolation": "nearest", "aspect": "equal" if 0.1 < height / width < 10 else "auto"}
    image = axes.imshow(grid, cmap=colormaps["viridis"].with_extremes(bad="0.75"), **style)
    figure.colorbar(image, label="value", shrink=0.8)
    axes.set_title(title, parse_math=False)
    axes.set(xticks=[], yticks=[], xlabel="" if board.is_grid else f"states in rows of {width}, from the top left")
    if board.walls.any():
        axes.imshow(np.where(board.walls, 1.0, np.nan).reshape(grid.shape), cmap="binary", vmin=0, vmax=1, **style)

    side, letters = max(height, width), board.letters.ravel()
    numbered = side <= _MOST_NUMBERS_ACROSS
    numbers = [format_number(value, decimals=0, digits=4) for value in values.tolist()] if numbered else []
    number_points = 660 / max([6, *map(len, numbers)])  # so that the longest fits its cell
    for state in np.flatnonzero(~board.walls) if side <= _MOST_ARROWS_ACROSS else ():
        row, column = divmod(state, width)
        ink = "white" if values[state] < np.mean(image.get_clim()) else "black"
        letter = chr(letters[state]).strip(".F")
        name = board.action_names[policy[state]] if policy is not None and policy[state] >= 0 else ""
        arrow = dict(zip(ACTIONS, "←→↑↓", strict=True)).get(name, "")
        number = f"\n{numbers[state]}" if numbered and not np.isnan(values[state]) else ""
        mark = f"{letter} {arrow}".strip() if number else letter or arrow
        axes.text(
            column,
            row,
            (mark + number).strip(),
            size=min(16.0, (number_points if number else 330) / side),
            color=ink,
            ha="center",
            va="center",
        )
    save_figure(figure, path)


def draw_bicycle(trials: Sequence[float], tracks: Sequence[Array], path: str | os.PathLike[str]) -> None:
    """`trials` are seconds balanced. Each track is [step, (back x, back y, front x, front y)]."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    progress, ground = figure.subplots(1, 2)
    progress.semilogy(range(1, len(trials) + 1), trials, ".", markersize=2)
    progress.axhline(1000, color="0.5", linestyle="--", linewidth=1)
    progress.set(xlabel="trial", ylabel="seconds balanced", title="Seconds balanced in each trial")
    for number, track in enumerate(tracks):
        for wheel, columns, colour in (("back", track[:, :2], "C0"), ("front", track[:, 2:], "C1")):
            ground.plot(*columns.T, color=colour, linewidth=0.5, alpha=0.7, label=None if number else f"{wheel} wheel")
    ground.set(xlabel="metres", ylabel="metres", title=f"Wheel tracks of the first {len(tracks)} trials")
    ground.set_aspect("equal", adjustable="datalim")
    ground.legend()
    save_figure(figure, path)
