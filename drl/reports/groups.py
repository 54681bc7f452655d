"""Which runs are seeds of one experiment, which experiments compare, and what to call them."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from drl.algorithms import Algorithm
from drl.config.overrides import Settings
from drl.config.schema import FREE_TO_CHANGE, dotted
from drl.core.records import Array
from drl.experiments.origin import Origin
from drl.reports.atari import human_normalised
from drl.reports.histories import History

T = TypeVar("T")

_TASK = ("env", "protocol", "max_episode_steps", "env_options", "eval_env", "eval_env_options")
# A run that continues may change these, but they bear on its final score or say what to call it.
_ALSO_TELL_APART = (
    "recipe",
    "steps",
    "goal.score",
    "eval.epsilon",
    "eval.sample",
    "eval.episodes",
    "machine.precision",
)
_GOAL_CHECKS = ("goal.every_steps", "goal.episodes")
_LONGEST_VALUE = 40


@dataclass(frozen=True)
class Group:
    """Runs that differ in their seed alone."""

    task: str
    agent: str
    runs: list[History]

    @property
    def config(self) -> Algorithm:
        return self.runs[0].config

    @property
    def scores(self) -> Array:
        """Of the finished runs that were evaluated, by seed."""
        scores = (run.result and run.result.score for run in self.runs)
        return np.array([score for score in scores if score is not None], float)

    @property
    def normalised_scores(self) -> Array | None:
        if self.config.protocol == "none" or human_normalised(self.config.scored_env, 0) is None:
            return None
        return np.array([human_normalised(self.config.scored_env, score) for score in self.scores], float)


@dataclass(frozen=True)
class Suite:
    """One agent on several Atari games, under one protocol."""

    protocol: str
    agent: str
    games: list[str]
    scores: Array  # [game, seed], human-normalised


def group_seeds(histories: Sequence[History]) -> tuple[list[list[Group]], list[str]]:
    """The groups on each task, and notes on runs that repeat another's seed."""
    tasks = _collect(_with_code_numbers(histories), lambda run: _task_settings(run.config))
    groups, notes = [], []
    for task, runs in zip(_names([_task_settings(runs[0].config) for runs in tasks], "env"), tasks, strict=True):
        agents = _collect(runs, _agent_and_code)
        names = _names([_agent_and_code(seeds[0]) for seeds in agents], "recipe")
        groups.append([Group(task, name, []) for name in names])
        for group, seeds in zip(groups[-1], agents, strict=True):
            for run in sorted(seeds, key=lambda run: (run.config.seed, run.result is None)):
                if group.runs and group.runs[-1].config.seed == run.config.seed:
                    notes.append(f"Left out {run.path}: it has the settings and seed of {group.runs[-1].path}.")
                else:
                    group.runs.append(run)
    return groups, notes


def atari_suites(groups: Iterable[Group]) -> list[Suite]:
    """Every game contributes the same number of seeds. If one has only 3 finished runs, all use their first 3."""
    scored = [(group.runs[0], scores) for group in groups if (scores := group.normalised_scores) is not None]
    finished = [(run, scores) for run, scores in scored if len(scores)]

    def rules(run: History) -> Settings:
        return (
            _task_settings(run.config)
            | {"env": None}
            | ({"eval_env": ""} if run.config.eval_env == run.config.env else {})
        )

    suites = []
    protocols = _collect(finished, lambda game: rules(game[0]))
    names = _names([rules(games[0][0]) for games in protocols], "protocol")
    for protocol, games in zip(names, protocols, strict=True):
        agents = _collect(games, lambda game: _agent_and_code(game[0]))
        for agent, own in zip(_names([_agent_and_code(own[0][0]) for own in agents], "recipe"), agents, strict=True):
            seeds = min(len(scores) for _, scores in own)
            matrix = np.array([scores[:seeds] for _, scores in own])
            suites.append(Suite(protocol, agent, [run.config.env for run, _ in own], matrix))
    return suites


def _with_code_numbers(histories: Sequence[History]) -> list[History]:
    """Runs from before and after an edit are not seeds of one experiment. Atari's games share their numbers."""

    def experiment(run: History) -> Settings:
        return _agent_settings(run.config) | (_task_settings(run.config) if run.config.protocol == "none" else {})

    numbered = {}
    for runs in _collect(histories, experiment):
        versions: list[Origin] = []
        for run in runs:
            if (origin := run.origin) is not None:
                index = next((i for i, version in enumerate(versions) if origin.has_code_of(version)), len(versions))
                versions += [origin] if index == len(versions) else []
                numbered[run] = replace(run, code=index + 1)
    return [numbered.get(run, run) for run in histories]


def _agent_and_code(run: History) -> Settings:
    return _agent_settings(run.config) | {"code": run.code}


def _task_settings(config: Algorithm) -> Settings:
    return dotted(config.model_dump(include=set(_TASK)))


def _agent_settings(config: Algorithm) -> Settings:
    kept = _ALSO_TELL_APART + (_GOAL_CHECKS if config.goal.score < np.inf else ())
    ignored = {
        *_TASK,
        *FREE_TO_CHANGE,
        "seed",
        "sized_for",
        "init_checksum",
        *(["horizon_steps"] if config.horizon_steps == config.steps else []),
    }
    settings = dotted(config.model_dump())
    settings["init_from"] = config.init_from and f"{Path(config.init_from).stem[-30:]}#{config.init_checksum[:6]}"
    return {key: value for key, value in settings.items() if key in kept or key.partition(".")[0] not in ignored}


def _collect(items: Iterable[T], settings_of: Callable[[T], Settings]) -> list[list[T]]:
    """In an order that follows from the settings, so that agents come in the same order on every task."""
    alike = defaultdict(list)
    for item in items:
        alike[json.dumps(settings_of(item), sort_keys=True)].append(item)
    return [alike[key] for key in sorted(alike)]


def _names(everyone: Sequence[Settings], name_key: str) -> list[str]:
    """Each one's name, then the settings that tell it from others of that name."""

    def name(own: Settings) -> str:
        namesakes = [other for other in everyone if other[name_key] == own[name_key]]
        telling = [key for key in own if key == "eval_env" or any(other.get(key) != own[key] for other in namesakes)]
        telling = [key for key in telling if own[key] != ""]  # a run that has no init_from says nothing of it
        return " ".join([own[name_key], *(f"{key}={_shortened(str(own[key]))}" for key in telling)])

    return [name(own) for own in everyone]


def _shortened(value: str) -> str:
    """A maze's layout, say, gives way to its checksum."""
    return value if len(value) <= _LONGEST_VALUE and value.isprintable() else f"#{zlib.crc32(value.encode()):08x}"
