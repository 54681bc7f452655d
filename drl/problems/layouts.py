"""Maze layouts: reading them from text, and generating them."""

import re
import textwrap
from pathlib import Path

import numpy as np
import scipy  # it imports scipy.sparse at its first use, which most runs never reach

from drl.core.errors import UserError
from drl.core.records import Array

WALL, FREE, START, EXIT, MINE, CHARGER = b"#.SGXC"

MAX_SIDE = 2000
MAX_CELLS = MAX_SIDE**2
_MAX_FILE_BYTES = 4 * MAX_CELLS
_TOO_LARGE = f"is too large: a maze has at most {MAX_CELLS:,} cells, such as {MAX_SIDE:,} × {MAX_SIDE:,}"

ROBOT = """
C..
.X.
S.G
"""

SMALL = """
S..#....
.#.#.##.
.#...#..
.####.#.
......#.
.##.#...
...X#.#G
"""


def read_layout(path: Path) -> str:
    """A maze file's layout, checked, and in one spelling however the file was saved."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UserError(f"{path} {_TOO_LARGE}.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the maze {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    return "\n".join(row.tobytes().decode() for row in parse_layout(text, str(path)))


def parse_layout(text: str, name: str = "The layout") -> Array:
    """[row, column] character codes. Case, line ends, indentation and blank space around the maze do not matter."""
    if sum(map(len, text.split())) > MAX_CELLS:
        raise UserError(f"{name} {_TOO_LARGE}.")
    lines = [line.rstrip() for line in text.splitlines()]
    filled = [number for number, line in enumerate(lines) if line]
    if not filled:
        raise UserError(f"{name} is empty. A maze needs a start S and an exit G, from line 1, column 1.")
    top = filled[0]
    rows = textwrap.dedent("\n".join(lines[top : filled[-1] + 1])).split("\n")
    indent, width = len(lines[top]) - len(rows[0]), len(rows[0])

    def place(row: int, column: int) -> str:
        return f"{name}, line {top + row + 1}, column {indent + column + 1}"

    for number, row in enumerate(rows):
        if unknown := re.search(r"[^#.SGXCsgxc]", row):
            raise UserError(
                f"{place(number, unknown.start())}: {unknown[0]!r} is not a cell. "
                "Use # wall, . free, S start, G exit, X mine and C charger."
            )
        if len(row) != width:
            raise UserError(
                f"{place(number, min(len(row), width))}: this row has {len(row)} cells, and the first has {width}."
            )
    cells = np.frombuffer("".join(rows).upper().encode(), np.uint8).reshape(len(rows), width)
    for code, role in ((START, "start"), (EXIT, "exit")):
        if code not in cells:
            raise UserError(
                f"{place(0, 0)} to line {top + len(rows)}, column {indent + width}: there is no {role}. "
                f"Mark a cell with {chr(code)}."
            )
    if len(starts := np.argwhere(cells == START)) > 1:
        raise UserError(f"{place(*starts[1])}: this is a second start. Keep one S.")
    return cells


def generate_layout(size: int, seed: int) -> Array:
    """A size × size maze with one route between any two cells, from the top left to the bottom right."""
    if not (isinstance(size, int) and 3 <= size <= MAX_SIDE and isinstance(seed, int) and seed >= 0):
        raise UserError(f"A generated maze needs a size from 3 to {MAX_SIDE}, and a seed of 0 or more.")
    # Rooms sit at even coordinates. A random spanning tree says which walls between them to open.
    side = (size + 1) // 2
    rooms = np.arange(side * side, dtype=np.int32).reshape(side, side)
    pairs = np.append(rooms[:, :-1], rooms[:-1]), np.append(rooms[:, 1:], rooms[1:])
    weights = 1 + np.random.default_rng(seed).random(len(pairs[0]))
    first, second = scipy.sparse.csgraph.minimum_spanning_tree(
        scipy.sparse.csr_array((weights, pairs), shape=(rooms.size,) * 2)
    ).nonzero()
    cells = np.full((size, size), WALL, np.uint8)
    cells[::2, ::2] = FREE
    cells[first // side + second // side, first % side + second % side] = FREE
    cells[0, 0], cells[2 * side - 2, 2 * side - 2] = START, EXIT
    return cells
