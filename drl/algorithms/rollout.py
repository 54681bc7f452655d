"""What the algorithms that learn from their latest steps share."""

import math
from abc import abstractmethod
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator

from drl import nets
from drl.agents import RolloutAgent
from drl.algorithms import devices
from drl.algorithms.base import IdleRules, Resources, Trainer
from drl.algorithms.deep import DeepAlgorithm
from drl.config.overrides import Settings, merge, read_count, read_flag
from drl.config.types import Count, Positive, Probability, Section
from drl.core.seeds import Stream
from drl.envs import EnvSource, ResumableEnvs, Spaces
from drl.loops import RolloutLoop
from drl.memory import Rollout
from drl.nets.sizes import activation_bytes
from drl.runtime import machine

_FEWEST_STEPS, _FEWEST_EPOCHS = 16, 2  # for a large vector environment

_UNROLLED_BYTES = 120  # about what a step's gates and their gradients take, for each number of a recurrent state


class RolloutSettings(Section):
    steps: Annotated[Positive, Field(le=1_000_000)]
    wait_steps: Annotated[Count, Field(le=1_000_000)] = 0
    epochs: Annotated[Positive, Field(le=1000)] = 1
    minibatches: Positive = 1
    trace_decay: Probability
    normalise_rewards: bool = False


class RolloutAlgorithm(DeepAlgorithm):
    """The base of algorithms that learn from their latest steps. It adds the section `rollout`, and builds the loop.

    A subclass writes `build_network` and `build_agent`.
    """

    rollout: RolloutSettings

    @abstractmethod
    def build_agent(self, spaces: Spaces, device: torch.device) -> RolloutAgent:
        """Returns a `RolloutAgent` for the environment's `spaces`, with its network on `device`."""

    @property
    def longest_wait(self) -> int:
        return min(self.rollout.wait_steps, self.max_episode_steps)

    def build_recurrent(self, encoder: nets.Encoder) -> nets.Recurrent | None:
        """The layer that `model.recurrent` puts after that encoder, if any."""
        kind, size = self.model.recurrent, self.model.recurrent_size
        return None if kind == "none" else nets.Recurrent(kind, encoder.features, size)

    def agent_arguments(self, spaces: Spaces, device: torch.device) -> dict[str, Any]:
        return super().agent_arguments(spaces, device) | {"gamma": self.gamma, "trace_decay": self.rollout.trace_decay}

    def build_trainer(self, resources: Resources) -> Trainer:
        source = resources.source
        agent = self.build_agent(source.spaces, device := devices.choose_device(self.device, source.spaces))
        disk_bytes = self.checkpoint_bytes(agent.network, self.require_memory(source.spaces, agent))
        loop = self.build_loop(agent, self.build_groups(source, resources.cores), self.obeys_capture)
        threads = self.torch_threads(resources.cores, device, agent.network, source.spaces)
        return Trainer(loop, lambda: agent.actor, device, threads, disk_bytes, self.notes())

    def notes(self) -> tuple[str, ...]:
        longest = (self.rollout.steps + self.longest_wait) * self.num_envs * self.ranks
        return (f"A rollout takes up to {longest:,} steps, so this run may learn nothing.",) * (longest > self.steps)

    def build_loop(
        self, agent: RolloutAgent, groups: list[ResumableEnvs], capturable: bool, stream: int = 0
    ) -> RolloutLoop:
        settings, spaces = self.rollout, groups[0].envs.spaces
        agent.doubts_reward_scale = self.loaded is not None and not self.loaded.same_task
        rollout = Rollout(
            settings.steps,
            sum(group.envs.num_envs for group in groups),
            spaces.shape,
            spaces.dtype,
            wait_steps=self.longest_wait,
            clip_rewards=self.clip_rewards,
            device=agent.device,
        )
        return RolloutLoop(
            groups,
            agent,
            rollout,
            epochs=settings.epochs,
            minibatches=settings.minibatches,
            rng=self.own_generator(Stream.ACTING, stream),
            graphs=self.machine.graphs and capturable,
            padded=capturable,
        )

    def require_memory(self, spaces: Spaces, agent: RolloutAgent) -> int:
        """Refuses a rollout that cannot be stored, or learned from. Returns the bytes that are stored."""
        wait, free = self.longest_wait, machine.free_bytes(agent.device)
        stored, working = self._rollout_bytes(agent.network, spaces)
        setting = "rollout.wait_steps" if wait > self.rollout.steps else "rollout.steps"
        machine.require_memory("rollout", stored, free, setting)
        # A rollout that waits has many sizes, and on a GPU each keeps its graph's memory.
        graphs = 5 if wait and agent.device.type == "cuda" else 1
        machine.require_memory("minibatch", graphs * working, free - stored, "rollout.minibatches")
        return stored

    def learning_bytes(self, network: nets.PolicyNetwork, spaces: Spaces) -> int:
        return super().learning_bytes(network, spaces) + sum(self._rollout_bytes(network, spaces))

    def _rollout_bytes(self, network: nets.PolicyNetwork, spaces: Spaces) -> tuple[int, int]:
        """What the longest rollout takes to store, and what learning from one of its minibatches takes."""
        cells = (self.rollout.steps + self.longest_wait + 1) * self.num_envs
        stored = cells * Rollout.bytes_per_step(spaces.shape, spaces.dtype, spaces.num_actions)
        sample_bytes = activation_bytes(network, spaces.shape, spaces.dtype) + _UNROLLED_BYTES * network.state_size
        return stored + 4 * cells * network.state_size, math.ceil(cells / self.rollout.minibatches) * sample_bytes

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        if source.protocol and not read_flag("clip_rewards", settings.get("clip_rewards", True)):
            # Atari's recipes leave rewards unscaled only because they are clipped.
            settings = merge(settings, {"rollout": {"normalise_rewards": True}}, {"rollout": given.get("rollout", {})})
        return super().resolve(settings, source, given)

    @classmethod
    def settings_for_batch(cls, recipe: Settings, size: int) -> Settings:
        """A large batch gets as many rollouts as the recipe has, and about as much learning from each."""
        keys = "rollout.steps", "num_envs", "rollout.epochs", "steps"
        length, members, epochs, budget = (read_count(key, recipe.get(key, 1)) for key in keys)
        remembers = recipe.get("model.recurrent", "none") != "none"  # a memory spans no more than a rollout teaches it
        steps = max(math.ceil(length * members / size), length if remembers else min(length, _FEWEST_STEPS))
        growth = max(1, steps * size // (length * members))
        epochs = max(math.ceil(epochs / growth), min(epochs, _FEWEST_EPOCHS))
        changes = {"rollout.steps": steps, "rollout.epochs": epochs, "steps": budget * growth}
        return super().settings_for_batch(recipe, size) | changes

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        yield True, "machine.replay", f"in {self.algorithm}, which has no replay"

    @model_validator(mode="after")
    def _every_rank_has_steps(self) -> Self:
        """A rollout is skipped if any rank has no step in it, and the row that opens an episode is no step."""
        if self.ranks > 1 and self.rollout.steps == 1:
            raise ValueError("on several ranks, rollout.steps must be at least 2")
        return self
