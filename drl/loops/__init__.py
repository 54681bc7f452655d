"""Loops join an agent to its environments. They yield wherever it is safe to log, evaluate, save or stop."""

from drl.loops.asynchronous import AsynchronousLoop
from drl.loops.loop import Loop
from drl.loops.online import OnlineLoop
from drl.loops.replay import ReplayLoop
from drl.loops.rollout import RolloutLoop

__all__ = ["AsynchronousLoop", "Loop", "OnlineLoop", "ReplayLoop", "RolloutLoop"]
