"""Observations in, a value for each action out."""

import torch
from torch import Tensor

from drl.nets.encoders.basic import Encoder, encode
from drl.nets.layers import Dense
from drl.nets.moments import RunningMoments
from drl.nets.policy_network import PolicyNetwork
from drl.nets.q_heads import CategoricalHead, HistogramHead, ImplicitHead, ScalarHead
from drl.nets.recurrent import Memory, Recurrent
from drl.ops.distributional import atom_shares
from drl.ops.masks import masked


class QNetwork(PolicyNetwork):
    """An encoder and one linear layer. Calling it gives Q-values in the environment's units, in shape [batch, action].

    Over `OneHot`, with no bias and a `head_scale` of 0, it is a Q-table of zeros.

    Args:
        encoder: The hidden layers.
        num_actions: The number of discrete actions.
        returns: What the last layer's outputs stand for, such as a `QuantileHead`. By default they are the values.
        recurrent: A `Recurrent` layer between the encoder and the last layer.
        observations: A `RunningMoments` that standardises the encoder's input.
        dueling: Makes the last layer a dueling head.
        bias: Whether the last layer has a bias.
        head_scale: Multiplies PyTorch's initial weights in the last layer.
        normalise_rewards: The last layer works in units of a typical return, which PQN measures.
        has_unit: The last layer works in units of `unit`, a typical reward, which DQN measures.
        bfloat16: Runs the encoder in bfloat16, but only while the network's own `training` flag is set.
    """

    output_names: tuple[str, ...] = ("action", "value", "q_values")
    unit: Tensor | None

    def __init__(
        self,
        encoder: Encoder,
        num_actions: int,
        *,
        returns: ScalarHead | None = None,
        recurrent: Recurrent | None = None,
        observations: RunningMoments | None = None,
        dueling: bool = False,
        bias: bool = True,
        head_scale: float = 1.0,
        normalise_rewards: bool = False,
        has_unit: bool = False,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.returns = encoder, returns or ScalarHead()
        self.observations, self.recurrent = observations, recurrent
        if recurrent is not None:
            self.state_size, self.output_names = recurrent.state_size, (*self.output_names, "state")
        self.dueling, self._streams = dueling, num_actions + dueling
        if isinstance(returns, ImplicitHead):
            self.head = Dense(returns.features, self._streams, bias)
        else:
            self.head = Dense((recurrent or encoder).features, self._streams * self.returns.atoms, bias)
        self.reward_sums = RunningMoments() if normalise_rewards else None
        self.register_buffer("unit", torch.ones(()) if has_unit else None)
        self._bfloat16 = bfloat16
        for parameter in self.head.parameters():
            parameter.detach().mul_(head_scale)
        if isinstance(returns, HistogramHead) and bias:
            logits = self.head.bias.detach().view(self._streams, -1)
            logits[: 1 if dueling else None] += returns.initial_logits().to(logits.device)

    def outputs(self, observations: Tensor, fractions: Tensor | None = None, memory: Memory | None = None) -> Tensor:
        """In shape [batch, action, atom]. Only an implicit head takes `fractions`, in shape [batch, atom]."""
        bfloat16 = self._bfloat16 and self.training
        if self.observations is not None:
            observations = self.observations(observations)
        features = encode(self.encoder, bfloat16, observations)
        if self.recurrent is not None:
            (features,) = (memory or Memory()).through([self.recurrent], [features])
        if isinstance(self.returns, ImplicitHead):
            features = encode(self.returns, bfloat16, features, fractions)
            outputs = self.head(features).view(-1, self.returns.atoms, self._streams).transpose(1, 2)
        else:
            outputs = self.head(features).view(-1, self._streams, self.returns.atoms)
        if not self.dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def forward(self, observations: Tensor, mask: Tensor | None = None, memory: Memory | None = None) -> Tensor:
        values = self.returns.values(self.outputs(observations, None, memory))
        if self.reward_sums is not None:
            values = values * self.reward_sums.root_mean_square()
        if self.unit is not None:
            values = values * self.unit
        return values if mask is None else masked(values, mask)

    def predict(
        self, observations: Tensor, mask: Tensor | None = None, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        q_values = self(observations, mask, memory := Memory(state))
        outputs = {"action": q_values.argmax(1), "value": q_values.amax(1), "q_values": q_values}
        return outputs if memory.state is None else outputs | {"state": memory.state}

    def best_actions(self, observations: Tensor, mask: Tensor | None = None, memory: Memory | None = None) -> Tensor:
        return self(observations, mask, memory).argmax(1)

    @torch.no_grad()
    def change_unit(self, unit: float, keep_values: bool) -> None:
        """With `keep_values`, the last layer makes up for the change. A categorical head's atoms always do."""
        assert self.unit is not None
        factor = self.unit / unit
        self.unit.fill_(unit)
        if isinstance(self.returns, CategoricalHead):
            self.returns.support.mul_(factor)
        elif keep_values and isinstance(self.returns, HistogramHead):
            self._move_logits(self.returns.shares_after_scaling(factor))
        elif keep_values:
            for parameter in self.head.parameters():
                parameter.mul_(factor)

    @torch.no_grad()
    def move_atoms(self, reach: float, keep_values: bool) -> None:
        """Spreads them over ±`reach`. With `keep_values`, each takes the logit that a return of its size had."""
        assert isinstance(self.returns, CategoricalHead)
        support = self.returns.support
        moved = torch.linspace(-reach, reach, len(support), dtype=support.dtype, device=support.device)
        if keep_values:
            self._move_logits(atom_shares(moved, support))
        support.copy_(moved)

    def _move_logits(self, shares: Tensor) -> None:
        for parameter in self.head.parameters():
            parameter.copy_((shares @ parameter.view(self._streams, len(shares), -1)).view_as(parameter))


class ValueNetwork(QNetwork):
    """Gives v alone, and chooses no action."""

    output_names = ("value",)

    def predict(
        self, observations: Tensor, mask: Tensor | None = None, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"value": self(observations)[:, 0]}
