"""Observations in; a distribution over actions, and a value, out."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from drl.core.records import Array
from drl.nets.encoders.basic import Encoder, encode
from drl.nets.layers import Dense
from drl.nets.moments import RunningMoments
from drl.nets.policy_network import PolicyNetwork
from drl.ops.distributions import Distribution


class ActorCriticNetwork(PolicyNetwork):
    """Two linear heads. The critic's is on `critic_encoder` if there is one, and shares the actor's otherwise.

    `distribution` is the action space's. A Gaussian's standard deviations are learned, and alike in all states.
    With `normalise_rewards` values are in units of `reward_scale(network)`. Without a `critic` they are all 0.
    `bfloat16` applies only while the network's own `training` flag is set: see `Modes`.
    """

    def __init__(
        self,
        encoder: Encoder,
        distribution: Distribution,
        *,
        initial_std: float = 1.0,
        critic: bool = True,
        critic_encoder: Encoder | None = None,
        observations: RunningMoments | None = None,
        normalise_rewards: bool = False,
        bias: bool = True,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.distribution, stds = distribution, distribution.num_stds
        self.output_names = ("action", *["value"] * critic, *["probabilities"] * (not stds))
        self.observations = observations
        self.reward_sums = RunningMoments() if normalise_rewards else None
        self.encoder, self.critic_encoder = encoder, critic_encoder
        self.actor = Dense(encoder.features, distribution.size, bias)
        self.critic = Dense((critic_encoder or encoder).features, 1, bias) if critic else None
        self.log_std = nn.Parameter(torch.full((stds,), math.log(initial_std))) if stds else None
        self._bfloat16 = bfloat16
        for parameter in self.actor.parameters():
            parameter.detach().mul_(0.01)  # the first policy is close to uniform, whatever it sees

    def heads(self, observations: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The distribution's parameters, and the values in a column."""
        observations, features, parameters = self._act(observations, mask)
        if self.critic is None:
            return parameters, torch.zeros_like(parameters[:, :1])
        if self.critic_encoder is not None:
            features = encode(self.critic_encoder, self._bfloat16 and self.training, observations)
        return parameters, self.critic(features)

    def predict(self, observations: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        parameters, values = self.heads(observations, mask)
        outputs = {"action": self.distribution.mode(parameters)}
        if "value" in self.output_names:
            outputs["value"] = values[:, 0] * (1 if self.reward_sums is None else self.reward_sums.root_mean_square())
        if "probabilities" in self.output_names:
            outputs["probabilities"] = self.distribution.probabilities(parameters)
        return outputs

    def best_actions(self, observations: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.distribution.mode(self._act(observations, mask)[-1])

    def sample_actions(self, observations: Tensor, mask: Tensor | None, rngs: Sequence[np.random.Generator]) -> Array:
        rows = self._act(observations, mask)[-1].numpy(force=True)
        if len(set(rngs)) == 1:
            return self.distribution.sample(rows, rngs[0])
        return np.concatenate([self.distribution.sample(row[None], rng) for row, rng in zip(rows, rngs, strict=True)])

    def _act(self, observations: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if self.observations is not None:
            observations = self.observations(observations)
        features = encode(self.encoder, self._bfloat16 and self.training, observations)
        parameters = self.actor(features)
        if self.log_std is not None:
            parameters = torch.cat([parameters, self.log_std.expand_as(parameters)], 1)
        return observations, features, parameters if mask is None else self.distribution.restrict(parameters, mask)

    def forward(self, observations: Tensor, mask: Tensor | None = None) -> Tensor:
        """The parameters, with the value as one more column."""
        return torch.cat(self.heads(observations, mask), 1)
