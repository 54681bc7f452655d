"""`drl show`: what an agent has learned, as a table or a picture."""

import copy
import math
import os
from collections.abc import Collection
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import MultiDiscrete

from drl.algorithms import Resources
from drl.core.errors import UserError
from drl.core.mdp import FiniteMDP
from drl.core.records import Array
from drl.core.spelling import option
from drl.envs import EnvFunction, EnvSource, Spaces
from drl.envs.gym import Env
from drl.envs.names import import_requested
from drl.envs.observations.parts import OneHots
from drl.experiments.fine_tuning import start_of_run
from drl.policies.policy import Policy
from drl.policies.sources import saved_source
from drl.problems.bicycle import BicycleEnv
from drl.storage.events import read_curve
from drl.storage.folder import RunFolder
from drl.teaching.boards import MOST_PRINTED_STATES, board_of

_TRACKED_TRIALS = 151  # as in Randløv and Alstrøm's figure
_STATES_AT_ONCE = 4096
_MEMORY_NOTE = "This policy has a memory. Each state is shown as if it were the first of an episode."


def show(
    run: Policy | str | os.PathLike[str],
    plot: str | os.PathLike[str] | None = None,
    *,
    env: str | EnvFunction | None = None,
    imports: Collection[str] = (),
) -> str:
    """Returns a policy's Q-table as text, or else its state values and best actions.

    It is for discrete states and actions, and for a run on the bicycle.

    Args:
        run: A `Policy`, a `Run`, a run's folder or a .safetensors file.
        plot: A picture file in which to draw the values and actions, or the bicycle's two charts.
        env: An id or a function. The default is the training environment.
        imports: As in `load`.
    """
    import_requested(imports)
    policy = run if isinstance(run, Policy) else Policy.load(run)
    source = saved_source(policy.config, env, imports)
    policy.require_fit(source)
    source = source.with_spaces(source.spaces.with_actions(policy.spaces.actions))
    if source.name == "drl/Bicycle-v0" and not isinstance(run, Policy):
        return _show_bicycle(RunFolder(run), policy, source, plot)
    if not source.spaces.discrete_sizes or source.spaces.actions.shape:
        raise UserError(f"Only discrete states and actions have a table, and {source.name} has {source.spaces}.")
    labels, encoded = _all_states(source.spaces)
    with closing(source.single()) as instance:
        board, legal = board_of(instance, source), np.ones((len(encoded), source.spaces.num_actions), bool)
        if labels is None and (source.maze or hasattr(instance.unwrapped, "P")):
            legal = FiniteMDP.from_env(instance).legal
    outputs = _outputs(policy, encoded, legal)
    if labels is not None:  # many combinations never occur, and still hold their initial values
        legal &= _has_learned(outputs)[:, None]

    playable, values = legal.any(axis=1), outputs.get("value", np.nan)
    actions = np.where(playable, outputs["action"], -1) if "action" in outputs else None
    values = np.where(board.walls, np.nan, np.where(playable, values, 0.0))
    if plot is not None:
        from drl.teaching.pictures import draw_values

        draw_values(board, values, actions, f"Values learned by {policy.config.recipe} on {source.name}", plot)
    note = f"\n{_MEMORY_NOTE}" if "state" in outputs else ""
    if "q_values" in outputs:
        return board.q_table(np.where(legal, outputs["q_values"], -np.inf), legal, labels) + note
    return board.text(values, actions, labels) + note


def _outputs(policy: Policy, encoded: Array, legal: Array) -> dict[str, Array]:
    parts = [slice(start, start + _STATES_AT_ONCE) for start in range(0, len(encoded), _STATES_AT_ONCE)]
    batches = [policy.outputs(encoded[part], legal[part]) for part in parts]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _has_learned(outputs: dict[str, Array]) -> Array:
    """For each state: whether it differs from a new table's, which has values of 0 and no preferred action."""
    preferences = [np.ptp(outputs[name], axis=1) for name in ("q_values", "probabilities") if name in outputs]
    signs = [*preferences, *([outputs["value"]] if "value" in outputs else [])]
    return np.any(signs, axis=0) if signs else np.ones(len(outputs["action"]), bool)


def _all_states(spaces: Spaces) -> tuple[list[tuple[int, ...]] | None, Array]:
    """Labels, unless the states are simply numbered, and every observation encoded."""
    sizes = spaces.discrete_sizes
    if spaces.kind == "discrete":
        return None, np.arange(sizes[0])[:, None]
    if math.prod(sizes) > MOST_PRINTED_STATES:
        raise UserError(
            f"{math.prod(sizes):,} combinations are too many to show. The limit is {MOST_PRINTED_STATES:,}."
        )
    combinations = list(np.ndindex(*sizes))
    one_hots = OneHots(MultiDiscrete(sizes), ()).arrange(np.array(combinations))
    return combinations, one_hots.astype(np.float32)


def _show_bicycle(folder: RunFolder, policy: Policy, source: EnvSource, plot: str | os.PathLike[str] | None) -> str:
    trials = [seconds for _, seconds in read_curve(folder.path, "episode/return")]
    if not trials:
        raise UserError("The bicycle's pictures need a run's folder, with at least one trial in its log.")
    summary = f"{len(trials):,} trials. The longest lasted {max(trials):,.1f} s."
    if plot is None:
        return f"{summary} Add {option('plot', 'FILE.png')} for the pictures."
    from drl.teaching.pictures import draw_bicycle

    # The tracks were never stored. One seed gives one run, so its first trials are simply ridden again.
    tracks: list[list[Any]] = []
    tracked = copy.copy(source)
    tracked.single = lambda: _Tracked(source.single(), tracks)  # type: ignore[method-assign]
    config = policy.config.model_copy(update={"log": policy.config.log.model_copy(update={"updates": False})})
    if config.init_from:
        config = config.starting_with(config.fit(start_of_run(config, folder, None), source.spaces))
    wanted = min(_TRACKED_TRIALS, len(trials))
    resources = Resources(tracked, follow=policy.followed.act if policy.followed else None)
    with closing(config.build_trainer(resources).loop) as loop:
        for _ in loop:
            if len(tracks) >= wanted:
                break
    draw_bicycle(trials, [np.array(track) for track in tracks[:wanted]], plot)
    return summary


class _Tracked(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each finished trial's wheel positions to a list."""

    def __init__(self, env: Env, tracks: list[list[Any]]) -> None:
        super().__init__(env)
        self._tracks, self._track = tracks, list[Any]()

    def step(self, action: Any) -> Any:
        outcome, bicycle = self.env.step(action), self.unwrapped
        assert isinstance(bicycle, BicycleEnv)
        self._track.append((*bicycle.back_wheel, *bicycle.front_wheel))
        if outcome[2] or outcome[3]:
            self._tracks.append(self._track)
            self._track = []
        return outcome
