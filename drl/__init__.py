"""Deep reinforcement learning on PyTorch: fast, exact and easy to read."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drl.api import Evaluation, Policy, Run, UserError, evaluate, load, make_env, resume, train

__all__ = ["Evaluation", "Policy", "Run", "UserError", "evaluate", "load", "make_env", "resume", "train"]


def __getattr__(name: str) -> Any:
    """Imports PyTorch on first use, so that `drl --help` need not wait for it."""
    if name in __all__:
        return getattr(import_module("drl.api"), name)
    raise AttributeError(f"module 'drl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
