"""Agents act and update. They see no environment, logger or file."""

from drl.agents.classic import ExpectedSarsa, MonteCarlo, QLearning, Sarsa
from drl.agents.dqn import DQN

__all__ = ["DQN", "ExpectedSarsa", "MonteCarlo", "QLearning", "Sarsa"]
