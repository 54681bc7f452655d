"""A maze's rules, from which both its environment and its exact model are made."""

import math
from numbers import Real

import numpy as np

from drl.core.errors import UserError
from drl.core.mdp import FiniteMDP, reachable
from drl.core.records import Array
from drl.problems.layouts import CHARGER, EXIT, MINE, START, WALL

MOST_CELLS_PLANNED_UNASKED = 10_000  # a larger maze takes too long to plan for a mere note

ACTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


class Maze:
    """States are the cells, walls included, numbered row by row. A move into a wall or off the grid is illegal.

    Each move costs `move_cost`, and entering a special cell adds its reward. Exits and mines end the episode.
    With probability `slip`, a move is replaced by a uniformly random legal one.
    """

    def __init__(
        self,
        cells: Array,
        *,
        move_cost: float = 1.0,
        exit_reward: float = 0.0,
        mine_reward: float = -100.0,
        charger_reward: float = 0.0,
        slip: float = 0.0,
        **unknown: object,
    ) -> None:
        numbers = {"move_cost": move_cost, "exit_reward": exit_reward, "mine_reward": mine_reward, "slip": slip}
        numbers["charger_reward"] = charger_reward
        for name in unknown:
            raise UserError(f"A maze has no option {name!r}. It has {', '.join(numbers)}, observation, size and seed.")
        for name, number in numbers.items():
            if not isinstance(number, Real) or not math.isfinite(number) or (name == "slip" and not 0 <= slip <= 1):
                raise UserError(f"{name} cannot be {number!r}: rewards are finite numbers, and slip is from 0 to 1.")
        self.cells, self.move_cost, self.slip = cells, move_cost, slip
        (height, width), flat = cells.shape, cells.ravel()
        self.start = int(np.argmax(flat == START))
        self.walls = flat == WALL
        self.terminal = (flat == EXIT) | (flat == MINE)
        bonus = exit_reward * (flat == EXIT) + mine_reward * (flat == MINE) + charger_reward * (flat == CHARGER)
        self.entry_rewards = (bonus - move_cost).astype(float)

        free = np.pad(cells != WALL, 1)
        neighbours = [
            free[1 + down : 1 + down + height, 1 + right : 1 + right + width] for down, right in ACTIONS.values()
        ]
        self.legal = np.stack(neighbours, axis=-1).reshape(-1, len(ACTIONS)) & ~(self.walls | self.terminal)[:, None]
        self.offsets = [down * width + right for down, right in ACTIONS.values()]  # from a state to the next

    def mdp(self) -> FiniteMDP:
        states, actions = self.legal.nonzero()
        rows, moves, probabilities = states * len(ACTIONS) + actions, actions, np.full(len(states), 1.0 - self.slip)
        if self.slip:
            slipping, slips = self.legal[states].nonzero()
            slip_probabilities = self.slip / self.legal.sum(axis=1)[states[slipping]]
            rows, moves = np.append(rows, rows[slipping]), np.append(moves, slips)
            probabilities = np.append(probabilities, slip_probabilities)
        arrivals = rows // len(ACTIONS) + np.array(self.offsets)[moves]
        rewards = np.bincount(rows, probabilities * self.entry_rewards[arrivals], self.legal.size).reshape(
            self.legal.shape
        )
        start = (np.arange(self.cells.size) == self.start).astype(float)
        # Nothing enters a wall. Calling it terminal keeps planners from reporting it as a dead end.
        return FiniteMDP.from_outcomes(
            rows, arrivals, probabilities, rewards, self.legal, self.terminal | self.walls, start
        )

    def cut_off(self) -> Array:
        """Flags the open cells from which no route leads to an exit."""
        states, actions = self.legal.nonzero()
        connected = reachable(states + np.array(self.offsets)[actions], states, self.cells.ravel() == EXIT)
        return ~(connected | self.walls | self.terminal)

    @property
    def may_pay_for_cycles(self) -> bool:
        """Whether a move that does not end the episode can have a positive reward."""
        return bool((self.entry_rewards[~(self.walls | self.terminal)] > 0).any())

    def last_cell(self, policy: Array) -> int:
        """Where the policy's route from the start ends, without slips: `EXIT`, `MINE`, or another code if never."""
        state = self.start
        for _ in range(self.cells.size):
            if policy[state] < 0:
                break
            state += self.offsets[policy[state]]
        return int(self.cells.flat[state])
