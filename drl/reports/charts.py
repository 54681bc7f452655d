"""A report's pictures, as PNG files in memory."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from drl.reports.curves import AXES, Curve
from drl.reports.estimates import interquartile_mean, stratified_bootstrap
from drl.reports.groups import Suite

_WIDTH_INCHES = 10.0
_LINE_INCHES = 0.22
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]  # the dark ones first
MOST_CURVES = len(_COLOURS)


def draw_curves(title: str, agents: Sequence[Sequence[Curve]]) -> bytes:
    """Each agent has a curve for each of the axes."""
    labels = [textwrap.fill(f"{own[0].group.agent} (n={len(own[0].group.runs)})", 120) for own in agents]
    figure = _figure(title, 3.0, left_inches=0.9, below_inches=_LINE_INCHES * sum(x.count("\n") + 1 for x in labels))
    panels = figure.subplots(1, len(AXES), sharey=True)
    for panel, curves in zip(panels, zip(*agents, strict=True), strict=True):
        _draw_panel(panel, curves)
    panels[0].set_ylabel("training score")
    handles = [Line2D([], [], color=colour) for colour in _COLOURS[: len(labels)]]
    legend = figure.legend(handles, [""] * len(labels), loc="lower left", frameon=False, fontsize=9, borderaxespad=0.3)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return _png(figure)


def _draw_panel(panel: Axes, curves: Sequence[Curve]) -> None:
    unit, size = "steps", 1
    if curves[0].axis == "seconds":
        longest = max(curve.positions[-1] for curve in curves)
        unit, size = next((pair for pair in _TIME_UNITS if longest >= 3 * pair[1]), _TIME_UNITS[-1])
    else:
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    for curve, colour in zip(curves, _COLOURS, strict=False):
        positions, mean = curve.positions / size, curve.mean
        value, low, high = np.where(curve.seeds == curve.seeds.max(), mean, np.nan)  # where no seed has dropped out
        panel.plot(positions, mean.value, color=colour, linewidth=1, linestyle=":")
        panel.plot(positions, value, color=colour, marker="." if np.isfinite(value).sum() == 1 else "")
        panel.fill_between(positions, low, high, color=colour, alpha=0.18, linewidth=0)
    # The band of two or three seeds can be so wide that it would flatten every curve.
    scores = np.concatenate([curve.by_seed[np.isfinite(curve.by_seed)] for curve in curves])
    margin = 0.08 * (np.ptp(scores) or abs(scores[0]) or 1)
    panel.set(xlabel=unit, xlim=(0, None), ylim=(scores.min() - margin, scores.max() + margin))
    panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    panel.grid(color="0.9")


def draw_suites(title: str, suites: Sequence[Suite]) -> bytes:
    labels = [textwrap.fill(f"{suite.agent} (games: {len(suite.games)})", 48) for suite in suites]
    row_inches = _LINE_INCHES * (1 + max(label.count("\n") + 1 for label in labels))
    figure = _figure(title, row_inches * len(suites), left_inches=3.8, below_inches=0)
    panel = figure.subplots()
    for row, suite in enumerate(suites):
        estimate = stratified_bootstrap(interquartile_mean, suite.scores)
        panel.plot([estimate.low, estimate.high], [row, row], linewidth=10, alpha=0.35, c="C0", solid_capstyle="butt")
        panel.plot(estimate.value, row, "o", color="C0")
    panel.set_yticks(range(len(suites)), labels, parse_math=False, fontsize=9)
    panel.set(xlabel="interquartile mean of human-normalised scores", ylim=(len(suites) - 0.5, -0.5))
    panel.grid(axis="x", color="0.9")
    return _png(figure)


def _figure(title: str, plot_inches: float, left_inches: float, below_inches: float) -> Figure:
    """Margins are worked out here, since a layout engine would draw every figure twice."""
    above, below = 0.45, 0.65 + below_inches
    height = above + plot_inches + below
    figure = Figure(figsize=(_WIDTH_INCHES, height))
    figure.subplots_adjust(left_inches / _WIDTH_INCHES, below / height, 0.98, 1 - above / height, wspace=0.06)
    figure.suptitle(title, y=1 - 0.12 / height, parse_math=False)
    return figure


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables show such a name in full
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return file.getvalue()
