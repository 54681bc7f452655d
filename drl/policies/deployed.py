"""A policy as one module, from the environment's own observations to its own actions, for exporters to trace."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from drl.envs.actions import ContinuousActions
from drl.envs.spaces import MASK_KEY
from drl.policies.policy import Policy


def observation_parts(space: gym.Space[Any], name: str = "observation") -> Iterator[tuple[str, gym.Space[Any]]]:
    """The arrays of an observation, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from observation_parts(part, f"{name}.{key}")
    else:
        yield name, space


class Deployed(nn.Module):
    """Takes a batch of each part of the observation, and a mask if actions are discrete."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network, self._spaces, self._config = policy.network, policy.spaces, policy.config
        self.followed = Deployed(policy.followed) if policy.followed and not policy.is_random else None
        self.parts = dict(observation_parts(policy.spaces.observation))

    def forward(self, parts: list[Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        if mask is not None and self._spaces.observes_mask:
            mask = mask & (parts[list(self.parts).index(f"observation.{MASK_KEY}")] != 0)
        outputs = self.network.predict(self._encode(parts), mask)
        if self.followed:
            return {"action": self.followed(parts, mask)["action"], **outputs}
        return outputs | {"action": self._for_env(outputs["action"])} if "action" in outputs else outputs

    def _for_env(self, chosen: Tensor) -> Tensor:
        if not isinstance(actions := self._spaces.actions, ContinuousActions):
            return chosen + actions.first
        centre, radius, low, high = map(torch.tensor, (actions.centre, actions.radius, actions.low, actions.high))
        return torch.minimum(torch.maximum(centre + radius * chosen, low), high).reshape(-1, *actions.space.shape)

    def _encode(self, parts: list[Tensor]) -> Tensor:
        """`Spaces.encode`, in operators that a graph can hold."""
        space, shape = self._spaces.observation, (-1, *self._spaces.shape)
        if isinstance(space, spaces.Discrete):
            return (parts[0] - int(space.start)).reshape(shape)
        if not isinstance(space, spaces.Box):
            return torch.cat(list(map(_flatten, self.parts.values(), parts)), 1)
        array = parts[0].movedim(-1, -3) if self._spaces.channels_last else parts[0]
        # Our own convolutions would move bytes as words, which ONNX cannot say. A user's network gets what it knows.
        as_bytes = self._spaces.dtype == np.uint8 and ":" in self._config.network
        return array.reshape(shape).to(torch.uint8 if as_bytes else torch.float32)


def _flatten(space: gym.Space[Any], batch: Tensor) -> Tensor:
    rows = batch.reshape(batch.shape[0], -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows.float()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    columns = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate([start + np.arange(size) for start, size in zip(np.ravel(space.start), sizes, strict=True)])
    return (rows.long()[:, torch.tensor(columns)] == torch.tensor(values)).float()
