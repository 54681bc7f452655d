"""A trained agent on its own, and the file that holds it."""

import os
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
from drl.ops.masks import epsilon_greedy, masked
from drl.run.config import Config
from drl.run.folder import RunFolder
from drl.run.machine import choose_device
from drl.run.networks import build_network
from drl.run.settings import validate
from drl.run.storage import read_tree, write_tree


@dataclass(eq=False, repr=False)
class Policy:
    """Takes one observation as the environment gives it, and optionally its `info["action_mask"]`.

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

    def act(self, observation: Any, mask: Any = None) -> int:
        """The best legal action."""
        masks = self.spaces.read_mask(mask)[None] if mask is not None or self.is_random else None
        actions = self.greedy_actions(self._batch_of_one(observation), masks)
        if masks is not None and self.is_random:
            actions = epsilon_greedy(actions, masks, 1.0, self._rng)
        return int(actions[0]) + self.spaces.first_action

    def value(self, observation: Any, mask: Any = None) -> float:
        """v, or the best legal action's value. It is in the learner's reward units: on Atari, clipped rewards."""
        if self.config.predicts:
            return float(self.outputs(self._batch_of_one(observation))[0, 0])
        return float(self.q_values(observation, mask).max())

    def q_values(self, observation: Any, mask: Any = None) -> Array:
        """A value for each action. Those that `mask` forbids get float32's lowest number."""
        if self.config.predicts:
            raise UserError(f"{self.config.algorithm} learns v, not Q. Use policy.value.")
        masks = None if mask is None else self.spaces.read_mask(mask)[None]
        return self.outputs(self._batch_of_one(observation), masks)[0]

    def greedy_actions(self, encoded: Array, masks: Array | None) -> Array:
        """For a batch of observations from `spaces.encode`, and counted from 0."""
        if self.is_random:
            return np.zeros(len(encoded), np.int64)  # callers always explore instead
        if self.followed:
            return self.followed.greedy_actions(encoded, masks)
        return self.outputs(encoded, masks).argmax(1)

    def outputs(self, encoded: Array, masks: Array | None = None) -> Array:
        with torch.inference_mode():
            values = self.network(torch.from_numpy(encoded).to(self.device))
            if masks is not None:
                values = masked(values, torch.from_numpy(masks).to(self.device))
            return values.cpu().numpy()

    def _batch_of_one(self, observation: Any) -> Array:
        return np.array([self.spaces.encode(observation)])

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
        network = build_network(config, spaces)
        network.load_state_dict(tree["network"])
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
        return cls.from_tree(read_tree(file, "policy"), device)
