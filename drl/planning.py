"""Exact values of a finite MDP: policy evaluation, policy iteration and value iteration.

At γ 1 only policies that are sure to end the episode count. States that have none are `trapped`: their
values are NaN, and actions that might lead to them are left out.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # it imports scipy.sparse at its first use, which most runs never reach

from drl.core.errors import UserError
from drl.core.mdp import FiniteMDP, reachable
from drl.core.records import Array

NO_ACTION = -1

# An action must win by this share of the value to replace another, so that rounding cannot cause a cycle.
_MARGIN = 1e-11
_SWEEPS_BETWEEN_CHECKS = 200


@dataclass(frozen=True, eq=False)
class Solution:
    """The optimal values and policy of a `FiniteMDP`.

    Attributes:
        values: In shape [state]. At γ 1 they are NaN in trapped states.
        q_values: In shape [state, action]. Actions that are illegal, or at γ 1 might lead to a trap, have -inf.
        policy: The best action, in shape [state]. It is `NO_ACTION` (-1) where there is nothing to choose.
        trapped: Booleans in shape [state], true where no policy is sure to end the episode.
        start_value: The expected return from the start of an episode.
    """

    values: Array
    q_values: Array
    policy: Array
    trapped: Array
    start_value: float


def policy_evaluation(mdp: FiniteMDP, policy: Array | None, gamma: float) -> Array:
    """Returns a policy's values in shape [state], by one sparse solve. At γ 1 they are NaN where it might never end.

    Args:
        mdp: A `FiniteMDP`.
        policy: An action for each state, or probabilities in shape [state, action]. None is uniform over legal actions.
        gamma: The discount factor, from 0 to 1.
    """
    _require_discount(gamma)
    states, actions = mdp.num_states, mdp.num_actions
    probabilities = _as_probabilities(mdp, policy)
    (rows,) = probabilities.ravel().nonzero()
    choices = scipy.sparse.csr_array(
        (probabilities.ravel()[rows], (rows // actions, rows)), shape=(states, states * actions)
    )
    moves = choices @ mdp.transitions

    finite = np.ones(states, bool)
    if gamma == 1:
        origins, arrivals = moves.nonzero()
        can_end = reachable(arrivals, origins, np.append(mdp.terminal, True))
        finite = ~reachable(arrivals, origins, ~can_end)[:states]
    (solved,) = (finite & probabilities.any(axis=1)).nonzero()
    values = np.where(finite, 0.0, np.nan)
    if len(solved):
        system = scipy.sparse.eye_array(len(solved)) - gamma * moves[solved][:, solved]
        values[solved] = scipy.sparse.linalg.spsolve(system.tocsc(), (probabilities * mdp.rewards).sum(axis=1)[solved])
    return values


def policy_iteration(mdp: FiniteMDP, gamma: float) -> Solution:
    """Returns the `Solution` of an `mdp` at the discount factor `gamma`.

    It evaluates a policy exactly and makes it greedy, until the policy no longer changes.
    """
    return _improve_until_stable(mdp, gamma, sweeps=1)


def value_iteration(mdp: FiniteMDP, gamma: float) -> Solution:
    """Returns the `Solution` of an `mdp` at the discount factor `gamma`, by Bellman backups of all states.

    Small changes prove nothing at γ 1, so once the values settle the greedy policy is evaluated exactly, as it also is
    every 200 sweeps. The sweeps go on from those values unless nothing can improve on them.
    """
    return _improve_until_stable(mdp, gamma, _SWEEPS_BETWEEN_CHECKS)


def _improve_until_stable(mdp: FiniteMDP, gamma: float, sweeps: int) -> Solution:
    _require_discount(gamma)
    trapped, safe = _sure_to_end(mdp)
    allowed = safe if gamma == 1 else mdp.legal
    active = allowed.any(axis=1)
    policy = np.where(safe.any(axis=1), _shortest_way_out(mdp, safe), allowed.argmax(axis=1))

    # Laid out as [action, state], which makes the maximum over actions several times quicker.
    by_action = np.arange(allowed.size).reshape(allowed.shape).T.ravel()
    discounted_moves = gamma * mdp.transitions[by_action][:, :-1]
    rewards = np.where(allowed, mdp.rewards, -np.inf).T.copy()
    rewards[0, ~active] = 0
    states = np.arange(mdp.num_states)

    def backup(values: Array) -> Array:
        return rewards + (discounted_moves @ values).reshape(rewards.shape)

    while True:
        exact = policy_evaluation(mdp, np.where(active, policy, NO_ACTION), gamma)
        if np.isnan(exact[active]).any():  # improving on a policy that ends gave one that does not
            raise UserError(
                f"State {np.argmax(active & np.isnan(exact))} can reach a cycle with positive reward, so at gamma 1 "
                "it has no finite value. Use a gamma below 1, or lower the reward."
            )
        values = exact = np.where(active, exact, 0.0)
        margin = _MARGIN * (np.abs(exact) + np.abs(mdp.rewards[states, policy]) + 1e-3 * np.abs(exact).max())
        improved = policy.copy()
        for _ in range(sweeps):
            q_values = backup(values)
            best = np.where(active, q_values.max(axis=0), 0.0)
            (switching,) = (active & (best > q_values[improved, states] + margin)).nonzero()
            improved[switching] = q_values[:, switching].argmax(axis=0)
            settled, values = (best <= values + margin).all(), best
            if settled:
                break
        if np.array_equal(improved, policy):
            break
        policy = improved

    q_values = np.where(allowed, backup(exact).T, -np.inf)
    values = np.where(trapped & (gamma == 1), np.nan, exact)
    start_value = float(mdp.start[mdp.start > 0] @ values[mdp.start > 0])
    return Solution(values, q_values, np.where(active, policy, NO_ACTION), trapped, start_value)


def _sure_to_end(mdp: FiniteMDP) -> tuple[Array, Array]:
    """The trapped states, and the legal actions that cannot lead to one."""
    rows, arrivals = mdp.transitions.nonzero()
    safe = mdp.legal.copy()
    while True:
        usable = safe.ravel()[rows]
        can_end = reachable(arrivals[usable], rows[usable] // mdp.num_actions, np.append(mdp.terminal, True))
        risky = rows[usable & ~can_end[arrivals]]
        if not len(risky):
            return ~can_end[:-1], safe
        safe.ravel()[risky] = False


def _shortest_way_out(mdp: FiniteMDP, safe: Array) -> Array:
    """A first policy that is sure to end, and is often nearly the best: the cheapest route, by Dijkstra.

    From an arbitrary one, news of the exit would spread a cell a sweep, and a long maze would take minutes.
    """
    moves = mdp.transitions.tocoo()
    usable = safe.ravel()[moves.row]
    rows, arrivals, probabilities = moves.row[usable], moves.col[usable], moves.data[usable]
    origins, end = rows // mdp.num_actions, mdp.num_states
    costs = np.maximum(-mdp.rewards.ravel()[rows], 0)
    costs = (costs + 1e-3 * (costs.mean() if costs.any() else 1)) / probabilities  # an unlikely move needs many tries

    # Several actions may join the same two states, and a sparse matrix would add their costs up.
    pairs = origins.astype(np.int64) * (end + 1) + arrivals
    order = np.lexsort((costs, pairs))
    cheapest = order[np.unique(pairs[order], return_index=True)[1]]
    edges = arrivals[cheapest].astype(np.int32), origins[cheapest].astype(np.int32)
    graph = scipy.sparse.csr_array((costs[cheapest], edges), shape=(end + 1, end + 1))
    _, towards_end = scipy.sparse.csgraph.dijkstra(graph, indices=end, return_predecessors=True)
    chosen = cheapest[towards_end[origins[cheapest]] == arrivals[cheapest]]
    policy = np.zeros(end, np.int64)
    policy[origins[chosen]] = rows[chosen] % mdp.num_actions
    return policy


def _as_probabilities(mdp: FiniteMDP, policy: Array | None) -> Array:
    if policy is None:
        return mdp.legal / np.maximum(1, mdp.legal.sum(axis=1, keepdims=True))
    table = np.asarray(policy)
    if table.shape == (mdp.num_states,) and np.isin(table, range(NO_ACTION, mdp.num_actions)).all():
        table = table[:, None] == np.arange(mdp.num_actions)
    if table.shape != mdp.legal.shape:
        raise UserError(f"A policy is an action for each state, or probabilities of shape {mdp.legal.shape}.")
    probabilities = table * mdp.legal.any(axis=1, keepdims=True).astype(float)
    totals = probabilities.sum(axis=1)
    wrong = ((probabilities < 0) | (probabilities != 0) & ~mdp.legal).any(axis=1) | ~(
        np.isclose(totals, 1) | (totals == 0)
    )
    if wrong.any():
        raise UserError(
            f"In state {wrong.argmax()} the policy must choose among legal actions, with probabilities of sum 1."
        )
    return probabilities


def _require_discount(gamma: float) -> None:
    if not 0 <= gamma <= 1:
        raise UserError(f"gamma must be from 0 to 1, not {gamma}.")
