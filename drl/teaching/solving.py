"""`drl solve`: planning on an environment's own model."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from drl import planning
from drl.config.overrides import from_assignments, merge
from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.core.mdp import FiniteMDP
from drl.core.records import Array
from drl.core.spelling import assignment
from drl.envs import EnvFunction, find_env
from drl.envs.names import import_requested
from drl.problems.layouts import MINE
from drl.teaching.boards import Board, board_of

METHODS = {"value-iteration": planning.value_iteration, "policy-iteration": planning.policy_iteration}
_MOST_NAMED_CELLS = 8


@dataclass(frozen=True, eq=False)
class Plan:
    """What `drl.solve` returns. Printing it shows the optimal values and actions on the grid.

    Attributes:
        gamma: The discount factor that was used.
        values: In shape [state]. NaN for a wall, and at γ 1 where no policy is sure to end the episode.
        q_values: In shape [state, action]. Illegal actions have -inf.
        policy: The best action, in shape [state]. It is -1 where there is nothing to choose.
        start_value: The expected return from the start of an episode.
        unreachable: The numbers of the states that cannot reach an exit.
    """

    env: str
    gamma: float
    values: Array
    q_values: Array
    policy: Array
    start_value: float
    unreachable: Array
    board: Board
    prefers_mine: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "values": [None if math.isnan(value) else value for value in self.values.tolist()],
            "policy": [None if action == planning.NO_ACTION else action for action in self.policy.tolist()],
            "start_value": None if math.isnan(self.start_value) else self.start_value,
            "unreachable": self.unreachable.tolist(),
            "gamma": self.gamma,
            "actions": list(self.board.action_names),
        }

    def __str__(self) -> str:
        start = "not finite" if math.isnan(self.start_value) else format_number(self.start_value, digits=6, trim=True)
        lines = [self.board.text(self.values, self.policy), f"The start's value at gamma {self.gamma:g} is {start}."]
        if count := len(self.unreachable):
            named = "; ".join(self.board.place(state) for state in self.unreachable[:_MOST_NAMED_CELLS])
            more = f"; and {count - _MOST_NAMED_CELLS:,} more" if count > _MOST_NAMED_CELLS else ""
            lines.append(f"No exit can be reached from {named}{more}.")
        if self.prefers_mine:
            lines.append("A mine costs less than the walk to an exit. To avoid it, lower env_options.mine_reward.")
        if math.isnan(self.start_value):
            lines.append("A gamma below 1 gives every state a value.")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the values as a heat map, with the best actions as arrows. `path` is a .png, .svg, .pdf or .jpg."""
        from drl.teaching.pictures import draw_values

        draw_values(self.board, self.values, self.policy, f"Best values of {self.env}, γ = {self.gamma:g}", path)


def solve(
    env: str | os.PathLike[str] | EnvFunction,
    method: str = "value-iteration",
    gamma: float | None = None,
    *,
    env_options: Mapping[str, Any] | None = None,
    set: Iterable[str] | Mapping[str, Any] = (),
    imports: Collection[str] = (),
) -> Plan:
    """Computes the optimal values and policy from an environment's transition table. Returns a `Plan`.

    Args:
        env: A maze file, or the id or function of an environment with a table `P`, such as "FrozenLake-v1".
        method: "value-iteration" or "policy-iteration".
        gamma: The discount factor. The default is 1, unless the environment suggests another.
        env_options: Keywords for the id's environment.
        set: The same options by dotted keys, as in `{"env_options.slip": 0.1}`.
        imports: Names of your modules to import first, such as one that registers the environment.
    """
    if method not in METHODS:
        raise UserError(f"The method is {' or '.join(METHODS)}, not {method!r}.")
    settings = merge({"env_options": dict(env_options or {})}, *from_assignments(set))
    if list(settings) != ["env_options"] or not isinstance(settings["env_options"], dict):
        raise UserError(
            f"Planning has no settings but the environment's own, such as {assignment('env_options.slip', 0.1)}."
        )
    import_requested(imports)
    source = find_env(env, settings["env_options"])
    gamma = (source.suggested_gamma or 1.0) if gamma is None else gamma
    with closing(source.single()) as instance:
        mdp, board, maze = FiniteMDP.from_env(instance), board_of(instance, source), source.maze
    solution = METHODS[method](mdp, gamma)
    # In a task that never ends, having no exit is no news, unless it leaves the values undefined.
    stuck = maze.cut_off() if maze else solution.trapped & (gamma == 1 or not solution.trapped.all())
    values = np.where(board.walls if maze else False, np.nan, solution.values) + 0.0  # adding zero turns -0.0 into 0.0
    prefers_mine = maze is not None and not stuck[maze.start] and maze.last_cell(solution.policy) == MINE
    return Plan(
        source.name,
        gamma,
        values,
        solution.q_values,
        solution.policy,
        solution.start_value,
        stuck.nonzero()[0],
        board,
        prefers_mine,
    )
