"""A finite Markov decision process, held sparsely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy  # it imports scipy.sparse at its first use, which most runs never reach
from numpy.typing import ArrayLike

from drl.core.errors import UserError
from drl.core.records import Array

_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """A finite Markov decision process, held sparsely. Build one with `from_arrays` or `from_env`.

    Attributes:
        transitions: Sparse probabilities, in shape [state × action, state + 1]. Row `state * num_actions + action` has
            each next state's, and last the probability that the episode ends. Illegal actions have empty rows.
        rewards: Expected rewards, in shape [state, action].
        legal: Booleans in shape [state, action]. Terminal states have no legal action.
        terminal: Booleans in shape [state].
        start: The probability of starting in each state, in shape [state].
    """

    transitions: "scipy.sparse.csr_array"
    rewards: Array
    legal: Array
    terminal: Array
    start: Array

    @property
    def num_states(self) -> int:
        return int(self.legal.shape[0])

    @property
    def num_actions(self) -> int:
        return int(self.legal.shape[1])

    @classmethod
    def from_outcomes(
        cls,
        rows: Array,
        next_states: Array,
        probabilities: Array,
        rewards: Array,
        legal: Array,
        terminal: Array,
        start: Array,
    ) -> Self:
        """From one entry for each outcome of each action. A next state of `len(terminal)` ends the episode."""
        states = len(terminal)
        legal = legal & ~terminal[:, None]
        kept = legal.ravel()[rows] & (probabilities != 0)
        rows, next_states, probabilities = rows[kept], next_states[kept], probabilities[kept]
        columns = np.where(np.append(terminal, True)[next_states], states, next_states)
        transitions = scipy.sparse.csr_array((probabilities, (rows, columns)), shape=(legal.size, states + 1))

        totals = transitions.sum(axis=1)
        wrong = legal.ravel() & ~(np.abs(totals - 1) < _ROUNDING)
        wrong[rows[probabilities < 0]] = True
        if wrong.any():
            state, action = divmod(int(wrong.argmax()), legal.shape[1])
            raise UserError(
                f"The probabilities after action {action} in state {state} must be 0 or more, and sum to 1."
            )
        if not np.isfinite(rewards[legal]).all():
            raise UserError("The rewards of legal actions must be finite.")
        transitions.data /= np.repeat(totals, np.diff(transitions.indptr))  # at γ 1, rounding would add up
        return cls(transitions, np.where(legal, rewards, 0.0), legal, terminal, start)

    @classmethod
    def from_arrays(
        cls,
        transitions: "ArrayLike | scipy.sparse.sparray",
        rewards: ArrayLike,
        *,
        legal: ArrayLike | None = None,
        terminal: Sequence[int] | Array = (),
        start: int | ArrayLike = 0,
    ) -> Self:
        """Builds the process from tables. A state that only ever returns to itself, for no reward, is terminal.

        Args:
            transitions: Probabilities in shape [state, action, next state], or sparse in [state × action, next state].
            rewards: Expected rewards, in shape [state, action].
            legal: Booleans in shape [state, action]. By default every action is legal.
            terminal: A list of states, or a boolean for each state.
            start: A state, or a probability for each state.
        """
        reward_table = np.asarray(rewards, float)
        table: Any = transitions if scipy.sparse.issparse(transitions) else np.asarray(transitions, float)
        states, actions = reward_table.shape if reward_table.ndim == 2 else (0, 0)
        legal_table = np.ones((states, actions), bool) if legal is None else np.asarray(legal, bool)
        if table.shape not in ((states, actions, states), (states * actions, states)) or not states * actions:
            raise UserError(
                "transitions must be [state, action, next state] and rewards [state, action], "
                f"but their shapes are {table.shape} and {reward_table.shape}."
            )
        chances_of_starting = np.asarray(np.arange(states) == start if np.ndim(start) == 0 else start, float)
        if legal_table.shape != (states, actions) or chances_of_starting.shape != (states,):
            raise UserError(f"legal must have shape {(states, actions)}, and start one entry for each state.")
        if abs(chances_of_starting.sum() - 1) > _ROUNDING:
            raise UserError(f"start must be a state below {states}, or probabilities that sum to 1.")
        listed = np.atleast_1d(terminal)
        ends = listed if listed.dtype == bool else np.isin(np.arange(states), listed)
        if ends.shape != (states,) or (listed.dtype != bool and ends.sum() != len(listed)):
            raise UserError(f"terminal must list different states below {states}, or have a boolean for each state.")
        entries = scipy.sparse.coo_array(table.reshape(states * actions, states))
        leaves = np.isin(np.arange(states * actions), entries.row[entries.col != entries.row // actions])
        ends = ends | ~(legal_table & (leaves.reshape(states, actions) | (reward_table != 0))).any(axis=1)
        return cls.from_outcomes(
            entries.row, entries.col, entries.data.astype(float), reward_table, legal_table, ends, chances_of_starting
        )

    @classmethod
    def from_env(cls, env: Any) -> Self:
        """Builds the process from an `env` with a method `finite_mdp`, or with a table `P[state][action]`.

        As in Gymnasium's toy text, the table lists outcomes as (probability, next state, reward, terminated).
        """
        core = env.unwrapped
        if hasattr(core, "finite_mdp"):
            return core.finite_mdp()
        if not hasattr(core, "P") or not hasattr(core.observation_space, "n"):
            name = core.spec.id if core.spec else type(core).__name__
            raise UserError(f"{name} has no table P of its transitions, so it cannot be planned. Use drl train.")
        states, actions = int(core.observation_space.n), int(core.action_space.n)
        first_state, first_action = int(core.observation_space.start), int(core.action_space.start)
        outcomes = [
            ((state - first_state) * actions + action - first_action, *outcome)
            for state, choices in _items(core.P)
            for action, results in _items(choices)
            for outcome in results
        ]
        row_numbers, probabilities, arrivals, rewards, flags = np.array(outcomes, float).T
        rows, next_states, ends = row_numbers.astype(int), arrivals.astype(int) - first_state, flags.astype(bool)
        start = getattr(core, "initial_state_distrib", None)
        if start is None:
            start = np.arange(states) == env.reset(seed=0)[0] - first_state

        # A table flags transitions, not states. A state is terminal if play only ever arrives there to end.
        terminal = np.zeros(states, bool)
        terminal[next_states[ends & (probabilities > 0)]] = True
        going_on = ~ends & (probabilities > 0)
        terminal &= ~reachable(rows[going_on] // actions, next_states[going_on], np.asarray(start) > 0)
        legal = np.bincount(rows, minlength=states * actions).reshape(states, actions) > 0
        if hasattr(core, "action_mask"):  # Taxi's table lists moves that it masks
            legal &= np.array([core.action_mask(first_state + state) for state in range(states)], bool)
        return cls.from_outcomes(
            rows,
            np.where(ends, states, next_states),
            probabilities,
            np.bincount(rows, probabilities * rewards, states * actions).reshape(states, actions),
            legal,
            terminal,
            np.asarray(start, float),
        )


def reachable(tails: Array, heads: Array, origins: Array) -> Array:
    """Flags the nodes that edges from `tails` to `heads` lead to, starting from those flagged in `origins`."""
    root = len(origins)
    (firsts,) = origins.nonzero()
    edges = np.append(tails, np.full(len(firsts), root)), np.append(heads, firsts)
    graph = scipy.sparse.csr_array((np.ones(len(edges[0])), edges), shape=(root + 1, root + 1))
    found = np.zeros(root + 1, bool)
    found[scipy.sparse.csgraph.breadth_first_order(graph, root, return_predecessors=False)] = True
    return found[:root]


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
