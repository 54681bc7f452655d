"""The encoders that settings describe: fixed features, those of images and parts, and a user's own."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from drl import nets
from drl.algorithms.base import IdleRules
from drl.config.overrides import Settings
from drl.config.plugins import locate
from drl.config.schema import Config
from drl.core.errors import UserError
from drl.core.spelling import assignment
from drl.envs import Spaces
from drl.envs.observations.nesting import nest
from drl.envs.observations.parts import Image, Shape
from drl.envs.spaces import size_of
from drl.nets.encoders.parts import Codes, Joined, own_copy
from drl.nets.modes import evaluating

# Makes the encoder of one image, from its shape and the factor for its pixels.
ImageEncoder: TypeAlias = Callable[[Shape, float], nets.Encoder]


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


def build_inputs(
    config: Config,
    spaces: Spaces,
    for_image: ImageEncoder | None = None,
    for_vector: Callable[[nets.Encoder], nets.Encoder] | None = None,
) -> nets.Encoder:
    """What a deep network starts with. Without `for_image`, pixels are flattened.

    `for_vector` adds layers to the numbers that are joined to images.
    """
    features = config.features
    one_hot = features.kind == "one-hot" and any(image.may_hold_codes for image in spaces.images)
    reads_parts = (features.kind == "raw" or one_hot) and config.network != "tabular"
    if not (for_image or (reads_parts and (spaces.images or spaces.packing))):
        return build_features(config, spaces)

    def encoder_of(image: Image, scale: float) -> nets.Encoder:
        build = for_image or nets.Flatten
        if (features.codes or one_hot) and image.may_hold_codes:
            return Codes(image.shape, int(image.highest), scale, lambda shape: build(shape, 1.0), one_hot)
        return build(image.shape, scale)

    if spaces.packing is None:
        return encoder_of(spaces.images[0], spaces.scale * features.scale)
    # A module's name cannot have a dot.
    images = {image.name.replace(".", "/"): encoder_of(image, image.scale) for image in spaces.images}
    size = size_of(spaces.parts) - size_of(spaces.images)
    vector: nets.Encoder | None = nets.Flatten([size], features.scale) if size else None
    return Joined(spaces.packing, images, for_vector(vector) if vector and images and for_vector else vector, size)


def build_features(config: Config, spaces: Spaces) -> nets.Encoder:
    """The fixed encoder of numbered states, or of a vector."""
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
    if features.kind != "one-hot" and (spaces.kind != "vector" or len(ranges) != spaces.shape[0]):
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
    if spaces.packing:
        encoder.register_forward_pre_hook(partial(_give_parts_by_name, spaces), prepend=True)
    blank = torch.from_numpy(np.zeros((2, *spaces.shape), spaces.dtype))
    try:
        with torch.no_grad(), evaluating(encoder):
            shape = tuple(encoder(blank).shape)
    except (TypeError, IndexError, KeyError, AttributeError, RuntimeError) as error:
        if not spaces.is_nested:
            raise
        got, other = (
            (f"its parts, in shapes {spaces.shapes}", "one vector") if spaces.packing else ("one vector", "its parts")
        )
        raise UserError(
            f"{name} failed with {error!r}. It gets the observation as {got}. "
            f"For {other}, use {assignment('features.flatten', not spaces.flatten)}."
        ) from error
    if shape != (2, features := getattr(encoder, "features", None)):
        raise UserError(f"{name} must set self.features to its output's width. It is {features}, for a shape {shape}.")
    return encoder


def _give_parts_by_name(spaces: Spaces, encoder: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copies, which the encoder may view and write to. An exported graph's rows hold pixels as floats."""
    if not isinstance(rows := inputs[0], Tensor):  # the user has called it with parts
        return inputs
    assert spaces.packing is not None
    views = zip(spaces.parts, spaces.packing.views(rows), strict=True)
    parts = {part.path: own_copy(view.byte() if part.dtype == np.uint8 else view) for part, view in views}
    return nest(spaces.observation, parts), *inputs[1:]
