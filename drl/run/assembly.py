"""From a config to its algorithm's parts."""

from drl.envs import EnvSource
from drl.run import classic_assembly, dqn_assembly, rollout_assembly
from drl.run.config import ClassicConfig, Config, DQNConfig, RolloutConfig
from drl.run.policy import Policy
from drl.run.trainer import Trainer


def build_trainer(config: Config, source: EnvSource, cores: int, followed: Policy | None = None) -> Trainer:
    if isinstance(config, ClassicConfig):
        return classic_assembly.build_trainer(config, source, followed)
    if isinstance(config, RolloutConfig):
        return rollout_assembly.build_trainer(config, source, cores)
    assert isinstance(config, DQNConfig)
    return dqn_assembly.build_trainer(config, source, cores)
