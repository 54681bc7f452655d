"""For an environment that draws from the global generators, as `np.random.rand()` does: a stream of its own.

Shared with the other environments and the network, those draws would not repeat from the environment's seed.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from drl.envs.wrappers.layers import Env, Unlisted

# Swapping every generator takes longer than a quick step. So one that is not drawn from by then is left alone.
_TRIAL_CALLS = 64


class _Global(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]
    position: Callable[[], Any]  # compares unequal after a draw


def _numpy_position() -> tuple[bytes, int]:
    state = get_bit_generator().state["state"]
    return state["key"].tobytes(), state["pos"]


def _global_generators() -> dict[str, _Global]:
    from torch import default_generator as cpu  # `drl list` does not wait for PyTorch

    return {
        "python": _Global(random.getstate, random.setstate, random.seed, random.getstate),
        "numpy": _Global(get_bit_generator, set_bit_generator, np.random.seed, _numpy_position),
        "torch": _Global(cpu.get_state, cpu.set_state, cpu.manual_seed, lambda: cpu.get_state().numpy().tobytes()),
    }


class OwnGenerators(Unlisted):
    """Swaps the environment's own generators in for each call. A seeded reset seeds them."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._globals = _global_generators()
        self._own = {name: generator.get() for name, generator in self._globals.items()}
        self._own["numpy"] = np.random.MT19937(0)  # the object is swapped, since setting its state takes 50 µs
        self.findings = [_TRIAL_CALLS, []]

    @property
    def findings(self) -> list[Any]:
        """How far the trial has got. A seeded reset repeats only from the same findings."""
        return [self._trial_calls, sorted(self._drawn)]

    @findings.setter
    def findings(self, findings: list[Any]) -> None:
        self._trial_calls, self._drawn = findings[0], set(findings[1])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._call(partial(self.env.reset, seed=seed, options=options), seed)

    def step(self, action: Any) -> Any:
        return self._call(partial(self.env.step, action)) if self._trial_calls or self._drawn else self.env.step(action)

    def _call(self, method: Callable[[], Any], seed: int | None = None) -> Any:
        swapped = [(name, each) for name, each in self._globals.items() if self._trial_calls or name in self._drawn]
        outside = [generator.get() for _, generator in swapped]
        try:
            for name, generator in swapped:
                generator.set(self._own[name])
                if seed is not None:  # NumPy and PyTorch would give the same bits for one seed
                    generator.seed((2 * seed + (name == "torch")) % 2**32)
            return self._try(method) if self._trial_calls else method()
        finally:
            for (name, generator), theirs in zip(swapped, outside, strict=True):
                self._own[name] = generator.get()
                generator.set(theirs)

    def _try(self, method: Callable[[], Any]) -> Any:
        before = {name: generator.position() for name, generator in self._globals.items()}
        outcome = method()
        self._drawn |= {name for name, generator in self._globals.items() if generator.position() != before[name]}
        self._trial_calls -= 1
        return outcome
