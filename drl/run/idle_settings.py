"""Settings that are valid, but have no effect beside the others. A recipe may hold them, and a user may not."""

from collections.abc import Collection, Iterator, Mapping
from functools import reduce

import numpy as np

from drl.core.errors import UserError
from drl.envs import Spaces
from drl.run.config import ActorCriticConfig, ClassicConfig, Config, DeepConfig, DQNConfig

_Rules = Iterator[tuple[bool, str, str]]  # whether they are idle, some keys, and why they would be


class IdleSettings(UserError):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return " ".join(f"{key} has no effect {reason}. Leave it out." for key, reason in self.reasons.items())


def idle_settings(config: Config, spaces: Spaces, given: Collection[str]) -> dict[str, str]:
    """Those of the `given` keys that have no effect, with the reasons. One that is given its default may stay."""
    given = {".".join(key.split(".")[:2]) for key in given}
    idle = {key: reason for is_idle, keys, reason in _rules(config, spaces) if is_idle for key in keys.split()}
    return {key: reason for key, reason in idle.items() if key in given and not _has_default(config, key)}


def _has_default(config: Config, key: str) -> bool:
    *path, name = key.split(".")
    section = reduce(getattr, path, config)
    return getattr(section, name) == type(section).model_fields[name].default


def _rules(config: Config, spaces: Spaces) -> _Rules:
    kind, network = config.features.kind, f"with the network {config.network}"
    convolves = isinstance(config, DeepConfig) and config.convolves
    yield kind != "raw" and not convolves, "features.scale", f"with features.kind={kind}"
    yield kind != "boxes", "features.edges", "unless features.kind=boxes"
    yield kind != "tiles", "features.bounds features.tiles features.tilings", "unless features.kind=tiles"
    yield convolves and kind != "raw", "features.kind", network
    yield config.goal.score == np.inf, "goal.every_steps", "without a goal.score"
    yield not isinstance(config, DQNConfig), "machine.replay", f"in {config.algorithm}, which has no replay"
    if isinstance(config, DeepConfig):
        yield from _network_rules(config, network)
    if isinstance(config, DQNConfig):
        yield from _dqn_rules(config)
    if isinstance(config, ActorCriticConfig):
        yield from _actor_critic_rules(config, spaces, network)
    if isinstance(config, ClassicConfig):
        yield True, "machine.precision machine.graphs", "on classic agents"
        yield not config.classic.trace_decay, "classic.traces", "without classic.trace_decay"
        follows_random = config.predicts and config.classic.policy == "random"
        yield follows_random and config.classic.epsilon != 1, "classic.epsilon", "when the policy is random"


def _network_rules(config: DeepConfig, network: str) -> _Rules:
    own, model = config.has_own_network, config.model
    implicit = isinstance(config, DQNConfig) and config.dqn.head == "implicit"  # that head has a hidden layer
    layered = config.network == "mlp" or config.convolves
    scales_head = model.init == "he" and config.network != "tabular" and not isinstance(config, ActorCriticConfig)
    yield not model.hidden, "model.activation model.layer_norm", "without model.hidden"
    yield not layered, "model.activation", network
    yield not (layered or implicit), "model.hidden model.layer_norm", network
    yield not (layered or implicit or scales_head), "model.init", network
    yield config.network != "cnn", "model.channels model.conv_norm", network
    yield not config.convolves, "model.centre_filters", network
    yield own, "features.scale features.edges features.bounds features.tiles features.tilings", network
    yield own and config.features.kind in ("boxes", "tiles"), "features.kind", network
    yield not config.convolves and config.machine.precision == "bfloat16", "machine.precision", network
    yield config.protocol == "none", "envs.share_frames", "away from Atari"
    yield config.optimizer.kind == "sgd", "optimizer.eps", "with optimizer.kind=sgd"


def _dqn_rules(config: DQNConfig) -> _Rules:
    dqn, head = config.dqn, f"with dqn.head={config.dqn.head}"
    yield dqn.head != "scalar", "dqn.loss", head
    yield dqn.head != "categorical", "dqn.atoms dqn.value_range", head
    yield dqn.head not in ("quantile", "implicit"), "dqn.quantiles dqn.kappa", head
    yield not dqn.noisy, "dqn.noisy_std", "without dqn.noisy"
    yield not dqn.munchausen, "dqn.munchausen_weight dqn.munchausen_temperature", "without dqn.munchausen"
    yield config.network != "cnn", "dqn.egocentric", f"with the network {config.network}"
    yield not config.is_egocentric, "dqn.inverse_weight", "without dqn.egocentric"
    yield config.is_egocentric, "model.conv_norm", "with dqn.egocentric"
    yield config.network in ("tabular", "linear"), "dqn.head_gain", f"with the network {config.network}"
    exponents = "replay.priority_exponent replay.importance_exponent"
    yield not config.replay.prioritised, exponents, "without replay.prioritised"


def _actor_critic_rules(config: ActorCriticConfig, spaces: Spaces, network: str) -> _Rules:
    settings = config.actor_critic
    measurements = spaces.kind == "vector" and spaces.dtype == np.float32 and not spaces.discrete_sizes
    yield settings.loss != "clipped", "actor_critic.clip", f"with actor_critic.loss={settings.loss}"
    yield not spaces.continuous, "actor_critic.initial_std", "with discrete actions"
    yield config.network in ("linear", "tabular"), "actor_critic.shared_encoder", network
    yield not settings.baseline, "actor_critic.value_weight actor_critic.shared_encoder", "without a baseline"
    standardisable = measurements and config.features.kind == "raw"
    yield not standardisable, "actor_critic.normalise_observations", "unless the input is a vector of floats"
