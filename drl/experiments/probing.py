"""Telling whether a user's environment, algorithm, network and loss are those that a run was trained with.

Checksums see an edit that matters only late in an episode. A short replayed probe sees what checksums cannot
reach, such as a simulator's own state.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from drl.algorithms import Algorithm
from drl.config.plugins import locate, part_names
from drl.core.errors import UserError
from drl.core.records import TimeStep
from drl.envs import EnvSource, Spaces, VectorEnv
from drl.envs.gym import Env
from drl.envs.names import FUNCTION_PREFIX, module_of
from drl.experiments.user_code import Attributes, checksums, is_users_module
from drl.policies.policy import Policy
from drl.runtime.generators import seeded_globals

# For each step: the reward, whether the episode ended, and one number each for the observation and the mask.
Probe: TypeAlias = list[list[float]]

_FEWEST_STEPS, _PROBE_STEPS = 4, 32
_PROBE_SECONDS = 1.0  # a slow simulator gets fewer steps
_TOLERANCE = 1e-4  # machines round differently
# What is random may come out alike twice. So a difference counts only if further tries all agree on it.
_MOST_TRIES = 8
_RETRY_SECONDS = 10.0


class Evidence(NamedTuple):
    checksums: dict[str, int]
    probe: Probe  # empty for an environment that does not repeat


class Experiment:
    """The user's side of a run, as it is now. One environment is open at a time."""

    def __init__(self, source: EnvSource, config: Algorithm, eval_source: EnvSource | None = None) -> None:
        if eval_source and not source.spaces.matches(eval_source.spaces):
            raise UserError(
                f"eval_env must have the spaces of env. {source.name} has {source.spaces}, "
                f"and {eval_source.name} has {eval_source.spaces}."
            )
        self.source, self.eval_source = source, eval_source
        self._roots: dict[str, Any] = {name: locate(name) for name in part_names(config.model_dump())}
        modules = filter(None, map(module_of, [source.name, config.eval_env, *self._roots]))
        self._packages = {module.partition(".")[0] for module in modules}
        if (spec := _spec(source)) is not None:
            self._roots["the registered options"] = spec.kwargs
        if config.policy_to_follow:
            with suppress(ValueError):  # a run that has started holds its own copy
                self._roots["classic.policy"] = Policy.load(config.policy_to_follow).network
        self._has_own_env = _is_users_env(source)
        self.has_users_code = self._has_own_env or bool(part_names(config.model_dump()))
        self._tries: list[Evidence] = []
        self._seconds = 0.0

    def evidence(self) -> Evidence:
        """All that has come out the same in each try."""
        while len(self._tries) < 2:
            self._try()
        first, *others = self._tries
        steady = {
            name: checksum
            for name, checksum in first.checksums.items()
            if all(other.checksums.get(name) == checksum for other in others)
        }
        return Evidence(steady, first.probe if all(_alike(first.probe, other.probe) for other in others) else [])

    def compare(self, earlier: Evidence) -> tuple[list[str], bool]:
        """The names of what has been edited, and whether the environment now behaves differently."""
        while True:
            now = self.evidence()
            edited = [name for name, old in earlier.checksums.items() if now.checksums.get(name, old) != old]
            changed = not any(_alike(earlier.probe, attempt.probe) for attempt in self._tries)
            if not (edited or changed) or len(self._tries) >= _MOST_TRIES or self._seconds > _RETRY_SECONDS:
                return edited, changed
            self._try()

    def checksums(self) -> dict[str, int]:
        """As things stand. It opens no environment."""
        return checksums(self._roots, self._packages)

    def _try(self) -> None:
        began, found, probe = time.monotonic(), None, []
        if (eval_source := self.eval_source) and _is_users_env(eval_source):
            with suppress(Exception), seeded_globals(np.random.default_rng(0)), eval_source.probe() as (inner, envs):
                roots = _layers(inner)
                self._roots["eval_env"] = roots.pop("env")
                self._roots |= {f"{name} of eval_env": root for name, root in roots.items()}
                envs.reset([0] * envs.num_envs)
        if self._has_own_env:
            # Training reports an environment's errors, once it can say where they arose.
            with suppress(Exception), seeded_globals(np.random.default_rng(0)), self.source.probe() as (inner, envs):
                self._roots |= _layers(inner)
                for step in islice(_random_play(envs), _PROBE_STEPS):
                    if found is None:  # after a seeded reset, which may load data and sets what was random
                        found, deadline = self.checksums(), time.monotonic() + _PROBE_SECONDS
                    probe.append(_in_brief(step, self.source.spaces))
                    if len(probe) >= _FEWEST_STEPS and time.monotonic() > deadline:
                        break
        self._tries.append(Evidence(self.checksums() if found is None else found, probe))
        self._seconds += time.monotonic() - began


def _spec(source: EnvSource) -> EnvSpec | None:
    return None if source.has_emulators else gym.registry.get(source.name.rpartition(":")[2])


def _is_users_env(source: EnvSource) -> bool:
    spec = _spec(source)
    makers = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)] if spec else []
    named = source.name.startswith(FUNCTION_PREFIX) or module_of(source.name) is not None
    return named or any(map(_is_users_maker, makers))


def _is_users_maker(maker: Any) -> bool:
    module = maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", None)
    return module in (None, "functools") or is_users_module(module)


def _layers(inner: list[Any]) -> dict[str, Any]:
    """The environment and its wrappers: the class of each, and its live attributes."""
    core, *wrappers = reversed(inner)
    kept, spec = [core, *(layer for layer in wrappers if not _is_added_for_the_user(layer))], core.spec
    roots: dict[str, Any] = {"the wrappers and class": list(map(type, kept)), "the options": spec and spec.kwargs}
    for depth, layer in enumerate(kept):
        roots[f"wrapper {depth}" if depth else "env"] = Attributes(layer, omitted=("env", "spec", "_cached_spec"))
    return roots


def _is_added_for_the_user(layer: Env) -> bool:
    """By drl or by `gym.make`. An upgrade may change these, and the step limit is a setting."""
    return type(layer).__module__.startswith("drl.") or type(layer) in (OrderEnforcing, PassiveEnvChecker, TimeLimit)


def _random_play(envs: VectorEnv) -> Iterator[TimeStep]:
    step, rng = envs.reset([0] * envs.num_envs), np.random.default_rng(0)
    while True:
        yield step
        step = envs.step(envs.spaces.actions.random(step.mask, rng))


def _in_brief(step: TimeStep, spaces: Spaces) -> list[float]:
    numbers = np.concatenate(spaces.packing.sections(step.observation), 1) if spaces.packing else step.observation
    arrays = (numbers.ravel(), step.mask.ravel())
    weighted = [array @ np.random.default_rng(0).standard_normal(array.size) for array in arrays]
    return [
        float(f"{number:.7g}")
        for number in (step.reward.sum(), (2 * step.terminated + step.truncated).sum(), *weighted)
    ]


def _alike(first: Probe, second: Probe) -> bool:
    """As far as the shorter one goes."""
    if not (steps := min(len(first), len(second))):
        return True
    ours, theirs = np.array(first[:steps]), np.array(second[:steps])
    return bool((np.abs(ours - theirs) <= _TOLERANCE * np.abs(ours).max(0)).all())
