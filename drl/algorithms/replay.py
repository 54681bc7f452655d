"""What the algorithms that learn from a replay share."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator

from drl import nets
from drl.agents import ReplayAgent
from drl.algorithms import devices
from drl.algorithms.base import IdleRules, Resources, Trainer
from drl.algorithms.deep import DeepAlgorithm, shared_out
from drl.config.overrides import Settings, read_count
from drl.config.types import Count, Number, Positive, Probability, ScheduleSetting, Section, levels
from drl.core.errors import UserError
from drl.core.seeds import Stream
from drl.core.spelling import assignment
from drl.envs import EnvSource, Spaces
from drl.loops import ReplayLoop
from drl.memory import Priorities, Replay
from drl.nets.sizes import activation_bytes
from drl.runtime import machine

_FEWEST_ROWS = 100  # in the replay, for each member of a large vector environment


class ReplaySettings(Section):
    capacity: Positive
    prioritised: bool = False
    priority_exponent: Probability = 0.5
    importance_exponent: ScheduleSetting = 0.5

    @model_validator(mode="after")
    def _correction_is_at_most_full(self) -> Self:
        if max(levels("importance_exponent", self.importance_exponent)) > 1:
            raise ValueError("importance_exponent must stay between 0 and 1")
        return self


class ReplayUpdateSettings(Section):
    """The base of a replay algorithm's own section, such as `dqn`.

    Attributes:
        batch_size: Transitions in each gradient step.
        update_every_steps: Environment steps for each gradient step. 0.5 is two updates a step.
        warmup_steps: Environment steps before the first update.
        n_step: The most rewards that a transition sums.
    """

    batch_size: Annotated[Positive, Field(le=65_536)]
    update_every_steps: Annotated[Number, Field(ge=0.001, allow_inf_nan=False)]
    warmup_steps: Count
    n_step: Annotated[Positive, Field(le=1000)] = 1


class ReplayAlgorithm(DeepAlgorithm):
    """The base of algorithms that learn from a replay. It adds the section `replay`, and builds the loop.

    A subclass writes `build_network` and `build_agent`.

    Attributes:
        section: The name of the subclass's field that is a `ReplayUpdateSettings`, such as "dqn".
    """

    section: ClassVar[str]
    replay: ReplaySettings

    @abstractmethod
    def build_agent(self, spaces: Spaces, device: torch.device) -> ReplayAgent:
        """Returns a `ReplayAgent` for the environment's `spaces`, with its network on `device`."""

    @property
    def update_settings(self) -> ReplayUpdateSettings:
        return getattr(self, self.section)

    def build_trainer(self, resources: Resources) -> Trainer:
        device = devices.choose_device(self.device, resources.source.spaces)
        loop = self.build_loop(resources, device)
        network, replay = loop.agent.actor, loop.replay
        notes = note_on_placement(self.machine.replay, replay, device)
        if (warmup := self.update_settings.warmup_steps) >= self.steps:
            notes += (
                f"This run ends during the warm-up ({self.section}.warmup_steps={warmup}), so it learns nothing.",
            )
        threads = self.torch_threads(resources.cores, device, network, resources.source.spaces)
        disk_bytes = self.checkpoint_bytes(network, min(self.steps, replay.capacity) * replay.row_bytes)
        return Trainer(loop, lambda: network, device, threads, disk_bytes, notes)

    def build_loop(self, resources: Resources, device: torch.device) -> ReplayLoop:
        source, settings = resources.source, self.update_settings
        agent = self.build_agent(source.spaces, device)
        working = self._batch_bytes(agent.network, source.spaces)
        machine.require_memory("batch", working, machine.free_bytes(device), f"{self.section}.batch_size")
        replay = self.build_replay(source, device)
        return ReplayLoop(
            self.build_groups(source, resources.cores),
            agent,
            replay,
            importance_exponent=self.schedule(self.replay.importance_exponent),
            warmup_steps=settings.warmup_steps,
            update_every_steps=settings.update_every_steps,
            rng=self.own_generator(Stream.ACTING),
            graphs=self.machine.graphs and self.obeys_capture,
        )

    def build_replay(self, source: EnvSource, device: torch.device) -> Replay:
        spaces, stack, capacity, n_step = source.spaces, source.stack, self.replay.capacity, self.update_settings.n_step
        if capacity < (smallest := Replay.smallest_capacity(self.num_envs, stack, n_step)):
            raise UserError(
                f"replay.capacity must be at least {smallest * self.ranks}, with this num_envs and "
                f"{self.section}.n_step."
            )
        where = place_replay(self._replay_bytes(source), device, self.machine.replay)
        return Replay(
            capacity,
            spaces.frame_shape(stack),
            spaces.dtype,
            spaces.num_actions,
            action_shape=spaces.actions.shape,
            action_dtype=spaces.actions.stored_dtype,
            num_envs=self.num_envs,
            stack=stack,
            n_step=n_step,
            gamma=self.gamma,
            clip_rewards=self.clip_rewards,
            priorities=Priorities(capacity, self.replay.priority_exponent) if self.replay.prioritised else None,
            device=where,
            rng=self.own_generator(Stream.SAMPLING),
        )

    def with_lanes(self, lanes: int) -> Self:
        replay = self.replay.model_copy(update={"capacity": self.replay.capacity * lanes})
        return super().with_lanes(lanes).model_copy(update={"replay": replay})

    @classmethod
    def settings_for_batch(cls, recipe: Settings, size: int) -> Settings:
        capacity = max(read_count("replay.capacity", recipe.get("replay.capacity", 0)), _FEWEST_ROWS * size)
        return super().settings_for_batch(recipe, size) | {"replay.capacity": capacity}

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        return super().resolve(shared_out(settings, given, f"{cls.section}.batch_size"), source, given)

    def share_of(self, rank: int) -> Self:
        settings = self.update_settings
        batch = settings.model_copy(update={"batch_size": settings.batch_size // self.ranks})
        replay = self.replay.model_copy(update={"capacity": self.replay.capacity // self.ranks})
        return super().share_of(rank).model_copy(update={self.section: batch, "replay": replay})

    def host_bytes(self, source: EnvSource) -> int:
        # Whether a replay fits on the GPU shows only when the run starts. If it does not, it goes to the host.
        surely_on_gpu = self.device_type == "cuda" and self.machine.replay == "device"
        return super().host_bytes(source) + (0 if surely_on_gpu else self._replay_bytes(source))

    def learning_bytes(self, network: nets.PolicyNetwork, spaces: Spaces) -> int:
        return super().learning_bytes(network, spaces) + self._batch_bytes(network, spaces)

    def _batch_bytes(self, network: nets.PolicyNetwork, spaces: Spaces) -> int:
        return self.update_settings.batch_size * activation_bytes(network, spaces.shape, spaces.dtype)

    def _replay_bytes(self, source: EnvSource) -> int:
        spaces, actions = source.spaces, source.spaces.actions
        step_bytes = Replay.bytes_per_step(
            spaces.frame_shape(source.stack), spaces.dtype, spaces.num_actions, actions.shape, actions.stored_dtype
        )
        return self.replay.capacity * step_bytes

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        yield from super().idle_rules(spaces)
        exponents = "replay.priority_exponent replay.importance_exponent"
        yield not self.replay.prioritised, exponents, "without replay.prioritised"


def place_replay(needed_bytes: int, device: torch.device, wanted: str) -> torch.device:
    """On the GPU if it fits, else in host memory. An Apple GPU shares the host's, so nothing is gained there."""
    if device.type == "cuda" and wanted != "host":
        free = machine.free_bytes(device)
        if needed_bytes <= free or wanted == "device":
            machine.require_memory("replay", needed_bytes, free, "replay.capacity")
            return device
    machine.require_memory("replay", needed_bytes, machine.free_host_bytes(), "replay.capacity")
    return torch.device("cpu")


def note_on_placement(wanted: str, replay: Replay, device: torch.device) -> tuple[str, ...]:
    if device.type != "cuda" or replay.device.type == "cuda" or wanted == "host":
        return ()
    fitting = machine.free_bytes(device) // replay.row_bytes // 1000 * 1000
    advice = f" A new run with {assignment('replay.capacity', fitting)} would fit." if fitting > 0 else ""
    return (
        f"The replay's {replay.capacity * replay.row_bytes / 1e9:.1f} GB do not fit on the GPU, so it is in host "
        f"memory and training is slower.{advice}",
    )
