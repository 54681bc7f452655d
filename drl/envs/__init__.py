"""Environments: Gymnasium's and ALE's behind one batched interface, and the means to resume them."""

from drl.envs.ale.atari import AtariEnv, AtariVector
from drl.envs.finding import find_env, make_env
from drl.envs.gym import GymVector
from drl.envs.resumable import ResumableEnvs
from drl.envs.source import EnvFunction, EnvSource
from drl.envs.spaces import Spaces
from drl.envs.subprocesses import SubprocessVector
from drl.envs.vector import VectorEnv

__all__ = [
    "AtariEnv",
    "AtariVector",
    "EnvFunction",
    "EnvSource",
    "GymVector",
    "ResumableEnvs",
    "Spaces",
    "SubprocessVector",
    "VectorEnv",
    "find_env",
    "make_env",
]
