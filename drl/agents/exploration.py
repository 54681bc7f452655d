"""ε-greedy exploration, plain or with each random action held for a while."""

import numpy as np

from drl.core.records import Array, State, TimeStep
from drl.core.schedules import Schedule
from drl.ops.masks import epsilon_greedy


class EpsilonGreedy:
    """Exploration that sometimes takes a uniformly random legal action.

    Args:
        epsilon: The probability of a random action, as a function of the environment steps.
        warmup_steps: So many steps at first are all random, since an untrained network would repeat a few actions.
    """

    def __init__(self, epsilon: Schedule, warmup_steps: int = 0) -> None:
        self._epsilon, self._warmup_steps = epsilon, warmup_steps

    def epsilon(self, steps: int) -> float:
        return 1.0 if steps < self._warmup_steps else self._epsilon(steps)

    def choose(self, envs: slice, greedy: Array, step: TimeStep, steps: int, rng: np.random.Generator) -> Array:
        return epsilon_greedy(greedy, step.mask, self.epsilon(steps), rng)


class HeldExploration(EpsilonGreedy):
    """Each random action lasts from 1 to `longest` steps, uniformly. ε is still the share of steps that are random.

    One step of a joystick moves the player by a few pixels, and the next random one tends to undo it. A held action
    goes somewhere, and has an effect on the return that is large enough to learn from (Dabney et al., 2021).
    """

    def __init__(self, epsilon: Schedule, warmup_steps: int, num_envs: int, longest: int) -> None:
        super().__init__(epsilon, warmup_steps)
        self._longest = longest
        self._actions, self._steps_left = np.zeros((2, num_envs), np.int64)

    def choose(self, envs: slice, greedy: Array, step: TimeStep, steps: int, rng: np.random.Generator) -> Array:
        """For those environments. A hold ends early with its episode, or when its action becomes illegal."""
        actions, steps_left, count = self._actions[envs], self._steps_left[envs], len(greedy)
        steps_left *= step.mask[np.arange(count), actions] & ~step.first
        epsilon, mean_hold = self.epsilon(steps), (1 + self._longest) / 2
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
