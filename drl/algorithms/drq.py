"""DrQ(ε) (Kostrikov et al., 2021; Agarwal et al., 2021): DQN on images that are shifted and dimmed at random."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from drl.agents import DQN
from drl.algorithms.dqn import DQNAlgorithm
from drl.config.types import Count, Level, Section
from drl.core.errors import UserError
from drl.core.records import Array, Transitions
from drl.envs import Spaces
from drl.memory import Replay


class DrQ(DQN):
    """With `spaces` of several parts, each image has a shift and a gain of its own, and the other parts stay."""

    def __init__(
        self,
        *arguments: Any,
        shift_pixels: int = 4,
        intensity: float = 0.05,
        spaces: Spaces | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._shift_pixels, self._intensity = shift_pixels, intensity
        self._packing, self._image_count = (spaces.packing, len(spaces.images)) if spaces else (None, 1)

    def draw_for_update(self, replay: Replay, starts: Array, rng: np.random.Generator) -> dict[str, Array]:
        count = (2, self._image_count, len(starts))  # observations, and then next observations
        return super().draw_for_update(replay, starts, rng) | {
            "corners": rng.integers(2 * self._shift_pixels + 1, size=(*count, 2)),
            "gains": 1 + self._intensity * rng.standard_normal(count, np.float32).clip(-2, 2),
        }

    def update(self, batch: Transitions[Tensor], *arguments: Any, **drawn: Any) -> Tensor | None:
        corners, gains = drawn.pop("corners"), drawn.pop("gains")
        now = self._augmented(batch.observation, corners[0], gains[0])
        later = self._augmented(batch.next_observation, corners[1], gains[1])
        return super().update(batch._replace(observation=now, next_observation=later), *arguments, **drawn)

    def _augmented(self, observations: Tensor, corners: Tensor, gains: Tensor) -> Tensor:
        if self._packing is None:
            return augment(observations, corners[0], gains[0], self._shift_pixels)
        rows = observations.clone()
        for number, images in enumerate(self._packing.views(rows)[-self._image_count :]):
            images.copy_(augment(images, corners[number], gains[number], self._shift_pixels))
        return rows


def augment(images: Tensor, corners: Tensor, gains: Tensor, padding: int) -> Tensor:
    """Pads each [channel, height, width] image with its edge, crops it from its corner, and applies its gain."""
    count, _, height, width = images.shape
    crops = functional.pad(images, [padding] * 4, "replicate").unfold(2, height, 1).unfold(3, width, 1)
    chosen = crops[torch.arange(count, device=images.device), :, corners[:, 0], corners[:, 1]]
    scaled = chosen.float().mul_(gains.view(-1, 1, 1, 1))
    if images.is_floating_point():
        return scaled
    # Networks are promised bytes. A CPU converts floats to them several times faster by way of int16.
    return scaled.add_(0.5).clamp_(0, 255).to(torch.int16).to(images.dtype)


class DrQSettings(Section):
    shift_pixels: Annotated[Count, Field(le=64)] = 4
    intensity: Annotated[Level, Field(lt=0.5)] = 0.05


class DrQAlgorithm(DQNAlgorithm):
    base_recipe = "drq"
    drq: DrQSettings = DrQSettings()

    def build_agent(self, spaces: Spaces, device: torch.device) -> DrQ:
        if not spaces.images:
            raise UserError(f"drq shifts images, and this environment has {spaces}. Use dqn.")
        return DrQ(**self.agent_arguments(spaces, device), spaces=spaces, **self.drq.model_dump())
