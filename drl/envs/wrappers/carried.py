"""State that a user's environment carries from one episode into the next, such as a curriculum's level.

Replaying from a seed does not bring it back. Numbers are saved and restored. For lists and dicts only the
length is kept, which shows whether they were lost.
"""

import re
from collections import deque
from typing import Any

import numpy as np

from drl.envs.wrappers.layers import Env, is_users, layers
from drl.envs.wrappers.own_generators import OwnGenerators

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_CONTAINERS = (list, dict, set, deque)
# These number things that belong to one process. In the next they would stand for something else.
_HANDLE = re.compile(r"(^|_)(id|uid|pid|fd|port|handle|client|socket)($|_|\d)|[a-z](Id|Client)|^_?np_random")


class CarriedState:
    """Makes one environment's seeded resets, and notes its attributes before and after each."""

    def __init__(self, env: Env, inner: list[Any] | None = None) -> None:
        """`inner` has the objects whose attributes count, if those are not its layers."""
        self._env, self._generators = env, env if isinstance(env, OwnGenerators) else None
        self._numbers: dict[str, tuple[object, str, Any]] = {}  # the owner, the attribute and its first value
        self._containers: dict[str, tuple[object, str]] = {}
        for label, owner in _owners(inner or layers(env)).items():
            classes = [vars(base) for base in type(owner).__mro__]
            for name in sorted({name for scope in (vars(owner), *classes) for name in scope}):
                value = next(scope[name] for scope in (vars(owner), *classes) if name in scope)
                if isinstance(value, _NUMBERS) and not _HANDLE.search(name):
                    self._numbers[f"{label}.{name}"] = owner, name, value
                elif isinstance(value, _CONTAINERS) and name in vars(owner):
                    self._containers[f"{label}.{name}"] = owner, name
        self._restoring: dict[str, Any] | None = None
        self.noted: dict[str, Any] | None = None  # at the latest seeded reset

    def restore(self, noted: dict[str, Any] | None) -> None:
        """The next seeded reset is a repeat of the one at which this was noted."""
        self._restoring = noted

    def reset(self, seed: int) -> Any:
        if not (self._numbers or self._containers or self._generators):
            return self._env.reset(seed=seed)
        saved = self._restoring
        findings = (saved or {}).get("findings") or (self._generators and self._generators.findings)
        before, opening = self._changed_numbers(), self._reset_from(findings, seed)
        if saved:
            # Only what the reset did not set right by itself is touched, so a sound environment is left alone.
            after, before, self._restoring = self._changed_numbers(), saved["before"], None
            if stale := [key for key in self._numbers if after.get(key) != saved["after"].get(key)]:
                for key in stale:
                    owner, name, first = self._numbers[key]
                    setattr(owner, name, _from_plain(before[key]) if key in before else first)
                opening = self._reset_from(findings, seed)
        after = self._changed_numbers()
        self.noted = {"before": before, "after": after, "lengths": self._lengths(), "findings": findings}
        return opening

    def _reset_from(self, findings: Any, seed: int) -> Any:
        if self._generators:
            self._generators.findings = findings
        return self._env.reset(seed=seed)

    def _changed_numbers(self) -> dict[str, list[Any]]:
        changed = {}
        for key, (owner, name, first) in self._numbers.items():
            value = vars(owner).get(name, first)  # a class's own counter belongs to no one environment
            if isinstance(value, _NUMBERS) and value != first:
                changed[key] = [value.item(), value.dtype.name] if isinstance(value, np.generic) else [value, None]
        return changed

    def _lengths(self) -> dict[str, int]:
        found = {key: getattr(owner, name, None) for key, (owner, name) in self._containers.items()}
        return {key: len(value) for key, value in found.items() if isinstance(value, _CONTAINERS)}


def lost_contents(saved: dict[str, Any] | None, replayed: dict[str, Any] | None) -> bool:
    return bool(saved and replayed and saved["lengths"] != replayed["lengths"])


def _from_plain(plain: list[Any]) -> Any:
    value, dtype = plain
    return np.dtype(dtype).type(value) if dtype else value


def _owners(inner: list[Any]) -> dict[str, object]:
    """The user's layers, and the objects from the same package that they hold."""
    owners: dict[str, object] = {}
    for depth, layer in enumerate(filter(is_users, inner)):
        owners[str(depth)], package = layer, type(layer).__module__.partition(".")[0]
        for name, held in vars(layer).items():
            is_helper = hasattr(held, "__dict__") and type(held).__module__.partition(".")[0] == package
            if is_helper and name != "env" and not _is_frozen(held):
                owners[f"{depth}.{name}"] = held
    return owners


def _is_frozen(held: object) -> bool:
    return type(held).__setattr__ is not object.__setattr__
