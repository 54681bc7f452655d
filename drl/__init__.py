"""Deep reinforcement learning on PyTorch: fast, exact and easy to read."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from drl import problems
from drl.core.errors import UserError

if TYPE_CHECKING:
    from drl.api import evaluate, load, resume, train
    from drl.envs import make_env
    from drl.results.exporting import export
    from drl.results.reporting import Report, report
    from drl.results.sweeping import Sweep, sweep
    from drl.results.watching import watch
    from drl.run.evaluation import Evaluation
    from drl.run.folder import Run
    from drl.run.policy import Policy
    from drl.run.showing import show
    from drl.run.solving import solve

__all__ = [
    "Evaluation",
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
    "Evaluation": "run.evaluation",
    "Policy": "run.policy",
    "Report": "results.reporting",
    "Run": "run.folder",
    "Sweep": "results.sweeping",
    "export": "results.exporting",
    "make_env": "envs",
    "report": "results.reporting",
    "show": "run.showing",
    "solve": "run.solving",
    "sweep": "results.sweeping",
    "watch": "results.watching",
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
