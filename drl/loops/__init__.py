"""Loops join an agent to its environments. They yield wherever it is safe to log, evaluate, save or stop."""

from drl.loops.online import OnlineLoop
from drl.loops.replay import ReplayLoop

__all__ = ["OnlineLoop", "ReplayLoop"]
