"""Giving each rank its role, and ending the run in the same way on all of them."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from drl.algorithms.registry import validate
from drl.core.errors import UserError, WorkerError
from drl.runtime import ranks
from drl.runtime.process_groups import ProcessTeam, joining
from drl.runtime.stop_signals import unwinding_on_signals
from drl.storage.folder import Run
from drl.training.parallel.follower import Follower
from drl.training.parallel.leader import Leader
from drl.training.startup import Assignment


def train_together(prepare: Callable[[], Assignment]) -> Run:
    """All ranks return the same run, or raise the same error. Only a failure in the middle of a command differs."""
    with unwinding_on_signals(), joining(ranks.launch()) as team:
        outcome = (_follow if team.rank else _lead)(team, prepare)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _lead(team: ProcessTeam, prepare: Callable[[], Assignment]) -> Run | BaseException:
    leader = Leader(team)
    try:
        run = prepare().lead(leader.build_trainer)
    except BaseException as error:
        if not leader.is_heard:
            raise
        team.broadcast(("end", _relayed(error)))
        return error
    team.broadcast(("end", vars(run) | {"config": run.config.model_dump()}))  # a user's class may not pickle
    return run


def _follow(team: ProcessTeam, prepare: Callable[[], Assignment]) -> Run | BaseException:
    prepare = cache(prepare)
    with suppress(UserError):  # it is raised again when rank 0 is listening, unless rank 0 has refused the run too
        prepare()
    outcome = Follower(team, prepare).serve()
    return outcome if isinstance(outcome, BaseException) else Run(**outcome | {"config": validate(outcome["config"])})


def _relayed(error: BaseException) -> BaseException:
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = WorkerError(f"{type(error).__name__}: {error}")
    copy.add_note(ranks.RELAYED)
    return copy
