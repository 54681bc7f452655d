"""SAC and TD3, which learn continuous actions from a replay."""

import math
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from drl import nets
from drl.agents import SAC, TD3, TwinCriticAgent
from drl.algorithms.base import IdleRules, Resources
from drl.algorithms.replay import ReplayAlgorithm, ReplayUpdateSettings
from drl.algorithms.starting_point import StartingPoint
from drl.config.overrides import Settings, merge
from drl.config.types import Level, Number, Positive, Probability
from drl.core.errors import UserError
from drl.envs import EnvSource, Spaces
from drl.envs.actions import UNBOUNDED, ContinuousActions
from drl.loops import ReplayLoop
from drl.nets.moments import ScaleFreeMoments

# Below this many multiplications in a hidden layer's pass over a batch, a CPU gains nothing from bfloat16.
_FEWEST_BFLOAT16_PRODUCTS = 128 * 256 * 256


class TwinCriticSettings(ReplayUpdateSettings):
    random_warmup: bool = True
    actor_every_updates: Annotated[Positive, Field(le=1000)] = 1
    target_mix: Annotated[Probability, Field(gt=0)] = 0.005
    normalise_observations: bool = True
    normalise_rewards: bool = True


class SACSettings(TwinCriticSettings):
    temperature: Annotated[Level, Field(gt=0)] = 1.0
    tune_temperature: bool = True
    # No policy has more entropy than the uniform one, so a higher target would raise the temperature for ever.
    entropy_per_dimension: Annotated[Number, Field(ge=-4, le=0.6)] = -1.0


class TD3Settings(TwinCriticSettings):
    explore_std: Level = 0.1
    target_std: Level = 0.2
    target_clip: Level = 0.5


class TwinCriticAlgorithm(ReplayAlgorithm):
    """What `SACAlgorithm` and `TD3Algorithm` share. `model` shapes the actor and each critic alike."""

    @property
    def update_settings(self) -> TwinCriticSettings:
        return getattr(self, self.section)

    @property
    def head_has_layers(self) -> bool:
        return True

    @property
    def has_bfloat16_layers(self) -> bool:
        return self.convolves or (self.network == "mlp" and len(self.model.hidden) > 1)

    def gains_from_bfloat16(self, spaces: Spaces, device: torch.device) -> bool:
        if self.convolves:
            return super().gains_from_bfloat16(spaces, device)
        products = self.update_settings.batch_size * math.prod(self.model.hidden[:2])
        # On a GPU, converting so small a network's weights would take longer than its products.
        return device.type == "cpu" and products >= _FEWEST_BFLOAT16_PRODUCTS

    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> nets.TwinCriticNetwork:
        model, encoder, critic_encoder = self.model, self.build_encoder(spaces), self.build_encoder(spaces, hidden=[])
        if self.features.kind != "raw" and not self.has_own_network:  # indices cannot be joined to an action
            critic_encoder = nets.MLP(critic_encoder, model.hidden[:1], model.layer_norm, model.activation == "tanh")
        inputs = critic_encoder.features + spaces.num_actions
        normalised = self.update_settings.normalise_observations
        return nets.TwinCriticNetwork(
            encoder,
            critic_encoder,
            nets.TwinCritics(inputs, model.hidden, model.layer_norm, model.activation == "tanh", self.initialise),
            spaces.num_actions,
            observations=self.build_normaliser(spaces, ScaleFreeMoments) if normalised else None,
            bfloat16=bfloat16,
            **self.update_settings.model_dump(include={"temperature", "tune_temperature"}),
        )

    def optimised_parameters(self, network: Any) -> list[Tensor]:
        actors = set(network.actor_parameters())
        return [parameter for parameter in network.parameters() if parameter not in actors]

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        arguments, settings = super().agent_arguments(spaces, device), self.update_settings
        # The first update measures the observations. Before it, the actions would depend on their units.
        untrained_steps = settings.warmup_steps + math.ceil(settings.update_every_steps) + self.num_envs
        return arguments | {
            "actor_optimizer": self.build_optimizer(arguments["network"].actor_parameters()),
            "random_steps": untrained_steps if settings.random_warmup else 0,
            **settings.model_dump(include={"batch_size", "actor_every_updates", "target_mix", "normalise_rewards"}),
        }

    def build_loop(self, resources: Resources, device: torch.device) -> ReplayLoop:
        loop, fit = super().build_loop(resources, device), self.loaded
        if fit and fit.keeps_values and isinstance(loop.agent, TwinCriticAgent) and loop.agent.scaling:
            loop.agent.scaling.keep_loaded_values(has_unit=fit.has_unit, same_task=fit.same_task)
        return loop

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        actions, recipe = source.spaces.actions, settings["recipe"]
        has = f"and {source.name} has {actions.space}"
        if not isinstance(actions, ContinuousActions):
            raise UserError(f"{recipe} needs continuous actions, {has}. Use dqn or ppo.")
        if (np.abs([actions.low, actions.high]) >= UNBOUNDED).any():
            raise UserError(f"{recipe} needs actions with finite bounds, {has}. Give the space bounds, or use ppo.")
        if settings["network"] == "auto" and source.spaces.kind == "discrete":
            settings = merge(settings, {"network": "mlp"})
        return super().resolve(settings, source, given)

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        inherited = super().inherited_settings(start, source, recipe, given)
        if "features.kind" in inherited:  # the first layer may fit, and must then see its inputs as it did
            inherited[f"{cls.section}.normalise_observations"] = "observations.mean" in start.weights
        return inherited

    def settings_for_loaded_policy(self, same_task: bool) -> Settings:
        return super().settings_for_loaded_policy(same_task) | {f"{self.section}.random_warmup": False}

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        # The critics have hidden layers whatever the network.
        yield from (rule for rule in super().idle_rules(spaces) if rule[1] != "model.activation")
        key = f"{self.section}.normalise_observations"
        yield not self.sees_measurements(spaces), key, "unless the input is a vector of floats"

    @model_validator(mode="after")
    def _critics_can_learn(self) -> Self:
        if self.model.dueling:
            raise ValueError("model.dueling is for Q agents with discrete actions")
        if not self.model.hidden:
            raise ValueError("model.hidden needs a layer here: a linear critic would push every action to a bound")
        return self


class SACAlgorithm(TwinCriticAlgorithm):
    """SAC with the section `sac`. A subclass usually overrides `build_agent`, using `agent_arguments`."""

    base_recipe = "sac"
    section = "sac"
    can_sample = True
    sac: SACSettings

    def build_agent(self, spaces: Spaces, device: torch.device) -> SAC:
        return SAC(**self.agent_arguments(spaces, device))

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        return super().agent_arguments(spaces, device) | {"entropy_per_dimension": self.sac.entropy_per_dimension}

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        yield not self.sac.tune_temperature, "sac.entropy_per_dimension", "without sac.tune_temperature"


class TD3Algorithm(TwinCriticAlgorithm):
    """TD3 with the section `td3`. A subclass usually overrides `build_agent`, using `agent_arguments`."""

    base_recipe = "td3"
    section = "td3"
    td3: TD3Settings

    def build_agent(self, spaces: Spaces, device: torch.device) -> TD3:
        return TD3(**self.agent_arguments(spaces, device))

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        noises = self.td3.model_dump(include={"explore_std", "target_std", "target_clip"})
        return super().agent_arguments(spaces, device) | noises

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        yield not self.td3.target_std, "td3.target_clip", "with td3.target_std=0"
