"""What every algorithm that trains a network by gradient descent shares: encoders, an optimiser and environments."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from drl import nets
from drl.agents.descent import AnyOptimizer, learning_rates
from drl.algorithms import devices
from drl.algorithms.base import PROCESS_BYTES, Algorithm, IdleRules
from drl.algorithms.encoders import build_inputs, feature_rules, own_encoder, resolved_features
from drl.algorithms.starting_point import StartingPoint
from drl.config import sections
from drl.config.overrides import Settings, from_assignments, merge, read_count
from drl.config.plugins import locate, part_names
from drl.config.schema import dotted
from drl.core.errors import UserError
from drl.core.seeds import Stream
from drl.core.spelling import option
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.envs.spaces import size_of
from drl.nets.encoders.impala import SpectralConv
from drl.nets.encoders.parts import Joined
from drl.nets.sizes import training_bytes
from drl.runtime import machine

_FEWEST_ENVS_FOR_TWO_GROUPS = 32
_BATCH_RESEED_STEPS = 10_000  # reseeding a whole batch wastes up to an episode, and a resume replays this many
_ATARI_COMPRESSION = 4  # what the check of free disk assumes; games usually do far better
_CUDA_BYTES = 1_500_000_000  # an allowance for CUDA's libraries, which also load into the host's memory
_VECTOR_FEATURES = 256  # beside an image's thousand features, a few bare numbers would hardly be heard
_EMULATOR_BYTES = 10_000_000
# Each kind's class, and the settings that it takes beside the learning rate.
_OPTIMIZERS: dict[str, tuple[Callable[..., nets.Optimizer], set[str]]] = {
    "adam": (nets.Adam, {"eps", "betas", "weight_decay"}),
    "adamw": (nets.AdamW, {"eps", "betas", "weight_decay"}),
    "radam": (nets.RAdam, {"eps", "betas", "weight_decay"}),
    "rmsprop": (nets.CentredRMSProp, {"eps", "weight_decay"}),
    "rmsprop-uncentred": (nets.RMSProp, {"eps", "weight_decay"}),
    "sgd": (nets.SGD, {"weight_decay"}),
}


class DeepAlgorithm(Algorithm):
    """The base of algorithms that train a network by gradient descent. It adds `model`, `optimizer` and `envs`."""

    spans_ranks = True
    network: Annotated[str, sections.built_in_or_own("tabular", "linear", "mlp", "cnn", "impala")]
    model: sections.Model
    optimizer: sections.Optimizer
    envs: sections.Envs

    @property
    def has_own_network(self) -> bool:
        return ":" in self.network

    @property
    def shares_frames(self) -> bool:
        return self.envs.share_frames

    @property
    def obeys_capture(self) -> bool:
        """Capture would freeze the Python in a user's algorithm, network or loss, so each has to ask for it."""
        return all(getattr(locate(name), "capturable", False) for name in part_names(self.model_dump()))

    def build_encoder(self, spaces: Spaces, hidden: list[int] | None = None) -> nets.Encoder:
        """Returns the `Encoder` that `network` and `model` describe, for `spaces`. `hidden` replaces `model.hidden`."""
        if self.has_own_network:
            return own_encoder(self.network, spaces)
        if self.convolves and not spaces.images:
            raise UserError(
                f"The {self.network} network needs image observations, not {spaces}. Use {option('network', 'auto')}."
            )
        model, is_layered = self.model, self.network not in ("tabular", "linear")
        layers = partial(nets.MLP, layer_norm=model.layer_norm, tanh=model.activation == "tanh")
        for_image = partial(self.build_convolutions, spaces) if self.convolves else None
        inputs = build_inputs(
            self, spaces, for_image, partial(layers, hidden=[_VECTOR_FEATURES]) if is_layered else None
        )
        encoder = layers(inputs, model.hidden if hidden is None else hidden) if is_layered else inputs
        self.initialise(encoder)
        if isinstance(inputs, Joined) and isinstance(inputs.vector, nets.MLP):
            # With biases of 0, LayerNorm would keep only the vector's direction.
            inputs.vector.layers[0].reset_parameters()  # type: ignore[operator]
        return encoder

    def build_convolutions(self, spaces: Spaces, shape: tuple[int, ...], scale: float) -> nets.Encoder:
        """For one image of `spaces`, in shape [channels, height, width], whose pixels it multiplies by `scale`."""
        model, centred = self.model, self.model.centre_filters
        if self.network == "cnn":
            return nets.ConvEncoder(shape, model.channels, scale, centred, model.conv_norm)
        return nets.ImpalaEncoder(
            shape, model.width, scale, spectral_norm=model.spectral_norm, pool=model.pool, centred=centred
        )

    def initialise(self, layers: torch.nn.Module) -> None:
        """Gives them the weights that `model.init` names."""
        if self.model.init != "torch":
            (nets.he_initialise if self.model.init == "he" else nets.orthogonally_initialise)(layers)
        for layer in layers.modules():
            if isinstance(layer, SpectralConv):
                layer.refine()

    def blank_network(self, spaces: Spaces) -> nets.PolicyNetwork:
        """Making the weights orthogonal would take most of the time to load."""
        return self.model_copy(update={"model": self.model.model_copy(update={"init": "torch"})}).initial_network(
            spaces
        )

    def network_on(self, spaces: Spaces, device: torch.device) -> nets.PolicyNetwork:
        """The initial network, on the device and at the precision that it will train with."""
        if not self.builds_with_own_code:
            with torch.device("meta"):  # to learn its size without allocating it
                needed = training_bytes(self.initial_network(spaces))
            machine.require_memory("network", needed, machine.free_host_bytes(), "model.hidden")
        gains = self.gains_from_bfloat16(spaces, device)
        bfloat16 = self.has_bfloat16_layers and devices.uses_bfloat16(self.machine.precision, device, gains)
        return self.initial_network(spaces, bfloat16).to(device)

    @property
    def has_bfloat16_layers(self) -> bool:
        """Whether any layer of the network can train in bfloat16."""
        return self.convolves

    def gains_from_bfloat16(self, spaces: Spaces, device: torch.device) -> bool:
        return devices.convolutions_gain_from_bfloat16(device, spaces)

    def sees_measurements(self, spaces: Spaces) -> bool:
        """Bytes and one-hot vectors have a known scale, and grids have edges in the environment's own units."""
        floats = spaces.kind == "vector" and spaces.dtype == np.float32 and not spaces.discrete_sizes
        return (floats or any(part.is_measurement for part in spaces.parts)) and (
            self.features.kind == "raw" or bool(spaces.images)
        )

    def build_normaliser(
        self, spaces: Spaces, kind: type[nets.RunningMoments] = nets.RunningMoments
    ) -> nets.RunningMoments | None:
        """Of a whole vector, or of those parts that are measurements. None if there are no measurements."""
        if not self.sees_measurements(spaces):
            return None
        measured = [part for part in spaces.parts if part.is_measurement or spaces.flatten]
        return kind((size_of(measured),), spaces.packing)

    @property
    def first_learning_rate(self) -> float:
        """`optimizer.learning_rate` at step 0."""
        return self.schedule(self.optimizer.learning_rate)(0)

    def build_optimizer(self, parameters: list[Tensor]) -> AnyOptimizer:
        """Returns the optimiser of `parameters` that the settings describe. An override may return any of PyTorch's.

        If it starts a parameter group at `first_learning_rate`, all groups follow the schedule
        `optimizer.learning_rate`, and keep their ratios. Otherwise the optimiser keeps its own rates.
        SAC and TD3 call it twice: for the critics, and for the actor.
        """
        build, keys = _OPTIMIZERS[self.optimizer.kind]
        return build(parameters, self.first_learning_rate, **self.optimizer.model_dump(include=keys))

    def optimised_parameters(self, network: Any) -> list[Tensor]:
        """Those that the agent's `optimizer` gets."""
        return list(network.parameters())

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        """Returns the keywords of the algorithm's agent, with a new network for `spaces` on `device` and its optimiser.

        Pass them on to your subclass of that agent.
        """
        network = self.network_on(spaces, device)
        optimizer = self.build_optimizer(self.optimised_parameters(network))
        if not (follows_schedule := self.first_learning_rate in learning_rates(optimizer)):
            logging.getLogger("drl").warning(
                "build_optimizer chose a learning rate of its own, so optimizer.learning_rate is not used. "
                "To follow that setting, build the optimiser with self.first_learning_rate."
            )
        return {
            "network": network,
            "optimizer": optimizer,
            "learning_rate": self.schedule(self.optimizer.learning_rate) if follows_schedule else None,
            "max_gradient_norm": self.optimizer.max_gradient_norm,
        }

    def build_groups(self, source: EnvSource, cores: int) -> list[ResumableEnvs]:
        groups, processes = self.envs.groups, self.machine.env_processes
        return [
            ResumableEnvs(
                source.vector(len(members), threads=math.ceil(cores / groups), processes=math.ceil(processes / groups)),
                self.own_generator(Stream.ENVIRONMENTS, index),
                self.envs.reseed_steps,
                self.envs.reseed_wait_steps,
            )
            for index, members in enumerate(np.array_split(range(self.num_envs), groups))
        ]

    def checkpoint_bytes(self, network: torch.nn.Module, frame_bytes: int) -> int:
        weights = sum(parameter.nbytes for parameter in network.parameters())
        return frame_bytes // (1 if self.protocol == "none" else _ATARI_COMPRESSION) + 10 * weights

    def host_bytes(self, source: EnvSource) -> int:
        total = (1 + self.machine.env_processes) * PROCESS_BYTES
        total += self.num_envs * _EMULATOR_BYTES if source.protocol else 0
        if self.device_type == "cuda":
            return total + _CUDA_BYTES
        return total + self.learning_bytes(self.network_on(source.spaces, torch.device("cpu")), source.spaces)

    def learning_bytes(self, network: nets.PolicyNetwork, spaces: Spaces) -> int:
        """What the updates take on their device."""
        return training_bytes(network)

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        spaces, network = source.spaces, settings["network"]
        settings = shared_out(settings, given, "num_envs")
        features = resolved_features(settings, spaces, prefers_one_hot=network == "tabular", otherwise="raw")
        if network == "auto" and spaces.kind == "discrete" and sections.asks_for_memory(settings):
            network = "mlp"
        elif network == "auto":
            network = "cnn" if spaces.images else "linear" if spaces.kind == "discrete" else "mlp"
        # While one group is served the other emulates. With few environments the extra calls cost more.
        own_envs = read_count("num_envs", settings.get("num_envs", 1)) // settings.get("ranks", 1)
        many_envs = own_envs >= _FEWEST_ENVS_FOR_TWO_GROUPS
        groups = 2 if source.protocol and settings["sized_for"] == "cuda" and many_envs else 1
        return merge({"envs": {"groups": groups}}, settings, {"network": network, "features": features})

    @classmethod
    def settings_for_batch(cls, recipe: Settings, size: int) -> Settings:
        return super().settings_for_batch(recipe, size) | {"envs.groups": 1, "envs.reseed_steps": _BATCH_RESEED_STEPS}

    def with_lanes(self, lanes: int) -> Self:
        return self.model_copy(update={"num_envs": self.num_envs * lanes})

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        inherited = super().inherited_settings(start, source, recipe, given)
        if cls.can_remember and sections.asks_for_memory(start.settings):
            inherited |= start.settings_under("model.recurrent", "model.recurrent_size")
        if "network" not in inherited:
            return inherited
        unwanted = {"model.dueling", "model.recurrent", "model.recurrent_size"}  # they are no part of the encoder
        if given.get("network", inherited["network"]) != "impala":
            unwanted |= {"model.width", "model.spectral_norm", "model.pool"}
        return inherited | {key: value for key, value in start.settings_under("model").items() if key not in unwanted}

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        yield from feature_rules(kind := self.features.kind, self.convolves)
        own, network = self.has_own_network, f"with the network {self.network}"
        layered = self.network == "mlp" or self.convolves
        has_grids = any(image.may_hold_codes for image in spaces.images)
        yield self.convolves and kind != "raw" and not (kind == "one-hot" and has_grids), "features.kind", network
        yield not self.model.hidden, "model.activation model.layer_norm", "without model.hidden"
        yield not layered, "model.activation", network
        yield self.model.recurrent == "none", "model.recurrent_size", "without model.recurrent"
        yield not (layered or self.head_has_layers), "model.hidden model.layer_norm", network
        yield not (layered or self.head_has_layers or self.init_scales_head), "model.init", network
        yield self.network != "cnn", "model.channels model.conv_norm", network
        yield not self.convolves, "model.centre_filters", network
        yield own, "features.scale features.edges features.bounds features.tiles features.tilings", network
        yield own, "features.codes", network
        yield not has_grids, "features.codes", "without a small image of bytes"
        yield kind == "one-hot", "features.codes", "with features.kind=one-hot"
        yield not spaces.is_nested, "features.flatten", "without a Dict or Tuple observation"
        has_only_images = not self.features.flatten and spaces.images == spaces.parts
        yield has_only_images, "features.scale", "on the images of a Dict or Tuple, which their bounds scale"
        yield own and kind in ("boxes", "tiles"), "features.kind", network
        yield not self.has_bfloat16_layers and self.machine.precision == "bfloat16", "machine.precision", network
        yield self.protocol == "none", "envs.share_frames", "away from Atari"
        for key in ("eps", "betas"):
            is_idle = key not in _OPTIMIZERS[self.optimizer.kind][1]
            yield is_idle, f"optimizer.{key}", f"with optimizer.kind={self.optimizer.kind}"

    @property
    def head_has_layers(self) -> bool:
        """Whether `model.hidden` shapes layers after the encoder."""
        return False

    @property
    def init_scales_head(self) -> bool:
        return self.model.init == "he" and self.network != "tabular"

    @property
    def q_head_scale(self) -> float:
        """Of a Q-network's initial last layer. A table starts at 0."""
        return 0.0 if self.network == "tabular" else 0.1 if self.init_scales_head else 1.0

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.envs.groups > self.num_envs // self.ranks:
            raise ValueError(f"envs.groups cannot be more than num_envs{' over the ranks' * (self.ranks > 1)}")
        if self.network == "tabular" and self.model.recurrent != "none":
            raise ValueError(f"a table has no memory. With model.recurrent, use {option('network', 'auto')}")
        if self.log.updates:
            raise ValueError(
                "log.updates, which explains each update, is for one-step classic agents, such as q-learning"
            )
        if self.network != "impala" and (self.model.width > 1 or self.model.spectral_norm or self.model.pool):
            raise ValueError(f"model.width, model.spectral_norm and model.pool are for {option('network', 'impala')}")
        return self


def shared_out(settings: Settings, given: Settings, key: str) -> Settings:
    """The ranks get equal shares of that size. A recipe's is rounded up to allow it, and a user's must allow it."""
    size, total = settings.get("ranks", 1), dotted(settings).get(key)
    if size == 1 or total is None or not (short := -(total := read_count(key, total)) % size):
        return settings
    if key in dotted(given):
        raise UserError(f"The {size} ranks share it equally, so {key} must be a multiple of {size}, and not {total}.")
    return merge(settings, *from_assignments({key: total + short}))
