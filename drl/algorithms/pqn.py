"""PQN: Q(λ) on fresh rollouts."""

from typing import Annotated, Any

import torch

from drl import nets
from drl.agents import PQN
from drl.algorithms.base import IdleRules, require_discrete_actions
from drl.algorithms.encoders import needs_bias
from drl.algorithms.losses import value_loss
from drl.algorithms.rollout import RolloutAlgorithm
from drl.algorithms.starting_point import StartingPoint
from drl.config import sections
from drl.config.overrides import Settings
from drl.envs import EnvSource, Spaces


class PQNSettings(sections.EpsilonGreedy):
    loss: Annotated[str, sections.built_in_or_own("huber", "squared")] = "squared"
    normalise_observations: bool = False


class PQNAlgorithm(RolloutAlgorithm):
    """PQN with the sections `pqn` and `rollout`. A subclass overrides `build_agent`, using `agent_arguments`."""

    base_recipe = "pqn"
    can_remember = True
    one_value_per_action = True
    pqn: PQNSettings

    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> nets.QNetwork:
        return nets.QNetwork(
            encoder := self.build_encoder(spaces),
            spaces.num_actions,
            recurrent=self.build_recurrent(encoder),
            observations=self.build_normaliser(spaces) if self.pqn.normalise_observations else None,
            dueling=self.model.dueling,
            bias=needs_bias(encoder),
            head_scale=self.q_head_scale,
            normalise_rewards=self.rollout.normalise_rewards,
            bfloat16=bfloat16,
        )

    def build_agent(self, spaces: Spaces, device: torch.device) -> PQN:
        return PQN(**self.agent_arguments(spaces, device))

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        own = {"epsilon": self.schedule(self.pqn.epsilon), "loss": value_loss(self.pqn.loss)}
        return super().agent_arguments(spaces, device) | own

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        head = {"model.dueling": False} | start.settings_under("model.dueling") if start.q_head == "scalar" else {}
        inherited = super().inherited_settings(start, source, recipe, given) | head
        if "features.kind" in inherited and "observations.mean" not in start.weights:
            inherited["pqn.normalise_observations"] = False  # the first layer must see its inputs as it did
        return inherited

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        yield not self.sees_measurements(spaces), "pqn.normalise_observations", "unless the input is a vector of floats"

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        require_discrete_actions(settings, source)
        return super().resolve(settings, source, given)
