"""`drl show`: what an agent has learned, as a table or a picture."""

import copy
import math
import os
from collections.abc import Collection
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from drl.core.errors import UserError
from drl.core.mdp import FiniteMDP
from drl.core.records import Array
from drl.core.spelling import option
from drl.envs import EnvFunction, EnvSource, Spaces
from drl.envs.gym import Env
from drl.envs.names import import_requested
from drl.nets import ActorCriticNetwork
from drl.nets.moments import reward_scale
from drl.problems.bicycle import BicycleEnv
from drl.run.assembly import build_trainer
from drl.run.boards import MOST_PRINTED_STATES, board_of
from drl.run.events import read_curve
from drl.run.folder import RunFolder
from drl.run.policy import Policy
from drl.run.request import saved_source

_TRACKED_TRIALS = 151  # as in Randløv and Alstrøm's figure
_STATES_AT_ONCE = 4096


def show(
    run: Policy | str | os.PathLike[str],
    plot: str | os.PathLike[str] | None = None,
    *,
    env: str | EnvFunction | None = None,
    imports: Collection[str] = (),
) -> str:
    """Returns the Q-table, or else V and any best actions. `plot` draws them, or the bicycle's two pictures."""
    import_requested(imports)
    policy = run if isinstance(run, Policy) else Policy.load(run)
    source = saved_source(policy.config, env, imports)
    policy.require_fit(source)
    if source.name == "drl/Bicycle-v0" and not isinstance(run, Policy):
        return _show_bicycle(RunFolder(run), policy, source, plot)
    if not source.spaces.discrete_sizes or source.spaces.continuous:
        raise UserError(f"Only discrete states and actions have a table, and {source.name} has {source.spaces}.")
    labels, encoded = _all_states(source.spaces)
    batches = np.array_split(encoded, len(encoded) // _STATES_AT_ONCE + 1)
    outputs = np.concatenate([policy.outputs(batch) for batch in batches])
    with closing(source.single()) as instance:
        board, legal = board_of(instance, source), np.ones((len(encoded), source.spaces.num_actions), bool)
        if labels is None and (source.maze or hasattr(instance.unwrapped, "P")):
            legal = FiniteMDP.from_env(instance).legal
        elif labels is not None:  # many combinations never occur, and still hold their initial values
            legal &= outputs.any(axis=1, keepdims=True)

    playable, actions, values = legal.any(axis=1), None, outputs[:, -1]
    if isinstance(policy.network, ActorCriticNetwork):
        values = values * (np.nan if policy.network.critic is None else reward_scale(policy.network))
    if not policy.config.predicts:
        outputs = np.where(legal, outputs[:, : legal.shape[1]], -np.inf)
        actions = np.where(playable, outputs.argmax(axis=1), -1)
        values = outputs.max(axis=1) if policy.has_q_values else values
    values = np.where(board.walls, np.nan, np.where(playable, values, 0.0))
    if plot is not None:
        from drl.run.pictures import draw_values

        draw_values(board, values, actions, f"Values learned by {policy.config.recipe} on {source.name}", plot)
    return board.q_table(outputs, legal, labels) if policy.has_q_values else board.text(values, actions, labels)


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
    parts = [digits[:, None] == np.arange(size) for digits, size in zip(np.transpose(combinations), sizes, strict=True)]
    return combinations, np.hstack(parts).astype(np.float32)


def _show_bicycle(folder: RunFolder, policy: Policy, source: EnvSource, plot: str | os.PathLike[str] | None) -> str:
    trials = [seconds for _, seconds in read_curve(folder.path, "episode/return")]
    if not trials:
        raise UserError("The bicycle's pictures need a run's folder, with at least one trial in its log.")
    summary = f"{len(trials):,} trials. The longest lasted {max(trials):,.1f} s."
    if plot is None:
        return f"{summary} Add {option('plot', 'FILE.png')} for the pictures."
    from drl.run.pictures import draw_bicycle

    # The tracks were never stored. One seed gives one run, so its first trials are simply ridden again.
    tracks: list[list[Any]] = []
    tracked = copy.copy(source)
    tracked.single = lambda: _Tracked(source.single(), tracks)  # type: ignore[method-assign]
    config = policy.config.model_copy(update={"log": policy.config.log.model_copy(update={"updates": False})})
    wanted = min(_TRACKED_TRIALS, len(trials))
    with closing(build_trainer(config, tracked, cores=1, followed=policy.followed).loop) as loop:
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
