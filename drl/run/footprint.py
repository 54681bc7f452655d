"""How much host memory a run will take, known before it starts, so that a sweep can reserve it."""

import torch

from drl.envs import EnvSource
from drl.run import classic_assembly, dqn_assembly, rollout_assembly
from drl.run.config import A3CConfig, ClassicConfig, Config, DQNConfig, RolloutConfig
from drl.run.deep_parts import TRAINING_BYTES_PER_WEIGHT, activation_bytes, build_learner
from drl.run.env_settings import configure_source

_PROCESS_BYTES = 500_000_000  # Python with PyTorch, and what saving holds for a moment
_CUDA_BYTES = 1_500_000_000  # an allowance for CUDA's libraries, which also load into the host's memory
_EMULATOR_BYTES = 10_000_000


def host_bytes(config: Config, source: EnvSource) -> int:
    """A generous estimate. What a user's own environment holds is unknown, and is left out."""
    if isinstance(config, ClassicConfig):
        return _PROCESS_BYTES + classic_assembly.table_bytes(config, source.spaces)
    assert isinstance(config, DQNConfig | RolloutConfig)
    learners = 1 + (config.a3c.workers if isinstance(config, A3CConfig) else 0)
    total = (learners + config.machine.env_processes) * _PROCESS_BYTES
    if source.protocol:
        total += config.num_envs * _EMULATOR_BYTES
    on_gpu = config.device == "cuda"
    # Whether a replay fits on the GPU shows only when the run starts. If it does not, it goes to the host.
    if isinstance(config, DQNConfig) and not (on_gpu and config.machine.replay == "device"):
        total += dqn_assembly.replay_bytes(config, configure_source(source, config))
    if on_gpu:
        return total + _CUDA_BYTES

    network, _ = build_learner(config, source.spaces, torch.device("cpu"))
    total += learners * TRAINING_BYTES_PER_WEIGHT * sum(map(torch.numel, network.parameters()))
    if isinstance(config, DQNConfig):
        return total + config.dqn.batch_size * activation_bytes(network, source.spaces)
    return total + sum(rollout_assembly.rollout_bytes(config, source.spaces, network))
