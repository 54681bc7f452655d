"""The global random generators of Python, NumPy and PyTorch. drl draws from none of them, but users' code does."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from drl.core.records import State

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_CPU = torch.device("cpu")


def generator_state(source: Any) -> Any:
    """In a form that a checkpoint can hold. The modules `random` and `numpy.random` stand for their generators."""
    if isinstance(source, torch.Generator):
        return source.get_state()
    if isinstance(source, np.random.Generator):
        state = source.bit_generator.state
    else:
        state = source.getstate() if hasattr(source, "getstate") else source.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def set_generator_state(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(state)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = json.loads(state)
    elif hasattr(source, "setstate"):
        version, words, spare_gaussian = json.loads(state)
        source.setstate((version, tuple(words), spare_gaussian))
    else:
        source.set_state(json.loads(state))


def _global_generators(device: torch.device) -> dict[str, Any]:
    generators = {"python": random, "numpy": np.random, "cpu": torch.default_generator}
    if device.type == "cuda":
        torch.cuda.init()
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    if device.type == "mps":
        generators["mps"] = torch.mps._get_default_mps_generator()
    return generators


def seed_globals(rng: np.random.Generator, device: torch.device = _CPU) -> None:
    for source in _global_generators(device).values():
        if isinstance(source, torch.Generator):
            source.manual_seed(int(rng.integers(2**63)))
        else:
            source.seed(int(rng.integers(2**32)))


def global_state(device: torch.device = _CPU) -> State:
    return {name: generator_state(source) for name, source in _global_generators(device).items()}


def load_global_state(state: State, device: torch.device = _CPU) -> None:
    """A generator that the state lacks, such as the GPU's in a run that began on a CPU, is left as it is."""
    for name, source in _global_generators(device).items():
        if name in state:
            set_generator_state(source, state[name])


@contextmanager
def seeded_globals(rng: np.random.Generator, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds them from `rng`, and gives the caller's own states back afterwards."""
    python = random.getstate()
    others = [(source, source.get_state()) for source in _global_generators(device).values() if source is not random]
    seed_globals(rng, device)
    try:
        yield
    finally:
        random.setstate(python)
        for source, state in others:
            source.set_state(state)
