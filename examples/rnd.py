"""DQN with random network distillation (Burda et al., 2019): a complete algorithm that lives outside drl.

A predictor learns to copy a fixed random network. It is wrong on observations that it has seldom seen, so its error
is a bonus for going somewhere new. From this folder:

    drl train rnd:RND --env MountainCar-v0 --set rnd.bonus_weight=0.5
    drl export checkpoints/rnd-MountainCar-v0-0 --out rnd.onnx --import rnd
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

import drl
from drl.agents import DQN
from drl.agents.descent import descend
from drl.algorithms import DQNAlgorithm, Section
from drl.core.records import Transitions
from drl.envs import Spaces
from drl.nets import RunningMoments


class RNDSettings(Section):
    """Each field is a setting, such as `rnd.bonus_weight`."""

    bonus_weight: float = 1.0  # the bonus for an observation of average novelty, in the environment's units
    learning_rate: float = 1e-4
    width: int = 64


class RNDAgent(DQN):
    """Its attributes go into checkpoints, so it resumes exactly with no code for that."""

    def __init__(self, spaces: Spaces, settings: RNDSettings, **dqn_arguments: Any) -> None:
        super().__init__(**dqn_arguments)
        inputs, width = math.prod(spaces.shape), settings.width

        def network() -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width)).to(self.device)

        self.random_network, self.predictor = network().requires_grad_(False), network()
        self.predictor_optimizer = torch.optim.Adam(self.predictor.parameters(), settings.learning_rate)
        self.standardise = RunningMoments((inputs,)).to(self.device)
        self.bonus_weight = settings.bonus_weight

    def update(self, batch: Transitions[Tensor], *arguments: Any, **drawn: Any) -> Tensor | None:
        arrivals = batch.next_observation.flatten(1).float()
        self.standardise.observe(arrivals)
        inputs = self.standardise(arrivals)
        errors = (self.predictor(inputs) - self.random_network(inputs)).square().mean(1)

        # One step on the mean error. Unlike a bare optimizer.step(), this also serves a run under torchrun.
        descend(self.predictor_optimizer, lambda: (errors, torch.full_like(errors, 1 / len(errors))), measure=False)
        self.log("novelty", errors)  # the curve train/novelty

        bonus = self.bonus_weight * (errors / (errors.mean() + 1e-12)).detach()
        return super().update(batch._replace(reward=batch.reward + bonus), *arguments, **drawn)


class RND(DQNAlgorithm):
    """It starts from the recipe `dqn`, whichever environment it is given."""

    rnd: RNDSettings = RNDSettings()

    def build_agent(self, spaces: Spaces, device: torch.device) -> RNDAgent:
        return RNDAgent(spaces, self.rnd, **self.agent_arguments(spaces, device))


if __name__ == "__main__":
    print(drl.train(RND, env="MountainCar-v0"))
