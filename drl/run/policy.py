"""A trained agent on its own, and the file that holds it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from drl.core.errors import UserError
from drl.core.records import Array, State
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, Spaces
from drl.envs.gym import all_finite
from drl.envs.spaces import MASK_KEY
from drl.nets import ActorCriticNetwork
from drl.nets.moments import reward_scale
from drl.ops.masks import epsilon_greedy
from drl.run.config import Config, DeepConfig
from drl.run.folder import RunFolder
from drl.run.machine import choose_device
from drl.run.networks import build_network
from drl.run.settings import validate
from drl.run.storage import read_tree, write_tree
from drl.run.user_parts import parts_of


@dataclass(eq=False, repr=False)
class Policy:
    """Takes one observation as the environment gives it, and optionally its `info["action_mask"]`.

    A mask that is part of a Dict observation is read from there.

    A prediction run's network gives v alone. It acts as the policy that it `followed`, or else at random.
    """

    network: nn.Module
    spaces: Spaces
    config: Config
    steps: int  # of training behind it
    score: float | None = None  # of an evaluation of these very weights
    followed: "Policy | None" = None

    def __post_init__(self) -> None:
        self.device = next(self.network.parameters()).device
        self._rng = generator(self.config.seed, Stream.ACTING)

    def __repr__(self) -> str:
        return f"Policy({self.config.recipe} on {self.config.env}, after {self.steps:,} steps)"

    @property
    def is_random(self) -> bool:
        return self.config.predicts and (self.followed is None or self.followed.is_random)

    def act(self, observation: Any, mask: Any = None, *, sample: bool = False) -> Any:
        """The best legal action, as the environment takes it. With `sample`, an actor-critic draws one instead."""
        encoded, masks = self._batch_of_one(observation), self._masks_for_one(observation, mask)
        actions = self.actions(encoded, masks, [self._rng] if sample else None)
        if self.is_random:
            legal = self.spaces.read_mask(None)[None] if masks is None else masks
            actions = epsilon_greedy(actions, legal, 1.0, self._rng)
        return self.spaces.actions.for_env(actions)[0]

    def value(self, observation: Any, mask: Any = None) -> float:
        """V, or the best legal action's value. It is in the learner's reward units: on Atari, clipped rewards."""
        if self.has_q_values:
            return float(self.q_values(observation, mask).max())
        value = float(self.outputs(self._batch_of_one(observation))[0, -1])
        if not isinstance(self.network, ActorCriticNetwork):
            return value
        if self.network.critic is None:
            raise UserError("This policy was trained without a baseline, so it has no values.")
        return value * reward_scale(self.network)

    @property
    def has_q_values(self) -> bool:
        return not self.config.predicts and not isinstance(self.network, ActorCriticNetwork)

    def q_values(self, observation: Any, mask: Any = None) -> Array:
        """A value for each action. Those that `mask` forbids get float32's lowest number."""
        if not self.has_q_values:
            raise UserError(f"{self.config.algorithm} learns v, not Q. Use policy.value.")
        return self._outputs_for_one(observation, mask)

    def probabilities(self, observation: Any, mask: Any = None) -> Array:
        """An actor-critic's chance of taking each discrete action."""
        if not isinstance(self.network, ActorCriticNetwork) or self.spaces.continuous:
            raise UserError("Only policy gradients with discrete actions have probabilities.")
        return torch.from_numpy(self._outputs_for_one(observation, mask)[:-1]).softmax(0).numpy()

    def actions(self, encoded: Array, masks: Array | None, rngs: Sequence[np.random.Generator] | None = None) -> Array:
        """For a batch of observations from `spaces.encode`: the best, or with a generator for each, drawn."""
        if rngs is not None and not isinstance(self.network, ActorCriticNetwork):
            raise UserError(f"Only policy gradients can sample their actions, and this is {self.config.algorithm}.")
        if self.is_random:
            return np.zeros(len(encoded), np.int64)  # callers always explore instead
        if self.followed:
            return self.followed.actions(encoded, masks)
        if not isinstance(self.network, ActorCriticNetwork):
            return self.outputs(encoded, masks).argmax(1)
        distribution, parameters = self.network.distribution, self._call(self.network.policy, encoded, masks)
        if rngs is None:
            return distribution.mode(parameters)
        return np.concatenate([distribution.sample(row[None], rng) for row, rng in zip(parameters, rngs, strict=True)])

    def outputs(self, encoded: Array, masks: Array | None = None) -> Array:
        return self._call(self.network, encoded, masks)

    def _call(self, function: Callable[..., torch.Tensor], encoded: Array, masks: Array | None) -> Array:
        with torch.inference_mode():
            mask = None if masks is None else torch.from_numpy(masks).to(self.device)
            return function(torch.from_numpy(encoded).to(self.device), mask).cpu().numpy()

    def _outputs_for_one(self, observation: Any, mask: Any) -> Array:
        return self.outputs(self._batch_of_one(observation), self._masks_for_one(observation, mask))[0]

    def _masks_for_one(self, observation: Any, mask: Any) -> Array | None:
        if mask is None and self.spaces.observes_mask and np.any(observation[MASK_KEY]):  # a final state may allow none
            mask = observation[MASK_KEY]
        return None if mask is None else self.spaces.read_mask(mask)[None]

    def _batch_of_one(self, observation: Any) -> Array:
        if isinstance(observation, torch.Tensor):  # it may be on a GPU, or need gradients
            observation = observation.numpy(force=True)
        batch = self.spaces.encode(observation)[None].copy()
        if not all_finite(batch):
            raise UserError("The observation has a NaN or an infinity in it.")
        return batch

    def require_fit(self, source: EnvSource) -> None:
        if not self.spaces.matches(source.spaces):
            raise UserError(f"The policy is for {self.spaces}, but {source.name} has {source.spaces}.")

    def to_tree(self) -> State:
        return {
            "network": self.network.state_dict(),
            "spaces": self.spaces.to_json(),
            "config": self.config.model_dump(),
            "steps": self.steps,
            "score": self.score,
            "followed": self.followed and self.followed.to_tree(),
        }

    @classmethod
    def from_tree(cls, tree: State, device: str = "cpu") -> Self:
        config, spaces = validate(tree["config"]), Spaces.from_json(tree["spaces"])
        network = build_network(_cheaply_initialised(config), spaces)
        try:
            network.load_state_dict(tree["network"])
        except RuntimeError as error:
            reason = " ".join(str(error).splitlines()[1:2]).strip()
            raise UserError(f"The saved weights do not fit {config.network} as it is now. {reason}") from error
        network.to(choose_device(device, spaces)).eval()
        followed = tree["followed"] and cls.from_tree(tree["followed"], device)
        return cls(network, spaces, config, tree["steps"], tree["score"], followed)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_tree(Path(path), "policy", self.to_tree())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        folder = RunFolder(path)
        file = folder.policy if folder.path.is_dir() else folder.path
        if not file.is_file():
            raise UserError(f"There is no policy at {file}. Give a run's folder, or a .safetensors file.")
        with parts_of(file.parent):
            return cls.from_tree(read_tree(file, "policy"), device)


def _cheaply_initialised(config: Config) -> Config:
    """For weights that are about to be replaced. Making them orthogonal would take most of the time to load."""
    if not isinstance(config, DeepConfig):
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"init": "torch"})})
