"""What a person sees while a run trains: a bar on a terminal, and plain lines elsewhere. All on stderr."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from drl.core.formatting import format_number

_LINE_SECONDS = 10
_REDRAW_SECONDS = 0.5


class ProgressDisplay:
    def __init__(self, quiet: bool = False, bar: bool = True) -> None:
        self._quiet = quiet
        self._last_line = self._last_drawn = time.monotonic()
        self._bar: Progress | None = None
        if bar and not quiet and sys.stderr.isatty():
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            # It is redrawn in `show`. A refreshing thread would compete with the training loop.
            self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
            self._task = self._bar.add_task("")

    def say(self, message: str) -> None:
        if self._bar:
            self._bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif not self._quiet:
            print(message, file=sys.stderr, flush=True)

    def show(self, steps: int, total: int, score: float | None, steps_per_second: float) -> None:
        left = timedelta(seconds=round(max(0, total - steps) / steps_per_second)) if steps_per_second else "?"
        scored = "-" if score is None else format_number(score, decimals=1)
        line = f"{steps:,}/{total:,} steps  score {scored}  {steps_per_second:,.0f} steps/s  {left} left"
        self._draw(steps, total, line)

    def show_evaluation(self, episodes: int, total: int, steps: int) -> None:
        """Cheap enough to call at every step."""
        if time.monotonic() - self._last_drawn >= _REDRAW_SECONDS:
            self._draw(episodes, total, f"Evaluating: {episodes:,}/{total:,} episodes over, {steps:,} steps played")

    def show_resuming(self, steps: int, total: int) -> None:
        """Cheap enough to call at every step."""
        if time.monotonic() - self._last_drawn >= _REDRAW_SECONDS:
            self._draw(steps, total, f"Resuming: {steps:,}/{total:,} steps of each environment replayed")

    def _draw(self, done: int, total: int, line: str) -> None:
        self._last_drawn = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=done, total=total, description=line)
            self._bar.start()
            self._bar.refresh()
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            self.say(line)

    def close(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()
