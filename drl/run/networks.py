"""Builds the network that a config describes."""

from typing import TypeAlias

import numpy as np
import torch

from drl import nets
from drl.core.errors import UserError
from drl.core.generators import seeded_globals
from drl.core.seeds import Stream, generator
from drl.core.spelling import option
from drl.envs import Spaces
from drl.nets.egocentric import SMALLEST_SIDE
from drl.nets.impala import SpectralConv
from drl.nets.modes import evaluating
from drl.run import sections
from drl.run.config import ActorCriticConfig, Config, DeepConfig, DQNConfig, RolloutConfig
from drl.run.machine import torch_settings
from drl.run.user_parts import locate

Network: TypeAlias = nets.QNetwork | nets.ActorCriticNetwork


def build_network(config: Config, spaces: Spaces, bfloat16: bool = False) -> Network:
    # Layers draw from the global generators, which are the caller's. On one thread, no rounding depends on the machine.
    with seeded_globals(generator(config.seed, Stream.INITIALISATION, 1)), torch_settings(threads=1, tf32=False):
        torch.default_generator.manual_seed(int(generator(config.seed, Stream.INITIALISATION).integers(2**63)))
        if isinstance(config, ActorCriticConfig):
            return _actor_critic_network(config, spaces, bfloat16).float()
        if isinstance(config, DeepConfig):
            return _q_network(config, spaces, bfloat16).float()
        return build_linear_network(config, spaces)


def build_linear_network(config: Config, spaces: Spaces) -> nets.QNetwork:
    """Holds a classic agent's weights."""
    encoder = build_features(config, spaces)
    outputs = 1 if config.predicts else spaces.num_actions
    with torch.random.fork_rng(devices=[]):
        return nets.QNetwork(encoder, outputs, bias=_needs_bias(encoder), head_scale=0).float()


def _q_network(config: DeepConfig, spaces: Spaces, bfloat16: bool) -> nets.QNetwork:
    dqn, hidden = config.dqn if isinstance(config, DQNConfig) else None, config.model.hidden
    # An implicit head takes over the last hidden layer, unless it would then be scaling the raw observation.
    takes_a_layer = dqn and dqn.head == "implicit" and (config.convolves or config.has_own_network or len(hidden) > 1)
    encoder = _build_encoder(config, spaces, hidden[:-1] if takes_a_layer else hidden)
    network = nets.QNetwork(
        encoder,
        spaces.num_actions,
        returns=_build_head(config, dqn, encoder, hidden[-1:] if takes_a_layer else []) if dqn else None,
        dueling=config.model.dueling,
        bias=_needs_bias(encoder),
        head_scale=0.0 if config.network == "tabular" else 0.1 if config.model.init == "he" else 1.0,
        head_gain=dqn.head_gain if dqn and config.network not in ("tabular", "linear") else 1.0,
        normalise_rewards=isinstance(config, RolloutConfig) and config.rollout.normalise_rewards,
        has_unit=bool(dqn and dqn.normalise_rewards),
        bfloat16=bfloat16,
    )
    if dqn and dqn.noisy:
        nets.make_noisy(network, dqn.noisy_std)
    return network


def _build_head(config: DeepConfig, dqn: sections.DQN, encoder: nets.Encoder, hidden: list[int]) -> nets.ScalarHead:
    if dqn.head == "categorical":
        reach = 100 if config.protocol == "none" else 10  # Atari's rewards are clipped and sparse
        lowest, highest = dqn.value_range or (-reach, reach)
        return nets.CategoricalHead(dqn.atoms, lowest, highest, movable=dqn.normalise_rewards)
    if dqn.head == "quantile":
        return nets.QuantileHead(dqn.quantiles, dqn.kappa)
    if dqn.head == "implicit":
        head = nets.ImplicitHead(encoder.features, hidden, dqn.quantiles, dqn.kappa, config.model.layer_norm)
        _initialise(head.hidden, config)
        return head
    return nets.ScalarHead()


def _actor_critic_network(config: ActorCriticConfig, spaces: Spaces, bfloat16: bool) -> nets.ActorCriticNetwork:
    settings, encoder = config.actor_critic, _build_encoder(config, spaces, config.model.hidden)
    apart = settings.baseline and not settings.shared_encoder and any(True for _ in encoder.parameters())
    # Bytes and one-hot vectors have a known scale, and grids have edges in the environment's own units.
    measurements = spaces.kind == "vector" and spaces.dtype == np.float32 and not spaces.discrete_sizes
    normalised = settings.normalise_observations and measurements and config.features.kind == "raw"
    network = nets.ActorCriticNetwork(
        encoder,
        spaces.num_actions,
        continuous=spaces.continuous,
        initial_std=settings.initial_std,
        critic=settings.baseline,
        critic_encoder=_build_encoder(config, spaces, config.model.hidden) if apart else None,
        observations=nets.RunningMoments(spaces.shape) if normalised else None,
        normalise_rewards=config.rollout.normalise_rewards,
        bias=_needs_bias(encoder),
        bfloat16=bfloat16,
    )
    if config.network == "tabular":
        for head in filter(None, (network.actor, network.critic)):
            head.weight.detach().zero_()
    return network


