"""Agents act and update. They see no environment, logger or file."""

from drl.agents.dqn import DQN

__all__ = ["DQN"]
