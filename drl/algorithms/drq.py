"""DrQ(ε) (Kostrikov et al., 2021; Agarwal et al., 2021): DQN on images that are shifted and dimmed at random."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from drl.agents import DQN
from drl.algorithms.dqn import DQNAlgorithm
from drl.config.types import Count, Level, Section
from drl.core.errors import UserError
from drl.core.records import Array, Transitions
from drl.envs import Spaces
from drl.memory import Replay


class DrQ(DQN):
    def __init__(self, *arguments: Any, shift_pixels: int = 4, intensity: float = 0.05, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._shift_pixels, self._intensity = shift_pixels, intensity

    def draw_for_update(self, replay: Replay, starts: Array, rng: np.random.Generator) -> dict[str, Array]:
        count = (2, len(starts))  # observations, and then next observations
        return super().draw_for_update(replay, starts, rng) | {
            "shifts": rng.integers(-self._shift_pixels, self._shift_pixels + 1, (*count, 2)),
            "gains": 1 + self._intensity * rng.standard_normal(count, np.float32).clip(-2, 2),
        }

    def update(self, batch: Transitions[Tensor], *arguments: Any, **drawn: Any) -> Tensor | None:
        shifts, gains = drawn.pop("shifts"), drawn.pop("gains")
        now, later = (
            augment(batch.observation, shifts[0], gains[0]),
            augment(batch.next_observation, shifts[1], gains[1]),
        )
        return super().update(batch._replace(observation=now, next_observation=later), *arguments, **drawn)


def augment(images: Tensor, shifts: Tensor, gains: Tensor) -> Tensor:
    """Moves each [channel, height, width] image by its two `shifts`, repeating its edge, and applies its gain."""
    for axis, shape in ((2, (-1, 1, images.shape[2], 1)), (3, (-1, 1, 1, images.shape[3]))):
        side = images.shape[axis]
        places = (torch.arange(side, device=images.device) + shifts[:, axis - 2, None]).clamp(0, side - 1)
        images = images.gather(axis, places.view(shape).expand_as(images))
    scaled = images * gains.view(-1, 1, 1, 1)
    # Networks are promised the type of number that they act on.
    return scaled if images.is_floating_point() else scaled.add_(0.5).clamp_(0, 255).to(images.dtype)


class DrQSettings(Section):
    shift_pixels: Annotated[Count, Field(le=64)] = 4
    intensity: Annotated[Level, Field(lt=0.5)] = 0.05


class DrQAlgorithm(DQNAlgorithm):
    base_recipe = "drq"
    drq: DrQSettings = DrQSettings()

    def build_agent(self, spaces: Spaces, device: torch.device) -> DrQ:
        if spaces.kind != "image":
            raise UserError(f"drq shifts images, and this environment has {spaces}. Use dqn.")
        return DrQ(**self.agent_arguments(spaces, device), **self.drq.model_dump())
