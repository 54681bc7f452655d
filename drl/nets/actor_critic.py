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
from drl.nets.recurrent import Memory, Recurrent
from drl.ops.distributions import Distribution


class ActorCriticNetwork(PolicyNetwork):
    """An encoder with two linear heads: the actor's distribution over actions, and the critic's value.

    Args:
        encoder: The actor's hidden layers.
        distribution: The action space's, from `spaces.actions.distribution()`.
        initial_std: Of continuous actions, whose bounds count as -1 and 1. It is learned, and alike in all states.
        critic: Without a critic, all values are 0.
        critic_encoder: The critic's hidden layers. By default the critic shares the actor's.
        recurrent: A `Recurrent` layer after the encoder.
        critic_recurrent: One of the same kind, which a `critic_encoder` then needs.
        observations: A `RunningMoments` that standardises the encoders' input.
        normalise_rewards: The critic works in units of a typical return. `predict` converts to the environment's.
        bias: Whether the heads have biases.
        bfloat16: Runs the encoders in bfloat16, but only while the network's own `training` flag is set.
    """

    def __init__(
        self,
        encoder: Encoder,
        distribution: Distribution,
        *,
        initial_std: float = 1.0,
        critic: bool = True,
        critic_encoder: Encoder | None = None,
        recurrent: Recurrent | None = None,
        critic_recurrent: Recurrent | None = None,
        observations: RunningMoments | None = None,
        normalise_rewards: bool = False,
        bias: bool = True,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.distribution, stds = distribution, distribution.num_stds
        self.state_size = sum(layer.state_size for layer in (recurrent, critic_recurrent) if layer)
        present = {"action": True, "value": critic, "probabilities": not stds, "state": self.state_size}
        self.output_names = tuple(name for name, is_given in present.items() if is_given)
        self.observations = observations
        self.reward_sums = RunningMoments() if normalise_rewards else None
        self.encoder, self.critic_encoder = encoder, critic_encoder
        self.recurrent, self.critic_recurrent = recurrent, critic_recurrent
        self.actor = Dense((recurrent or encoder).features, distribution.size, bias)
        self.critic = Dense((recurrent or critic_encoder or encoder).features, 1, bias) if critic else None
        self.log_std = nn.Parameter(torch.full((stds,), math.log(initial_std))) if stds else None
        self._bfloat16 = bfloat16
        for parameter in self.actor.parameters():
            parameter.detach().mul_(0.01)  # the first policy is close to uniform, whatever it sees

    def heads(
        self, observations: Tensor, mask: Tensor | None = None, memory: Memory | None = None
    ) -> tuple[Tensor, Tensor]:
        """The distribution's parameters, and the values in a column."""
        features = self._features(observations, memory)
        parameters = self._parameters_from(features[0], mask)
        return parameters, torch.zeros_like(parameters[:, :1]) if self.critic is None else self.critic(features[-1])

    def predict(
        self, observations: Tensor, mask: Tensor | None = None, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        parameters, values = self.heads(observations, mask, memory := Memory(state))
        outputs = {"action": self.distribution.mode(parameters)}
        if "value" in self.output_names:
            outputs["value"] = values[:, 0] * (1 if self.reward_sums is None else self.reward_sums.root_mean_square())
        if "probabilities" in self.output_names:
            outputs["probabilities"] = self.distribution.probabilities(parameters)
        return outputs if memory.state is None else outputs | {"state": memory.state}

    def best_actions(self, observations: Tensor, mask: Tensor | None = None, memory: Memory | None = None) -> Tensor:
        return self.distribution.mode(self._act(observations, mask, memory))

    def sample_actions(
        self,
        observations: Tensor,
        mask: Tensor | None,
        rngs: Sequence[np.random.Generator],
        memory: Memory | None = None,
    ) -> Array:
        rows = self._act(observations, mask, memory).numpy(force=True)
        if len(set(rngs)) == 1:
            return self.distribution.sample(rows, rngs[0])
        return np.concatenate([self.distribution.sample(row[None], rng) for row, rng in zip(rows, rngs, strict=True)])

    def _act(self, observations: Tensor, mask: Tensor | None, memory: Memory | None) -> Tensor:
        # A critic with a memory must see every step, or its later values would be wrong.
        return self._parameters_from(self._features(observations, memory, with_critic=self.state_size > 0)[0], mask)

    def _features(self, observations: Tensor, memory: Memory | None, with_critic: bool = True) -> Sequence[Tensor]:
        """The actor's, and then the critic's if it has its own."""
        if self.observations is not None:
            observations = self.observations(observations)
        bfloat16 = self._bfloat16 and self.training
        features = [encode(self.encoder, bfloat16, observations)]
        if with_critic and self.critic_encoder is not None:
            features.append(encode(self.critic_encoder, bfloat16, observations))
        if self.recurrent is None:
            return features
        return (memory or Memory()).through([self.recurrent, *filter(None, [self.critic_recurrent])], features)

    def _parameters_from(self, features: Tensor, mask: Tensor | None) -> Tensor:
        parameters = self.actor(features)
        if self.log_std is not None:
            parameters = torch.cat([parameters, self.log_std.expand_as(parameters)], 1)
        return parameters if mask is None else self.distribution.restrict(parameters, mask)

    def forward(self, observations: Tensor, mask: Tensor | None = None, memory: Memory | None = None) -> Tensor:
        """The parameters, with the value as one more column."""
        return torch.cat(self.heads(observations, mask, memory), 1)
