"""From a config to its algorithm's parts."""

from drl.envs import EnvSource
from drl.run import classic_assembly, dqn_assembly
from drl.run.config import ClassicConfig, Config, DQNConfig
from drl.run.policy import Policy
from drl.run.trainer import Trainer


def build_trainer(config: Config, source: EnvSource, cores: int, followed: Policy | None = None) -> Trainer:
    if isinstance(config, ClassicConfig):
        return classic_assembly.build_trainer(config, source, followed)
    assert isinstance(config, DQNConfig)
    return dqn_assembly.build_trainer(config, source, cores)
