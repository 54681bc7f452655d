"""Numbered states laid out for people: on their grid if they have one, and as a list if not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drl.core.formatting import format_number
from drl.core.records import Array
from drl.core.spelling import option, spells_flags
from drl.envs import EnvSource
from drl.envs.gym import Env

ARROWS = {"left": "<", "right": ">", "up": "^", "down": "v"}
MOST_PRINTED_STATES = 10_000
_ROUNDING_ERROR = 1e-12  # as a share of the largest value


@dataclass(frozen=True, eq=False)
class Board:
    letters: Array  # character codes: [row, column] on a grid, else [state]
    action_names: Sequence[str]

    @property
    def is_grid(self) -> bool:
        return self.letters.ndim == 2

    @property
    def walls(self) -> Array:
        return self.letters.ravel() == ord("#")

    def place(self, state: int) -> str:
        if not self.is_grid:
            return f"state {state}"
        row, column = divmod(state, self.letters.shape[1])
        return f"row {row + 1}, column {column + 1}"

    def text(self, values: Array, policy: Array | None, labels: Sequence[object] | None = None) -> str:
        """Values, and beneath them arrows. Where there is no action, a cell shows its letter."""
        if len(values) > MOST_PRINTED_STATES:
            return f"{len(values):,} states are too many to print. Use {option('plot')}{' or --json' * spells_flags()}."
        values = without_rounding_errors(values)
        numbers = ["#" if wall else _number(value) for value, wall in zip(values.tolist(), self.walls, strict=True)]
        actions = [-1] * len(numbers) if policy is None else policy.tolist()
        names = [self.action_names[action] if action >= 0 else "" for action in np.where(self.walls, -1, actions)]
        if not self.is_grid:
            rows = [list(map(str, row)) for row in zip(labels or range(len(numbers)), numbers, names, strict=True)]
            return _aligned([["state", "value", "" if policy is None else "action"], *rows])
        marks = [ARROWS.get(name, chr(letter)) for name, letter in zip(names, self.letters.ravel(), strict=True)]
        grids = [numbers] if policy is None else [numbers, marks]
        return "\n\n".join(_aligned(np.reshape(cells, self.letters.shape).tolist()) for cells in grids)

    def q_table(self, q_values: Array, legal: Array, labels: Sequence[object] | None = None) -> str:
        """A row for each state in which there is something to choose."""
        states = np.flatnonzero(legal.any(axis=1))
        if len(states) > MOST_PRINTED_STATES:
            return f"{len(states):,} states are too many to print. Use {option('plot')}."
        rows = [["state", *self.action_names, "best"]]
        for state in states:
            values = np.where(legal[state], q_values[state], -np.inf)
            cells = ["x" if value == -np.inf else _number(value) for value in values.tolist()]
            rows.append([str(labels[int(state)] if labels else state), *cells, self.action_names[int(values.argmax())]])
        return _aligned(rows) + ("" if legal[states].all() else "\nx: an illegal move")


def board_of(env: Env, source: EnvSource) -> Board:
    core = env.unwrapped
    if source.maze:
        letters = source.maze.cells
    elif sorted(source.action_names) == sorted(ARROWS) and hasattr(core, "desc"):  # FrozenLake
        letters = core.desc.view(np.uint8)
    elif sorted(source.action_names) == sorted(ARROWS) and hasattr(core, "shape"):  # CliffWalking
        letters = np.full(core.shape, ord("."), np.uint8)
        letters[-1], letters[-1, 0], letters[-1, -1] = b"#SG"  # like a wall, the cliff is never stood on
    else:
        letters = np.full(math.prod(source.spaces.discrete_sizes), ord("."), np.uint8)
    return Board(letters, source.action_names)


def without_rounding_errors(values: Array) -> Array:
    """A sum such as 0.1 + 0.2 - 0.3 should print as 0. Only the other values tell it from one that is really tiny."""
    sizes = np.abs(values)
    return np.where(sizes < _ROUNDING_ERROR * np.nanmax(sizes, initial=0), 0.0, values)


def _number(value: float) -> str:
    return "?" if math.isnan(value) else format_number(value, trim=True)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
