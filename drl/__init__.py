"""Deep reinforcement learning on PyTorch: fast, exact and easy to read."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from drl import problems
from drl.core.errors import UserError

if TYPE_CHECKING:
    from drl.api import evaluate, load, resume, train
    from drl.envs import make_env
    from drl.policies.evaluation import Evaluation
    from drl.policies.exporting import export
    from drl.policies.policy import Policy
    from drl.policies.watching import watch
    from drl.reports.reporting import Report, report
    from drl.storage.folder import Run
    from drl.sweeps.sweeping import Sweep, sweep
    from drl.teaching.showing import show
    from drl.teaching.solving import solve
    from drl.training.event import Event

__all__ = [
    "Evaluation",
    "Event",
    "Policy",
    "Report",
    "Run",
    "Sweep",
    "UserError",
    "evaluate",
    "export",
    "load",
    "make_env",
    "report",
    "resume",
    "show",
    "solve",
    "sweep",
    "train",
    "watch",
]

_HOMES = {
    "Evaluation": "policies.evaluation",
    "Event": "training.event",
    "Policy": "policies.policy",
    "Report": "reports.reporting",
    "Run": "storage.folder",
    "Sweep": "sweeps.sweeping",
    "export": "policies.exporting",
    "make_env": "envs",
    "report": "reports.reporting",
    "show": "teaching.showing",
    "solve": "teaching.solving",
    "sweep": "sweeps.sweeping",
    "watch": "policies.watching",
}

# PyTorch's idle threads spin for milliseconds by default, on the very cores that the emulators are about to need.
# This is read when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

problems.register()


def __getattr__(name: str) -> Any:
    """Imports PyTorch on first use, so that `drl --help` and `drl solve` need not wait for it."""
    if name in __all__:
        return getattr(import_module(f"drl.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'drl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
