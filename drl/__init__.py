"""Deep reinforcement learning on PyTorch: fast, exact and easy to read."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drl.api import Evaluation, Policy, Run, UserError, evaluate, load, make_env, resume, train

# PyTorch's idle threads spin for milliseconds by default, on the very cores that the emulators are about to need.
# This is read when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__all__ = ["Evaluation", "Policy", "Run", "UserError", "evaluate", "load", "make_env", "resume", "train"]


def __getattr__(name: str) -> Any:
    """Imports PyTorch on first use, so that `drl --help` need not wait for it."""
    if name in __all__:
        return getattr(import_module("drl.api"), name)
    raise AttributeError(f"module 'drl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
