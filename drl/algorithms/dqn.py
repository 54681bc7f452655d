"""DQN and its variants: C51, QR-DQN, IQN and Rainbow are settings of it."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, model_validator

from drl import nets
from drl.agents import DQN, EpsilonGreedy, HeldExploration
from drl.agents.reward_scaling import ReturnRange
from drl.algorithms.base import IdleRules, Resources, require_discrete_actions
from drl.algorithms.encoders import needs_bias
from drl.algorithms.losses import value_loss
from drl.algorithms.replay import ReplayAlgorithm, ReplayUpdateSettings
from drl.algorithms.starting_point import StartingPoint
from drl.config import sections
from drl.config.overrides import Settings
from drl.config.plugins import PART_NAME
from drl.config.types import Level, Positive, Probability, Ramp, listed
from drl.core.errors import UserError
from drl.core.spelling import option
from drl.envs import EnvSource, Spaces
from drl.loops import ReplayLoop
from drl.nets.encoders.egocentric import SMALLEST_SIDE
from drl.ops.value_losses import Munchausen


class DQNSettings(ReplayUpdateSettings, sections.EpsilonGreedy):
    random_warmup: bool = True
    target_sync_steps: Positive
    target_mix: Annotated[Probability, Field(gt=0)] = 1.0
    double: bool = False
    normalise_rewards: bool = False
    normalise_observations: bool = False
    explore_hold_steps: Annotated[Positive, Field(le=1000)] = 1
    act_with_target: bool = False
    advantage_weight: Annotated[Probability, Field(lt=1)] = 0.0
    egocentric: bool = False
    inverse_weight: Level = 1.0
    loss: Annotated[str, sections.built_in_or_own("huber", "squared")] = "huber"
    head: Literal["scalar", "histogram", "categorical", "quantile", "implicit"] = "scalar"
    atoms: Annotated[Positive, Field(ge=2, le=512)] = 51
    value_range: Annotated[list[sections.Finite], BeforeValidator(listed)] = []
    quantiles: Annotated[Positive, Field(ge=2, le=512)] = 32
    kappa: Level = 1.0
    noisy: bool = False
    noisy_std: Annotated[Level, Field(gt=0)] = 0.5
    munchausen: bool = False
    munchausen_weight: Probability = 0.9
    munchausen_temperature: Annotated[Level, Field(ge=1e-6)] = 0.03

    @model_validator(mode="after")
    def _switches_combine(self) -> Self:
        if self.value_range and (len(self.value_range) != 2 or self.value_range[0] >= self.value_range[1]):
            raise ValueError("value_range must be the lowest return and then the highest")
        if self.advantage_weight and self.head == "categorical":
            raise ValueError("advantage_weight must be 0 with the categorical head, which has munchausen for that")
        if self.head != "scalar" and PART_NAME.fullmatch(self.loss):
            raise ValueError(f"loss can be your own only with the scalar head. The {self.head} head has one of its own")
        return self


class DQNAlgorithm(ReplayAlgorithm):
    """DQN with the section `dqn`. A subclass usually overrides `build_agent`, and `build_network` to add layers."""

    base_recipe = "dqn"
    one_value_per_action = True
    section = "dqn"
    dqn: DQNSettings

    @property
    def is_egocentric(self) -> bool:
        return self.dqn.egocentric and self.network == "cnn"

    @property
    def head_has_layers(self) -> bool:
        return self.dqn.head == "implicit"

    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> nets.QNetwork:
        dqn, hidden = self.dqn, self.model.hidden
        # An implicit head takes over the last hidden layer, unless it would then be scaling the raw observation.
        takes_a_layer = self.head_has_layers and (self.convolves or self.has_own_network or len(hidden) > 1)
        encoder = self.build_encoder(spaces, hidden[:-1] if takes_a_layer else hidden)
        network = nets.QNetwork(
            encoder,
            spaces.num_actions,
            returns=self._build_head(encoder, hidden[-1:] if takes_a_layer else []),
            observations=self.build_normaliser(spaces) if dqn.normalise_observations else None,
            dueling=self.model.dueling,
            bias=needs_bias(encoder),
            head_scale=self.q_head_scale,
            has_unit=dqn.normalise_rewards,
            bfloat16=bfloat16,
        )
        if dqn.noisy:
            nets.make_noisy(network, dqn.noisy_std)
        return network

    def build_convolutions(self, spaces: Spaces, shape: tuple[int, ...], scale: float) -> nets.Encoder:
        if not self.is_egocentric:
            return super().build_convolutions(spaces, shape, scale)
        if min(shape[1:]) < SMALLEST_SIDE or len(spaces.images) > 1:
            raise UserError(
                f"dqn.egocentric needs {SMALLEST_SIDE} pixels a side in a single image, not {spaces}. Set it to false."
            )
        return nets.EgocentricEncoder(shape, spaces.num_actions, self.model.channels, scale, self.model.centre_filters)

    def _build_head(self, encoder: nets.Encoder, hidden: list[int]) -> nets.ScalarHead:
        dqn = self.dqn
        if dqn.head == "categorical":
            reach = 100 if self.protocol == "none" else 10  # Atari's rewards are clipped and sparse
            lowest, highest = dqn.value_range or (-reach, reach)
            return nets.CategoricalHead(dqn.atoms, lowest, highest, movable=dqn.normalise_rewards)
        if dqn.head == "histogram":
            horizon = min(1 / max(1 - self.gamma, 1e-9), self.max_episode_steps)
            # An unclipped reward may be many units, and steady ones may be several.
            return nets.HistogramHead(dqn.atoms, horizon if self.clip_rewards else 4 * max(horizon, 100))
        if dqn.head == "quantile":
            return nets.QuantileHead(dqn.quantiles, dqn.kappa)
        if dqn.head == "implicit":
            head = nets.ImplicitHead(encoder.features, hidden, dqn.quantiles, dqn.kappa, self.model.layer_norm)
            self.initialise(head.hidden)
            return head
        return nets.ScalarHead()

    def build_agent(self, spaces: Spaces, device: torch.device) -> DQN:
        """For an environment's `spaces`, on `device`. An override builds its own agent from `agent_arguments`."""
        return DQN(**self.agent_arguments(spaces, device))

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        dqn = self.dqn
        sync_updates = max(1, round(dqn.target_sync_steps / dqn.update_every_steps))
        # A target that is copied after every update chooses the online network's actions, without a second pass.
        target_is_online = sync_updates == dqn.target_mix == 1 and not dqn.noisy
        return super().agent_arguments(spaces, device) | {
            "batch_size": dqn.batch_size,
            "loss": value_loss(dqn.loss),
            "double": dqn.double and not target_is_online,
            "munchausen": Munchausen(dqn.munchausen_temperature, dqn.munchausen_weight) if dqn.munchausen else None,
            "advantage_weight": dqn.advantage_weight,
            "inverse_weight": dqn.inverse_weight,
            "target_mix": dqn.target_mix,
            "target_sync_updates": sync_updates,
            "act_with_target": dqn.act_with_target,
            "exploration": self._build_exploration(),
            "return_range": self._return_range(),
        }

    def build_loop(self, resources: Resources, device: torch.device) -> ReplayLoop:
        loop, fit = super().build_loop(resources, device), self.loaded
        if fit and fit.keeps_values and isinstance(loop.agent, DQN) and loop.agent.scaling:
            loop.agent.scaling.keep_loaded_values(has_unit=fit.has_unit, same_task=fit.same_task)
        return loop

    def _build_exploration(self) -> EpsilonGreedy:
        setting, warmup, hold_steps = self.dqn.epsilon, self.dqn.warmup_steps, self.dqn.explore_hold_steps
        if isinstance(setting, Ramp) and isinstance(setting.over, str):
            # A share of a short budget could be over before the first update.
            setting = setting.model_copy(update={"over": max(setting.steps(self.horizon_steps), 2 * warmup)})
        warmup = warmup if self.dqn.random_warmup else 0
        if hold_steps > 1:
            return HeldExploration(self.schedule(setting), warmup, self.num_envs, hold_steps)
        return EpsilonGreedy(self.schedule(setting), warmup)

    def _return_range(self) -> ReturnRange | None:
        """Atoms find their own range, unless the user gave one or Atari's published range applies."""
        dqn, is_published = self.dqn, self.protocol != "none" and self.clip_rewards
        if dqn.head != "categorical" or not dqn.normalise_rewards or dqn.value_range or is_published:
            return None
        # Undiscounted sums that go on across time limits would grow without end.
        return ReturnRange(self.num_envs, self.gamma if self.gamma < 1 else 1 - 1 / self.max_episode_steps)

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        require_discrete_actions(settings, source)
        return super().resolve(settings, source, given)

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        inherited = super().inherited_settings(start, source, recipe, given)
        if "network" in inherited:
            inherited |= {"dqn.egocentric": False} | start.settings_under("dqn.egocentric")
        if "features.kind" in inherited and "observations.mean" not in start.weights:
            inherited["dqn.normalise_observations"] = False  # the first layer must see its inputs as it did
        # A recipe that names a head or noisy layers, as c51 and rainbow do, was chosen for them.
        if not recipe.get("dqn.noisy"):
            inherited |= start.settings_under("dqn.noisy")
        named = recipe.get("dqn.head", "scalar")
        task = {"env": source.name, "protocol": source.protocol or "none", "env_options": source.options}
        if named == "histogram" and start.has_actions_of(task, source.spaces):
            named = "scalar"  # it only learns faster, which is not worth the loss of a trained head
        if start.q_head is None or start.q_head != given.get("dqn.head", start.q_head if named == "scalar" else named):
            return inherited
        inherited |= {"model.dueling": False} | start.settings_under(
            "model.dueling", "dqn.head", "dqn.atoms", "dqn.value_range", "dqn.quantiles"
        )
        if start.q_head in ("categorical", "histogram"):  # their unit is part of what the atoms stand for
            inherited |= start.settings_under("dqn.normalise_rewards")
        return inherited | ({"dqn.advantage_weight": 0.0} if start.q_head == "categorical" else {})

    def settings_for_loaded_policy(self, same_task: bool) -> Settings:
        return super().settings_for_loaded_policy(same_task) | {"dqn.random_warmup": False}

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        dqn, head, network = self.dqn, f"with dqn.head={self.dqn.head}", f"with the network {self.network}"
        yield dqn.head != "scalar", "dqn.loss", head
        yield dqn.head not in ("histogram", "categorical"), "dqn.atoms", head
        yield dqn.head != "categorical", "dqn.value_range", head
        yield dqn.head not in ("quantile", "implicit"), "dqn.quantiles dqn.kappa", head
        yield not self.sees_measurements(spaces), "dqn.normalise_observations", "unless the input is a vector of floats"
        yield not dqn.noisy, "dqn.noisy_std", "without dqn.noisy"
        yield not dqn.munchausen, "dqn.munchausen_weight dqn.munchausen_temperature", "without dqn.munchausen"
        yield self.network != "cnn", "dqn.egocentric", network
        yield not self.is_egocentric, "dqn.inverse_weight", "without dqn.egocentric"
        yield self.is_egocentric, "model.conv_norm", "with dqn.egocentric"

    @model_validator(mode="after")
    def _head_has_features(self) -> Self:
        if self.head_has_layers and (self.network in ("tabular", "linear") or not self.model.hidden):
            raise ValueError(
                f"dqn.head=implicit needs hidden layers, which this {self.network} network lacks. "
                f"Use {option('network', 'mlp')}, or dqn.head=quantile"
            )
        if self.dqn.head == "histogram" and not (self.dqn.normalise_rewards or self.clip_rewards):
            raise ValueError("dqn.head=histogram has bins for rewards near 1, so it needs dqn.normalise_rewards")
        return self
