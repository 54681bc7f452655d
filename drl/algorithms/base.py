"""What the rest of drl knows of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import torch
from pydantic import model_validator

from drl.algorithms.fitting import Fit, fit_weights
from drl.algorithms.starting_point import StartingPoint
from drl.config import sections
from drl.config.overrides import Settings, merge
from drl.config.plugins import part_names
from drl.config.schema import Config, dotted
from drl.config.types import capped, levels
from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, Spaces
from drl.envs.actions import JointActions, MultiActions
from drl.envs.vector import MAX_ENVS
from drl.loops import Loop
from drl.nets import PolicyNetwork
from drl.runtime import machine
from drl.runtime.generators import seeded_globals

# Each rule has: whether some settings have no effect, their keys with spaces between, and the reason.
IdleRules: TypeAlias = Iterator[tuple[bool, str, str]]

PROCESS_BYTES = 500_000_000  # Python with PyTorch, and what saving holds for a moment
_MOST_COMBINATIONS = 1024  # each needs its own experience, and a byte in each row of a replay
_MOST_EPSILON_ON_A_NEW_TASK = 0.1  # for a loaded policy, which more random actions would hide


@dataclass(frozen=True)
class Resources:
    """What `Algorithm.build_trainer` gets.

    Attributes:
        source: Makes the environments. It has their `spaces`, and `source.vector(count)` makes a batch of them.
        cores: The CPU cores that the run may use.
        follow: The `act` of the algorithm's `policy_to_follow`, if it has one.
    """

    source: EnvSource
    cores: int = 1
    follow: Callable[[Any, Any], Any] | None = None


@dataclass
class Trainer:
    """What `Algorithm.build_trainer` returns: an algorithm's parts, ready to run.

    Attributes:
        loop: The `Loop`.
        network: A function that gives the policy's network, with the weights as they are now.
        device: The `torch.device` that trains.
        torch_threads: How many threads PyTorch may use.
        checkpoint_bytes: A generous estimate of a checkpoint's size.
        notes: Sentences for the user, as the run starts.
    """

    loop: Loop
    network: Callable[[], PolicyNetwork]
    device: torch.device
    torch_threads: int = 1
    checkpoint_bytes: int = 0
    notes: tuple[str, ...] = ()


class Algorithm(Config, ABC):
    """An algorithm with the settings of one run. Its fields are the settings, and are checked by pydantic.

    A subclass adds fields for its own settings. Give the class itself to `drl.train`, with the settings as keywords.
    It may set these class attributes:

    Attributes:
        base_recipe: The built-in recipe that supplies the settings that the user leaves out.
        defaults: Changes to that recipe, such as `{"dqn": {"n_step": 3}}`.
        capturable: Whether a user's algorithm obeys the rules of capture.
        can_sample: Whether its network has `sample_actions`.
        can_remember: Whether it takes `model.recurrent`.
        network_settings: Its own settings that shape its network, such as `("mine.width",)`. With `init_from`, they
            come from the file unless the user gives them.
        learns_to_act: False if it only learns the values of a given policy.
        spans_ranks: Whether one run can be shared out between the processes that torchrun starts.
        one_value_per_action: Whether it takes an action of several parts as one choice among their combinations.
    """

    base_recipe: ClassVar[str | None] = None
    defaults: ClassVar[Settings] = {}
    capturable: ClassVar[bool] = False
    can_sample: ClassVar[bool] = False
    can_remember: ClassVar[bool] = False
    learns_to_act: ClassVar[bool] = True
    one_value_per_action: ClassVar[bool] = False
    spans_ranks: ClassVar[bool] = False
    network_settings: ClassVar[tuple[str, ...]] = ()

    _loaded: Fit | None = None
    _rank: int = 0

    @abstractmethod
    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> PolicyNetwork:
        """Returns an untrained `PolicyNetwork` on the CPU.

        Args:
            spaces: The environment's `Spaces`.
            bfloat16: Whether the network's convolutions should train in that precision.
        """

    @abstractmethod
    def build_trainer(self, resources: Resources) -> Trainer:
        """Builds the agent, its memory, its environments and their loop from `resources`. Returns a `Trainer`."""

    @property
    def convolves(self) -> bool:
        """Whether `network` names a built-in CNN."""
        return self.network in ("cnn", "impala")

    @property
    def builds_with_own_code(self) -> bool:
        """Whether a user's code makes the network, which may then not build on the meta device."""
        return bool(part_names(self.model_dump(include={"algorithm", "network"})))

    def torch_threads(self, cores: int, device: torch.device, network: torch.nn.Module, spaces: Spaces) -> int:
        """How many of the `cores` the network gains from. A user's network for images is taken for a CNN."""
        is_cnn = self.convolves or (bool(spaces.images) and self.builds_with_own_code)
        return machine.torch_threads(cores, device, network, is_cnn)

    def read_spaces(self, spaces: Spaces) -> Spaces:
        """An environment's spaces, as the section `features` says to read them."""
        if self.one_value_per_action and isinstance(spaces.actions, MultiActions):
            spaces = spaces.with_actions(JointActions(spaces.actions))
        return spaces.read_as({"first": False, "last": True}.get(self.features.channels), self.features.flatten)

    def initial_network(self, spaces: Spaces, bfloat16: bool = False) -> PolicyNetwork:
        """`build_network(spaces, bfloat16)`, with weights that depend only on the seed, or come from `init_from`."""
        # Layers draw from the global generators, which are the caller's. On one thread, no rounding depends on the CPU.
        with seeded_globals(generator(self.seed, Stream.INITIALISATION, 1)), machine.torch_settings(1, tf32=False):
            torch.default_generator.manual_seed(int(generator(self.seed, Stream.INITIALISATION).integers(2**63)))
            network = self.build_network(spaces, bfloat16).float()
        if self.loaded:
            self.loaded.load_into(network)
        return network

    def blank_network(self, spaces: Spaces) -> PolicyNetwork:
        """A network whose weights are about to be loaded."""
        return self.initial_network(spaces)

    def fit(self, start: StartingPoint, spaces: Spaces) -> Fit:
        """What this algorithm's network can take from a saved policy. If that is nothing, it raises `UserError`."""

        def outline(spaces: Spaces) -> PolicyNetwork:
            with nullcontext() if self.builds_with_own_code else torch.device("meta"):
                return self.blank_network(spaces)

        return fit_weights(start, self.model_dump(), spaces, outline)

    def starting_with(self, fit: Fit | None) -> Self:
        """A copy whose `initial_network` has those weights, and so has every target network that is made from it."""
        other = self.model_copy()
        other._loaded = fit
        return other

    @property
    def loaded(self) -> Fit | None:
        """What `init_from` gives, while the trainer of a run that has taken no step is built."""
        return self._loaded

    def share_of(self, rank: int) -> Self:
        """The settings that one rank builds its trainer from. Sizes are its own, and steps are those of all ranks."""
        share = self.model_copy(update={"num_envs": self.num_envs // self.ranks})
        share._rank = rank
        return share

    def own_generator(self, stream: Stream, index: int = 0) -> np.random.Generator:
        """A generator that no other rank of the run has."""
        return generator(self.seed + self._rank * 2**128, stream, index)

    @classmethod
    def inherited_settings(cls, start: StartingPoint, source: EnvSource, recipe: Settings, given: Settings) -> Settings:
        """Those of a starting point's settings that replace the recipe's. All three have dotted keys."""
        then, now = start.spaces, source.spaces
        if (alike := now.read_as(flatten=then.flatten)).shape == then.shape:
            now = alike
        keys, inherited = [*cls.network_settings], {}
        if (then.kind, bool(then.images)) == (now.kind, bool(now.images)):
            keys += ["network", "features.codes"]
        if (then.kind, then.observation.shape, then.dtype) == (now.kind, now.observation.shape, now.dtype):
            keys += [f"features.{key}" for key in sections.Features.model_fields if key != "channels"]
            if then.channels_last != now.channels_last:
                inherited["features.channels"] = "last" if then.channels_last else "first"
        return inherited | start.settings_under(*keys)

    @classmethod
    def settings_for_batch(cls, recipe: Settings, size: int) -> Settings:
        """Changes to the recipe for a vector environment of that size. Both have dotted keys."""
        return {"num_envs": size}

    def with_lanes(self, lanes: int) -> Self:
        """A copy to build a trainer from, for environments that each fill several of a batch's rows in turn."""
        return self

    def settings_for_loaded_policy(self, same_task: bool) -> Settings:
        """Changes to the recipe, with dotted keys, so that a trained policy acts from the first step."""
        changes = {}
        for name, section in self:
            if isinstance(section, sections.EpsilonGreedy):
                last = levels("epsilon", section.epsilon)[-1]
                most = last if same_task else max(last, _MOST_EPSILON_ON_A_NEW_TASK)
                changes[f"{name}.epsilon"] = capped(section.epsilon, most)
        return changes

    @classmethod
    def resolve(cls, settings: Settings, source: EnvSource, given: Settings) -> Settings:
        """The settings, with what `auto` and the missing ones mean for this environment. The user chose the `given`."""
        is_auto = isinstance(features := settings["features"], dict) and features["kind"] == "auto"
        return merge(settings, {"features": {"kind": "raw"}}) if is_auto else settings

    def idle_rules(self, spaces: Spaces) -> IdleRules:
        """Settings that are valid, but have no effect beside the others. A recipe may hold them, and a user may not."""
        yield self.goal.score == np.inf, "goal.every_steps", "without a goal.score"
        yield not self.eval.episodes, "eval_env", "with eval.episodes=0"

    def host_bytes(self, source: EnvSource) -> int:
        """A generous estimate of the run's host memory, for a sweep to reserve. A user's environment is left out."""
        return PROCESS_BYTES

    @property
    def policy_to_follow(self) -> str | None:
        """The file of a policy that acts in place of this algorithm's network."""
        return None

    @property
    def shares_frames(self) -> bool:
        """Whether it takes a wrapped Atari game's frames one at a time, and stacks them itself."""
        return False

    def verdict(self, network: PolicyNetwork, source: EnvSource, score: float | None) -> str | None:
        """What to tell the user about a finished run, whose last evaluation gave `score`."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _is_for_a_run(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and not settings.keys() & {"recipe", "protocol"}:
            raise ValueError(f"pass the class, and then its settings: drl.train({cls.__name__}, env=..., KEY=VALUE)")
        if sections.asks_for_memory(settings) and not cls.can_remember:
            raise ValueError(
                f"model.recurrent is for ppo, a2c and pqn, and not {settings.get('algorithm', 'dqn')}. Use one of "
                "those, or give this agent its last few observations with gymnasium.wrappers.FrameStackObservation"
            )
        return settings

    @model_validator(mode="after")
    def _shared_settings_apply(self) -> Self:
        if self.ranks > 1 and not self.spans_ranks:
            raise ValueError(f"{self.algorithm} starts from one process. Run it without torchrun")
        if self.eval.sample and not self.can_sample:
            raise ValueError("eval.sample is for policy gradients and sac. Q agents have eval.epsilon")
        if self.life_loss_ends_episode and self.protocol == "none":
            raise ValueError("life_loss_ends_episode is for deep agents on Atari")
        return self


def require_fitting_batch(config: Algorithm, source: EnvSource) -> None:
    if not (size := source.batch_size):
        if config.num_envs > MAX_ENVS:
            raise UserError(f"num_envs can be {MAX_ENVS:,} at most, unless env gives a vector environment.")
    elif config.num_envs != size * config.ranks:
        has = f"{size} on each of {config.ranks} ranks" if config.ranks > 1 else size
        raise UserError(f"num_envs is {config.num_envs}, but the vector environment has {has}, and its size counts.")
    elif config.machine.env_processes or dotted(config.model_dump(include={"envs"})).get("envs.groups", 1) > 1:
        raise UserError(
            "A vector environment steps as a whole, so machine.env_processes and envs.groups cannot divide it. "
            "For processes, make it an AsyncVectorEnv."
        )


def require_discrete_actions(settings: Settings, source: EnvSource) -> None:
    """For an algorithm that has `one_value_per_action`."""
    actions, recipe = source.spaces.actions, settings["recipe"]
    if not actions.takes_masks:
        raise UserError(
            f"{recipe} needs a Discrete action space, and {source.name} has "
            f"{actions.space}. These take continuous actions: sac, td3, ppo, a2c, a3c and reinforce."
        )
    if isinstance(actions, MultiActions) and actions.combinations > _MOST_COMBINATIONS:
        count = f"{actions.combinations:,}" if actions.combinations < 10**15 else "more than 10^15"
        raise UserError(
            f"{recipe} learns a value for each combination of an action's parts, and takes {_MOST_COMBINATIONS:,} at "
            f"most. {source.name} has {actions.space}, with {count}. Use ppo, which chooses each part on its own."
        )
