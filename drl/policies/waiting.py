"""Noticing that an Atari game stands still, waiting for an action that the policy does not take."""

import zlib
from collections import deque

import numpy as np

from drl.core.records import Array, any_true

# 256 frames, the period of the counter from which games take their animation and their randomness.
CYCLE_STEPS = 64


class WaitDetector:
    """A game waits once it has repeated a whole cycle of observations, with one action held and no reward.

    Sticky actions cannot change an action that is held, so nothing random is left but the next exploring step.
    """

    def __init__(self) -> None:
        self._checksums: deque[int] = deque(maxlen=CYCLE_STEPS)
        self._held: int | None = None
        self._repeats = 0

    def is_waiting(self, action: int, reward: float, observation: Array) -> bool:
        """Call it after every step."""
        if action != self._held or reward:
            self._held = action
            self._checksums.clear()
        checksum = zlib.crc32(observation.data)
        repeated = len(self._checksums) == CYCLE_STEPS and self._checksums[0] == checksum
        self._repeats = self._repeats + 1 if repeated else 0
        self._checksums.append(checksum)
        return self._repeats >= CYCLE_STEPS


def skip_greedy_cycles(rng: np.random.Generator, epsilon: float, steps_left: int) -> int:
    """The steps in the whole cycles before the next exploring step, or the limit. It uses up their draws."""
    skipped = 0
    while skipped + CYCLE_STEPS < steps_left:
        before = rng.bit_generator.state
        if epsilon and any_true(rng.random(CYCLE_STEPS) < epsilon):  # the draws that `epsilon_greedy` would make
            rng.bit_generator.state = before
            break
        skipped += CYCLE_STEPS
    return skipped
