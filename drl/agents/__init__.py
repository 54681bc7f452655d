"""Agents act and update. They see no environment, logger or file."""

from drl.agents.actor_critic import ActorCritic
from drl.agents.classic import ExpectedSarsa, MonteCarlo, QLearning, Sarsa
from drl.agents.dqn import DQN
from drl.agents.pqn import PQN
from drl.agents.rollout_agent import RolloutAgent

__all__ = ["DQN", "PQN", "ActorCritic", "ExpectedSarsa", "MonteCarlo", "QLearning", "RolloutAgent", "Sarsa"]
