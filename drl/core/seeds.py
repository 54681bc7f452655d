"""Independent random streams from one seed, so that using one never disturbs another."""

from enum import IntEnum

import numpy as np

# ALE takes 32-bit signed seeds, and reads a negative one as "unseeded".
ENV_SEED_LIMIT = 2**31


class Stream(IntEnum):
    INITIALISATION = 0
    ACTING = 1
    SAMPLING = 2
    ENVIRONMENTS = 3
    EVALUATION = 4
    GLOBALS = 5  # the global generators, which users' code draws from
    CALLBACKS = 6


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    """The `index`-th generator of a stream. All randomness is NumPy's, so its state moves between devices."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, index)))
