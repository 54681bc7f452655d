"""A trained agent on its own, and the file that holds it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from drl.core.errors import UserError
from drl.core.records import Array
from drl.envs import Spaces
from drl.ops.masks import masked
from drl.run.assembly import build_network
from drl.run.config import Config
from drl.run.folder import RunFolder
from drl.run.machine import choose_device
from drl.run.settings import validate
from drl.run.storage import read_tree, write_tree


@dataclass(eq=False)
class Policy:
    """Takes one observation as the environment gives it, and optionally its `info["action_mask"]`."""

    network: nn.Module
    spaces: Spaces
    config: Config
    steps: int  # of training behind it
    score: float | None = None  # of an evaluation of these very weights

    def __post_init__(self) -> None:
        self.device = next(self.network.parameters()).device

    def __repr__(self) -> str:
        return f"Policy({self.config.recipe} on {self.config.env}, after {self.steps:,} steps)"

    def act(self, observation: Any, mask: Any = None) -> int:
        """The best legal action."""
        return int(self.q_values(observation, mask).argmax()) + self.spaces.first_action

    def value(self, observation: Any, mask: Any = None) -> float:
        """The best legal action's value, in the learner's reward units: on Atari, clipped rewards."""
        return float(self.q_values(observation, mask).max())

    def q_values(self, observation: Any, mask: Any = None) -> Array:
        """A value for each action. Those that `mask` forbids get float32's lowest number."""
        encoded = np.array([self.spaces.encode(observation)])
        return self.batch_q_values(encoded, None if mask is None else self.spaces.read_mask(mask)[None])[0]

    def batch_q_values(self, encoded: Array, masks: Array | None) -> Array:
        """The same for a batch of observations from `spaces.encode`."""
        with torch.inference_mode():
            values: Tensor = self.network(torch.from_numpy(encoded).to(self.device))
            if masks is not None:
                values = masked(values, torch.from_numpy(masks).to(self.device))
            return values.cpu().numpy()

    def save(self, path: str | os.PathLike[str]) -> None:
        contents = {
            "network": self.network.state_dict(),
            "spaces": self.spaces.to_json(),
            "config": self.config.model_dump(),
            "steps": self.steps,
            "score": self.score,
        }
        write_tree(Path(path), "policy", contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        folder = RunFolder(path)
        file = folder.policy if folder.path.is_dir() else folder.path
        if not file.is_file():
            raise UserError(f"There is no policy at {file}. Give a run's folder, or a .safetensors file.")
        contents = read_tree(file, "policy")
        config, spaces = validate(contents["config"]), Spaces.from_json(contents["spaces"])
        network = build_network(config, spaces)
        network.load_state_dict(contents["network"])
        network.to(choose_device(device, spaces)).eval()
        return cls(network, spaces, config, contents["steps"], contents["score"])