def _needs_bias(encoder: nets.Encoder) -> bool:
    """Over one-hot states or grids a bias adds nothing, but would drag the values of unvisited states about."""
    return not isinstance(encoder, nets.OneHot | nets.Grids)


def _build_encoder(config: DeepConfig, spaces: Spaces, hidden: list[int]) -> nets.Encoder:
    if config.has_own_network:
        return _own_encoder(config.network, spaces)
    model, encoder = config.model, (_build_convolutions if config.convolves else build_features)(config, spaces)
    if config.network not in ("tabular", "linear"):
        encoder = nets.MLP(encoder, hidden, model.layer_norm, tanh=model.activation == "tanh")
    _initialise(encoder, config)
    return encoder


def _initialise(encoder: nets.Encoder, config: DeepConfig) -> None:
    if config.model.init != "torch":
        (nets.he_initialise if config.model.init == "he" else nets.orthogonally_initialise)(encoder)
    for layer in encoder.modules():
        if isinstance(layer, SpectralConv):
            layer.refine()


def _build_convolutions(config: DeepConfig, spaces: Spaces) -> nets.Encoder:
    if spaces.kind != "image":
        raise UserError(
            f"The {config.network} network needs image observations, not {spaces}. Use {option('network', 'auto')}."
        )
    model, centred, scale = config.model, config.model.centre_filters, spaces.scale * config.features.scale
    if isinstance(config, DQNConfig) and config.is_egocentric:
        if min(spaces.shape[1:]) < SMALLEST_SIDE:
            raise UserError(f"dqn.egocentric needs {SMALLEST_SIDE} pixels a side, not {spaces}. Set it to false.")
        return nets.EgocentricEncoder(spaces.shape, spaces.num_actions, model.channels, scale, centred)
    if config.network == "cnn":
        return nets.ConvEncoder(spaces.shape, model.channels, scale, centred, model.conv_norm)
    return nets.ImpalaEncoder(
        spaces.shape, model.width, scale, spectral_norm=model.spectral_norm, pool=model.pool, centred=centred
    )


def _own_encoder(name: str, spaces: Spaces) -> nets.Encoder:
    kind = locate(name)
    if not (isinstance(kind, type) and issubclass(kind, nets.Encoder)):
        raise UserError(f"The network {name} must be a subclass of drl.nets.Encoder.")
    encoder = kind(spaces)
    blank = torch.from_numpy(np.zeros((2, *spaces.shape), spaces.dtype))
    with torch.no_grad(), evaluating(encoder):
        shape = tuple(encoder(blank).shape)
    if shape != (2, features := getattr(encoder, "features", None)):
        raise UserError(f"{name} must set self.features to its output's width. It is {features}, for a shape {shape}.")
    return encoder


def build_features(config: Config, spaces: Spaces) -> nets.Encoder:
    """The fixed encoder that every network but a CNN starts with."""
    features = config.features
    if config.network == "tabular" and features.kind not in ("one-hot", "boxes"):
        raise UserError(f"A tabular network needs discrete observations or boxes, not {features.kind} of {spaces}.")
    if (features.kind == "one-hot" and not spaces.discrete_sizes) or (
        features.kind != "one-hot" and spaces.kind == "discrete"
    ):
        raise UserError(f"features.kind cannot be {features.kind} for {spaces}. Use features.kind=auto.")
    if features.kind == "raw":
        return nets.Flatten(spaces.shape, spaces.scale * features.scale)
    if spaces.kind == "discrete":
        return nets.OneHot(spaces.discrete_sizes[0])

    setting, ranges = ("edges", features.edges) if features.kind == "boxes" else ("bounds", features.bounds)
    if features.kind != "one-hot" and (spaces.kind == "image" or len(ranges) != spaces.shape[0]):
        raise UserError(
            f"{features.kind.capitalize()} need features.{setting}, with a list for each number of a vector, "
            f"and this environment has {spaces}. Set them, or use features.kind=raw."
        )
    try:
        if features.kind == "one-hot":
            return nets.Grids.joint(spaces.discrete_sizes)
        if features.kind == "boxes":
            return nets.Grids.boxes(features.edges)
        return nets.Grids.tiles(features.bounds, features.tiles, features.tilings)
    except ValueError as error:
        raise UserError(f"Too many features: {error}. Use fewer, or features.kind=raw.") from error
