"""An Atari game inside a user's wrappers: recognising it, and storing each of its frames once."""

from typing import Any

import ale_py.env
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import FrameStackObservation

from drl.core.errors import UserError
from drl.core.records import Array, any_true
from drl.envs.ale.atari import AtariEnv, Protocol
from drl.envs.calls import EnvCall
from drl.envs.gym import GymVector
from drl.envs.vector import Outcome, VectorEnv
from drl.envs.wrappers.layers import Env, layers

_TRIAL_STEPS = 40


def protocol_of(env: Env) -> Protocol | None:
    """A game from `gymnasium.make` has whatever preprocessing its wrappers give it."""
    if not isinstance(env.action_space, Discrete):
        return None
    if isinstance(core := env.unwrapped, AtariEnv):
        return core.protocol
    return "custom" if isinstance(core, ale_py.env.AtariEnv) else None


def refuse_episodic_lives(env: Env) -> None:
    for layer in layers(env):
        if type(layer).__name__ == "EpisodicLifeEnv" or getattr(layer, "terminal_on_life_loss", False):
            raise UserError(
                f"{type(layer).__name__} ends an episode at a lost life, so scores would be of single lives. "
                "Do without that, and set life_loss_ends_episode=true."
            )


def stack_depth(env: Env) -> int:
    """The frames in an observation, if the wrappers leave it a stack that moves along one at a time. Otherwise 1."""
    stacker = next((layer for layer in layers(env) if isinstance(layer, FrameStackObservation)), None)
    if stacker is None:
        return 1
    envs, rng = GymVector([env]), np.random.default_rng(0)
    if envs.spaces.packing or envs.spaces.shape[0] % stacker.stack_size:
        return 1
    frames = NewestFrames(envs, stacker.stack_size)
    try:
        step = frames.reset([0])
        for _ in range(_TRIAL_STEPS):
            step = frames.step([rng.choice(np.flatnonzero(step.mask[0]))])
    except _NotAStack:
        return 1
    return stacker.stack_size


class _NotAStack(UserError):
    pass


class NewestFrames(VectorEnv):
    """Passes on the newest frame of each stack, having checked that the trainer will rebuild the rest."""

    def __init__(self, envs: VectorEnv, stack: int) -> None:
        self.stack, self._envs = stack, envs
        super().__init__(envs.num_envs, envs.spaces)
        self._stacks = np.zeros((envs.num_envs, stack, *self.frame_shape), envs.spaces.dtype)

    def restore_carried(self, carried: list[Any]) -> None:
        self._envs.restore_carried(carried)

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        self._envs.send(actions, seeds)

    def _recv(self) -> Outcome:
        step = self._envs.recv()
        stacks, expected = step.observation.reshape(self._stacks.shape), self._stacks[:, 1:]
        if any_true(step.first):
            expected = expected.copy()
            expected[step.first] = stacks[step.first, -1:]
        if not np.array_equal(stacks[:, :-1], expected):
            raise _NotAStack(
                "The game's wrappers changed earlier frames of a stack, so its frames cannot be stored singly. "
                "Train with envs.share_frames=false."
            )
        self._stacks, self.carried, self.final_infos = stacks, self._envs.carried, self._envs.final_infos
        return Outcome(stacks[:, -1].copy(), *(getattr(step, field) for field in Outcome._fields[1:]))

    def _call(self, call: EnvCall) -> list[Any]:
        return self._envs.call(call)

    def close(self) -> None:
        self._envs.close()
