"""ε-greedy exploration that holds each random action for a while (Dabney et al., 2021)."""

import numpy as np

from drl.core.records import Array, State, TimeStep
from drl.ops.masks import epsilon_greedy


class HeldExploration:
    """Each random action lasts from 1 to `longest` steps, uniformly. ε is still the share of steps that are random.

    One step of a joystick moves the player by a few pixels, and the next random one tends to undo it. A held action
    goes somewhere, and has an effect on the return that is large enough to learn from.
    """

    def __init__(self, num_envs: int, longest: int) -> None:
        self._longest = longest
        self._actions, self._steps_left = np.zeros((2, num_envs), np.int64)

    def choose(self, envs: slice, greedy: Array, step: TimeStep, epsilon: float, rng: np.random.Generator) -> Array:
        """For those environments. A hold ends early with its episode, or when its action becomes illegal."""
        actions, steps_left, count = self._actions[envs], self._steps_left[envs], len(greedy)
        steps_left *= step.mask[np.arange(count), actions] & ~step.first
        mean_hold = (1 + self._longest) / 2
        starting = (steps_left == 0) & (rng.random(count) < epsilon / (epsilon + mean_hold * (1 - epsilon)))
        actions[starting] = epsilon_greedy(greedy[starting], step.mask[starting], 1.0, rng)
        steps_left[starting] = rng.integers(1, self._longest + 1, np.count_nonzero(starting))
        chosen = np.where(steps_left > 0, actions, greedy)
        steps_left -= steps_left > 0
        return chosen

    def state_dict(self) -> State:
        return {"actions": self._actions, "steps_left": self._steps_left}

    def load_state_dict(self, state: State) -> None:
        self._actions[:], self._steps_left[:] = state["actions"], state["steps_left"]
