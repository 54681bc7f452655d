"""What a classic agent needs at each step, in plain Python: features, a policy to follow, and explanations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from drl import nets
from drl.agents import classic
from drl.core.formatting import format_number
from drl.envs import EnvSource, Spaces
from drl.envs.gym import require_finite
from drl.nets.linear import Features


def feature_function(encoder: nets.Encoder, spaces: Spaces) -> Callable[[Any], Features]:
    """The encoder's features of one observation, as the environment gives it."""
    first_state, states = (
        int(getattr(spaces.observation, "start", 0)) if spaces.kind == "discrete" else 0,
        encoder.features,
    )

    def one_hot(observation: Any) -> Features:
        if type(observation) is int and 0 <= (state := observation - first_state) < states:
            return ((state, 1.0),)
        return ((spaces.encode(observation).item(), 1.0),)

    def vector(observation: Any) -> Features:
        require_finite(encoded := spaces.encode(observation))
        if isinstance(encoder, nets.Grids):
            return [(cell, 1.0) for cell in encoder.cells(encoded)]
        assert isinstance(encoder, nets.Flatten)
        numbers = [*(encoded.ravel() * encoder.scale).tolist(), 1.0]  # the last is for the bias
        return [(index, number) for index, number in enumerate(numbers) if number]

    return one_hot if spaces.kind == "discrete" else vector


def follow(act: Callable[[Any, Any], Any] | None, spaces: Spaces, observation: Any, legal: Sequence[int]) -> int:
    assert act is not None, "a random policy always explores"
    mask = np.zeros(spaces.num_actions, bool)
    mask[list(legal)] = True
    return int(spaces.actions.from_env(act(observation, mask))[0])


def print_update(source: EnvSource, predicts: bool, update: classic.Update) -> None:
    """Q(6, up) = 0 + 0.7 * (-10 + 0.8 * 0 - 0) = -7"""

    def shown(number: float) -> str:
        return format_number(number, decimals=0, digits=6)

    def operand(number: float) -> str:
        return f"({shown(number)})" if number < 0 else shown(number)

    state = "+".join(str(index) for index, _ in update.features)
    name = f"V({state})" if predicts else f"Q({state}, {source.action_names[update.output]})"
    error = f"{shown(update.reward)} + {shown(update.gamma)} * {operand(update.next_value)} - {operand(update.before)}"
    print(f"{name} = {shown(update.before)} + {shown(update.step_size)} * ({error}) = {shown(update.after)}")
