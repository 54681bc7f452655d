"""Agents act, explore and learn. They see no environment, logger or file."""

from drl.agents.actor_critic import ActorCritic
from drl.agents.agent import Agent
from drl.agents.classic import ExpectedSarsa, MonteCarlo, QLearning, Sarsa
from drl.agents.dqn import DQN
from drl.agents.exploration import EpsilonGreedy, HeldExploration
from drl.agents.pqn import PQN
from drl.agents.replay_agent import ReplayAgent
from drl.agents.rollout_agent import RolloutAgent
from drl.agents.twin_critics import SAC, TD3, TwinCriticAgent

__all__ = [
    "DQN",
    "PQN",
    "SAC",
    "TD3",
    "ActorCritic",
    "Agent",
    "EpsilonGreedy",
    "ExpectedSarsa",
    "HeldExploration",
    "MonteCarlo",
    "QLearning",
    "ReplayAgent",
    "RolloutAgent",
    "Sarsa",
    "TwinCriticAgent",
]
