"""Policy gradients. REINFORCE, A2C and PPO are settings of one algorithm, which A3C runs in several processes."""

from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from drl import nets
from drl.agents import ActorCritic, RolloutAgent
from drl.algorithms.base import PROCESS_BYTES, IdleRules, Resources, Trainer
from drl.algorithms.encoders import needs_bias
from drl.algorithms.losses import own_loss
from drl.algorithms.rollout import RolloutAlgorithm
from drl.algorithms.starting_point import StartingPoint
from drl.config import sections
from drl.config.overrides import Settings, read_count
from drl.config.types import Level, Positive, ScheduleSetting, Section, levels
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.envs.vector import MAX_ENVS
from drl.loops import AsynchronousLoop, RolloutLoop
from drl.nets.sizes import training_bytes
from drl.ops.policy_losses import PolicyLoss, clipped_loss, policy_gradient_loss
from drl.runtime.generators import seed_globals


class ActorCriticSettings(Section):
    loss: Annotated[str, sections.built_in_or_own("policy-gradient", "clipped")] = "policy-gradient"
    clip: Annotated[Level, Field(gt=0)] = 0.2
    baseline: bool = True
    value_weight: Level = 0.5
    entropy_weight: ScheduleSetting = 0.0
    initial_std: Annotated[Level, Field(gt=0)] = 1.0
    shared_encoder: bool = False
    normalise_advantages: bool = False
    normalise_observations: bool = False

    @model_validator(mode="after")
    def _entropy_weight_is_small(self) -> Self:
        if max(levels("entropy_weight", self.entropy_weight)) > 1:
            raise ValueError("entropy_weight must stay between 0 and 1")
        return self


class ActorCriticAlgorithm(RolloutAlgorithm):
    """PPO, A2C and REINFORCE, with the section `actor_critic`. A subclass usually overrides `build_agent`."""

    base_recipe = "ppo"
    can_sample = can_remember = True
    actor_critic: ActorCriticSettings

    @property
    def init_scales_head(self) -> bool:
        return False

    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> nets.ActorCriticNetwork:
        settings, encoder = self.actor_critic, self.build_encoder(spaces)
        apart = settings.baseline and not settings.shared_encoder and any(True for _ in encoder.parameters())
        network = nets.ActorCriticNetwork(
            encoder,
            spaces.actions.distribution(),
            initial_std=settings.initial_std,
            critic=settings.baseline,
            critic_encoder=self.build_encoder(spaces) if apart else None,
            recurrent=self.build_recurrent(encoder),
            critic_recurrent=self.build_recurrent(encoder) if apart else None,
            observations=self.build_normaliser(spaces) if settings.normalise_observations else None,
            normalise_rewards=self.rollout.normalise_rewards,
            bias=needs_bias(encoder),
            bfloat16=bfloat16,
        )
        if self.network == "tabular":
            for head in filter(None, (network.actor, network.critic)):
                head.weight.detach().zero_()
        return network

    def build_agent(self, spaces: Spaces, device: torch.device) -> ActorCritic:
        return ActorCritic(**self.agent_arguments(spaces, device))

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        settings = self.actor_critic
        losses: dict[str, PolicyLoss] = {
            "policy-gradient": policy_gradient_loss,
            "clipped": partial(clipped_loss, clip=settings.clip),
        }
        return super().agent_arguments(spaces, device) | {
            "loss": losses.get(settings.loss) or own_loss(settings.loss, arguments=3),
            "value_weight": settings.value_weight,
            "entropy_weight": self.schedule(settings.entropy_weight),
            "normalise_advantages": settings.normalise_advantages,
        }

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        inherited = super().inherited_settings(start, source, recipe, given)
        if "features.kind" in inherited:  # the first layer may fit, and must then see its inputs as it did
            inherited["actor_critic.normalise_observations"] = "observations.mean" in start.weights
        if "critic.weight" in start.weights:
            inherited |= start.settings_under("actor_critic.shared_encoder")
        return inherited

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        settings = self.actor_critic
        yield settings.loss != "clipped", "actor_critic.clip", f"with actor_critic.loss={settings.loss}"
        yield not spaces.actions.distribution().num_stds, "actor_critic.initial_std", "with discrete actions"
        yield self.network in ("linear", "tabular"), "actor_critic.shared_encoder", f"with the network {self.network}"
        yield not settings.baseline, "actor_critic.value_weight actor_critic.shared_encoder", "without a baseline"
        standardisable = self.sees_measurements(spaces)
        yield not standardisable, "actor_critic.normalise_observations", "unless the input is a vector of floats"

    @model_validator(mode="after")
    def _has_what_it_uses(self) -> Self:
        if self.model.dueling:
            raise ValueError("model.dueling is for Q agents")
        if not self.actor_critic.baseline and not (self.rollout.trace_decay == 1 and self.rollout.wait_steps):
            raise ValueError("actor_critic.baseline can be false only with whole returns, as in reinforce")
        return self


class ReinforceAlgorithm(ActorCriticAlgorithm):
    can_remember = False


class A3CSettings(Section):
    workers: Annotated[Positive, Field(le=256)]


class A3CAlgorithm(ActorCriticAlgorithm):
    """A3C, with the section `a3c`. Each worker copies the agent, and shares only the network and its optimiser."""

    base_recipe = "a3c"
    spans_ranks = False
    can_remember = False
    device: Literal["auto", "cpu"] = "cpu"  # its workers share the host's memory
    a3c: A3CSettings

    def build_trainer(self, resources: Resources) -> Trainer:
        source = resources.source
        agent = self.build_agent(source.spaces, torch.device("cpu"))
        disk_bytes = self.checkpoint_bytes(agent.network, self.require_memory(source.spaces, agent))
        make_loop = partial(self._build_workers_loop, source, self.obeys_capture)
        race = AsynchronousLoop(agent, make_loop, workers=self.a3c.workers, total_steps=self.steps)
        return Trainer(race, lambda: race.snapshot().actor, agent.device, 1, disk_bytes, self.notes())

    @classmethod
    def settings_for_batch(cls, recipe: Settings, size: int) -> Settings:
        """Each worker makes a vector environment of its own."""
        workers = min(read_count("a3c.workers", recipe.get("a3c.workers", 1)), size)
        return super().settings_for_batch(recipe, size) | {"a3c.workers": workers}

    def _build_workers_loop(
        self, source: EnvSource, capturable: bool, agent: RolloutAgent, worker: int, first_step: int
    ) -> RolloutLoop:
        stream = first_step * MAX_ENVS + worker  # a resumed run does not play its first episodes again
        seed_globals(generator(self.seed, Stream.GLOBALS, stream))
        envs = source.vector(len(np.array_split(range(self.num_envs), self.a3c.workers)[worker]))
        group = ResumableEnvs(envs, generator(self.seed, Stream.ENVIRONMENTS, stream), self.envs.reseed_steps)
        return self.build_loop(agent, [group], capturable, stream)

    def learning_bytes(self, network: nets.PolicyNetwork, spaces: Spaces) -> int:
        return super().learning_bytes(network, spaces) + self.a3c.workers * (PROCESS_BYTES + training_bytes(network))

    @model_validator(mode="after")
    def _workers_have_envs(self) -> Self:
        if self.a3c.workers > self.num_envs:
            raise ValueError("a3c.workers cannot be more than num_envs")
        if self.envs.groups > 1 or self.machine.env_processes:
            raise ValueError("a3c shares out its environments by a3c.workers, not envs.groups or machine.env_processes")
        return self
