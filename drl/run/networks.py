"""Builds the network that a config describes."""

import torch

from drl import nets
from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.envs import Spaces
from drl.run.config import ClassicConfig, Config, DQNConfig


def build_network(config: Config, spaces: Spaces, bfloat16: bool = False) -> nets.QNetwork:
    if config.network == "cnn" and spaces.kind != "image":
        raise UserError(f"A cnn network needs image observations, not {spaces}. Use --network auto.")
    with torch.random.fork_rng(devices=[]):  # layers draw from the global generator, which is the caller's
        torch.default_generator.manual_seed(int(generator(config.seed, Stream.INITIALISATION).integers(2**63)))
        if isinstance(config, DQNConfig):
            return _deep_network(config, spaces, bfloat16).float()
        assert isinstance(config, ClassicConfig)
        encoder = build_features(config, spaces)
        outputs = 1 if config.predicts else spaces.num_actions
        return nets.QNetwork(encoder, outputs, bias=isinstance(encoder, nets.Flatten), head_scale=0).float()


def _deep_network(config: DQNConfig, spaces: Spaces, bfloat16: bool) -> nets.QNetwork:
    model, kind = config.model, config.network
    encoder = (
        nets.ConvEncoder(spaces.shape, model.channels, spaces.scale, model.centre_filters)
        if kind == "cnn"
        else build_features(config, spaces)
    )
    if kind in ("mlp", "cnn"):
        encoder = nets.MLP(encoder, model.hidden, model.layer_norm)
    if model.init == "he":
        nets.he_initialise(encoder)
    head_scale = 0.0 if kind == "tabular" else 0.1 if model.init == "he" else 1.0
    # Over one-hot states or grids a bias adds nothing, but would drag the values of unvisited states about.
    bias = not isinstance(encoder, nets.OneHot | nets.Grids)
    options = {"dueling": model.dueling, "bias": bias, "bfloat16": bfloat16}
    return nets.QNetwork(encoder, spaces.num_actions, head_scale=head_scale, **options)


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
        return nets.Flatten(spaces.shape, spaces.scale)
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
