"""Giving each rank its role, and ending the run in the same way on all of them."""

from collections.abc import Callable
from typing import Any

from drl.algorithms import Algorithm
from drl.algorithms.registry import validate
from drl.core.errors import NumericalError, UserError
from drl.envs import EnvSource
from drl.runtime import ranks
from drl.runtime.process_groups import joining
from drl.runtime.stop_signals import unwinding_on_signals
from drl.storage.folder import Run
from drl.training.parallel.follower import Follower
from drl.training.parallel.leader import Leader
from drl.training.startup import TrainerBuilder


def train_together(lead: Callable[[TrainerBuilder], Run], find_source: Callable[[Algorithm], EnvSource]) -> Run:
    """Rank 0 calls `lead`, and the others `find_source`. All return the same run, or raise the same error."""
    with unwinding_on_signals(), joining(ranks.launch()) as team:
        if team.rank:
            outcome = Follower(team, find_source).serve()
        else:
            leader = Leader(team)
            try:
                run = lead(leader.build_trainer)
                outcome = vars(run) | {"config": run.config.model_dump()}  # a user's class may have no name to pickle
            except (UserError, NumericalError, SystemExit, KeyboardInterrupt) as error:
                if not leader.is_heard:
                    raise
                outcome = error
            team.broadcast(("end", outcome))
    return _result(outcome)


def _result(outcome: Any) -> Run:
    if isinstance(outcome, BaseException):
        raise outcome
    return Run(**outcome | {"config": validate(outcome["config"])})
