"""Saying so, and why, when a classic agent ends far from the best that its maze allows."""

import numpy as np
import torch

from drl.config.schema import Config
from drl.core.formatting import format_number
from drl.core.records import Array
from drl.envs import EnvSource
from drl.nets import PolicyNetwork
from drl.planning import NO_ACTION, policy_evaluation, value_iteration
from drl.problems.layouts import EXIT, MINE
from drl.problems.maze import MOST_CELLS_PLANNED_UNASKED, Maze

_TOLERANCE = 0.1  # as a share of the best score
_STATES_AT_ONCE = 4096


def maze_verdict(config: Config, network: PolicyNetwork, source: EnvSource, score: float | None) -> str | None:
    """None if the agent did well enough, or if there is no best to hold it to. `score` is its last evaluation's."""
    maze, spaces = source.maze, source.spaces
    if maze is None or maze.may_pay_for_cycles:
        return None
    if spaces.kind != "discrete" or (*spaces.discrete_sizes, spaces.num_actions) != maze.legal.shape:
        return None  # a wrapper has changed what the states or actions are
    actions = _greedy_actions(network, maze)
    ending = maze.last_cell(actions)
    fault = {EXIT: "takes a detour", MINE: "ends on a mine"}.get(ending, "goes round in a circle")
    verdict = f"{config.recipe} did not solve this maze: its route {fault}"
    if maze.cells.size > MOST_CELLS_PLANNED_UNASKED:
        return None if ending == EXIT else f"{verdict}. {_reason(config, maze, ending)}"

    mdp = maze.mdp()
    best = value_iteration(mdp, gamma=1).start_value
    enough = best - _TOLERANCE * abs(best)

    def is_enough(route: Array) -> bool:
        """By its exact score, since with slip an evaluation can be unlucky. One that may never end has NaN."""
        return bool(policy_evaluation(mdp, route, gamma=1)[maze.start] >= enough)

    if (score is not None and score >= enough) or is_enough(actions):
        return None
    reason = _reason(config, maze, ending)
    if config.gamma < 1 and not is_enough(value_iteration(mdp, config.gamma).policy):
        reason = f"With gamma {config.gamma:g} even planning prefers another route. Train with a gamma nearer to 1."
    return f"{verdict}, and the best one scores {format_number(best, trim=True)}. {reason}"


@torch.no_grad()
def _greedy_actions(network: PolicyNetwork, maze: Maze) -> Array:
    (states,) = maze.legal.any(axis=1).nonzero()
    actions = np.full(maze.cells.size, NO_ACTION)
    for batch in np.array_split(states, len(states) // _STATES_AT_ONCE + 1):
        actions[batch] = network.best_actions(torch.from_numpy(batch[:, None]), torch.from_numpy(maze.legal[batch]))
    return actions


def _reason(config: Config, maze: Maze, ending: int) -> str:
    if config.algorithm != "q-learning" and ending == EXIT and MINE in maze.cells:
        return (
            "It learns what moves are worth while it still explores, so it tends to keep away from mines. "
            "q-learning learns the best route itself."
        )
    if config.algorithm == "monte-carlo":
        return (
            "Monte Carlo learns only from the returns of whole episodes. In a large maze or among mines these are "
            "noisy, and few come from the exit. Train for more steps, or use q-learning."
        )
    return "Values spread back from the exit by a few cells at each visit, and have not settled. Train for more steps."
