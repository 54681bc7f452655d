"""The encoders that settings describe: fixed features, which every algorithm can use, and a user's own."""

import numpy as np
import torch

from drl import nets
from drl.algorithms.base import IdleRules
from drl.config.overrides import Settings
from drl.config.plugins import locate
from drl.config.schema import Config
from drl.core.errors import UserError
from drl.envs import Spaces
from drl.nets.modes import evaluating


def resolved_features(settings: Settings, spaces: Spaces, prefers_one_hot: bool, otherwise: str) -> Settings:
    """The section, with what `auto` means: one-hot for numbered states, and if preferred for any discrete parts."""
    if not isinstance(features := settings["features"], dict):
        raise UserError("features is a section. To choose the kind, write features.kind=KIND.")
    if (kind := features.get("kind", "auto")) == "auto":
        kind = "one-hot" if spaces.kind == "discrete" or (spaces.discrete_sizes and prefers_one_hot) else otherwise
    bounds = features.get("bounds") or (spaces.finite_bounds() if kind == "tiles" else [])
    return features | {"kind": kind, "bounds": bounds}


def feature_rules(kind: str, convolves: bool = False) -> IdleRules:
    yield kind != "raw" and not convolves, "features.scale", f"with features.kind={kind}"
    yield kind != "boxes", "features.edges", "unless features.kind=boxes"
    yield kind != "tiles", "features.bounds features.tiles features.tilings", "unless features.kind=tiles"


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


def needs_bias(encoder: nets.Encoder) -> bool:
    """Over one-hot states or grids a bias adds nothing, but would drag the values of unvisited states about."""
    return not isinstance(encoder, nets.OneHot | nets.Grids)


def own_encoder(name: str, spaces: Spaces) -> nets.Encoder:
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
