"""A search for settings with Optuna. A trial is one choice of settings, on every environment and seed."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna

from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.reports.atari import human_normalised
from drl.reports.estimates import interquartile_mean
from drl.storage.folder import Run
from drl.sweeps.plan import Job, Plan
from drl.sweeps.pool import Pool
from drl.sweeps.variations import Point, Range, Space, describe

_SIGNIFICANT_DIGITS = 3


def require_one_scale(jobs: Sequence[Job]) -> None:
    if not all(job.config.eval.episodes for job in jobs):
        raise UserError("A search compares the scores of evaluations, so eval.episodes cannot be 0.")
    envs = {job.config.scored_env for job in jobs}
    if len(envs) > 1 and (
        len({job.config.protocol for job in jobs}) > 1 or any(human_normalised(env, 0) is None for env in envs)
    ):
        raise UserError("A search needs scores on one scale: one environment, or games of Atari-57 in one protocol.")


def run_search(plan: Plan, pool: Pool, space: Space, trials: int, at_once: int) -> Point | None:
    """Returns the best settings.

    Optuna hears of trials in the order in which they began, so its choices never depend on timing. That is how a
    repeated search comes back to the runs that it has, with no database.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    waiting: deque[tuple[optuna.Trial, Point, list[Job]]] = deque()
    scored: list[tuple[float, Point]] = []

    def hear_oldest() -> None:
        trial, point, jobs = waiting.popleft()
        pool.wait_for(jobs)
        if not jobs or any(job.path in pool.failures for job in jobs):
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            return
        score = _objective([pool.finished[job.path] for job in jobs])
        study.tell(trial, score)
        scored.append((score, point))
        pool.say(f"Trial {trial.number + 1} of {trials} scores {format_number(score, digits=4)}: {describe(point)}")

    for _ in range(trials):
        if len(waiting) == at_once:
            hear_oldest()
        trial = study.ask()
        point = {key: _suggest(trial, key, values) for key, values in space.items()}
        try:
            jobs = plan.jobs(point)
        except UserError as error:  # values that are allowed singly may not go together
            jobs = []
            pool.say(f"Trial {trial.number + 1} of {trials} is skipped. {error}")
        pool.submit(jobs)
        waiting.append((trial, point, jobs))
    while waiting:
        hear_oldest()
    return max(scored, key=lambda trial: trial[0])[1] if scored else None


def _suggest(trial: optuna.Trial, key: str, values: list[Any] | Range) -> Any:
    if isinstance(values, list):  # by place, since Optuna's choices cannot be lists or tables
        return values[trial.suggest_categorical(key, range(len(values)))]
    if isinstance(values.low, int) and isinstance(values.high, int):
        return trial.suggest_int(key, values.low, values.high, log=values.log)
    value = trial.suggest_float(key, values.low, values.high, log=values.log)
    # Short enough to read and type, yet fine enough for a narrow range such as 0.99..0.999.
    scale = min(value, values.high - values.low) if values.log else values.high - values.low
    rounded = round(value, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale)))
    return min(max(rounded, values.low), values.high)


def _objective(runs: Sequence[Run]) -> float:
    """The mean final score, or over several games the interquartile mean of human-normalised ones."""
    if len({run.config.scored_env for run in runs}) == 1:
        return float(np.array([run.score for run in runs]).mean())
    scores = [human_normalised(run.config.scored_env, run.score or 0) for run in runs]
    return float(interquartile_mean(np.array([scores])))
