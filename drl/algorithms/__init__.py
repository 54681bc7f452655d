"""An algorithm has its settings, and builds its network and its trainer. Users' algorithms subclass these."""

from drl.algorithms.actor_critic import A3CAlgorithm, ActorCriticAlgorithm
from drl.algorithms.base import Algorithm, Resources, Trainer
from drl.algorithms.deep import DeepAlgorithm
from drl.algorithms.dqn import DQNAlgorithm
from drl.algorithms.pqn import PQNAlgorithm
from drl.algorithms.replay import ReplayAlgorithm, ReplayUpdateSettings
from drl.algorithms.rollout import RolloutAlgorithm
from drl.algorithms.twin_critics import SACAlgorithm, TD3Algorithm
from drl.config.types import ScheduleSetting, Section

__all__ = [
    "A3CAlgorithm",
    "ActorCriticAlgorithm",
    "Algorithm",
    "DQNAlgorithm",
    "DeepAlgorithm",
    "PQNAlgorithm",
    "ReplayAlgorithm",
    "ReplayUpdateSettings",
    "Resources",
    "RolloutAlgorithm",
    "SACAlgorithm",
    "ScheduleSetting",
    "Section",
    "TD3Algorithm",
    "Trainer",
]
