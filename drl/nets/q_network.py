"""Observations in, a value for each action out."""

from torch import Tensor, nn

from drl.nets.encoders import Encoder, encode
from drl.nets.layers import Dense
from drl.nets.moments import RunningMoments
from drl.nets.q_heads import ImplicitHead, ScalarHead
from drl.ops.masks import masked


class QNetwork(nn.Module):
    """An encoder and one linear layer, whose initial weights are PyTorch's times `head_scale`.

    `returns` says what that layer's outputs stand for. By default they are the values themselves.
    Over `OneHot`, with no bias and a `head_scale` of 0, it is a Q-table of zeros.
    With `normalise_rewards` the layer works in units of a typical return, and `forward` converts.
    `bfloat16` applies only while the network's own `training` flag is set: see `Modes`.
    """

    def __init__(
        self,
        encoder: Encoder,
        num_actions: int,
        *,
        returns: ScalarHead | None = None,
        dueling: bool = False,
        bias: bool = True,
        head_scale: float = 1.0,
        normalise_rewards: bool = False,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.returns = encoder, returns or ScalarHead()
        self.dueling, self._streams = dueling, num_actions + dueling
        if isinstance(returns, ImplicitHead):
            self.head = Dense(returns.features, self._streams, bias)
        else:
            self.head = Dense(encoder.features, self._streams * self.returns.atoms, bias)
        self.reward_sums = RunningMoments() if normalise_rewards else None
        self._bfloat16 = bfloat16
        for parameter in self.head.parameters():
            parameter.detach().mul_(head_scale)

    def outputs(self, observations: Tensor, fractions: Tensor | None = None) -> Tensor:
        """In shape [batch, action, atom]. Only an implicit head takes `fractions`, in shape [batch, atom]."""
        bfloat16 = self._bfloat16 and self.training
        features = encode(self.encoder, bfloat16, observations)
        if isinstance(self.returns, ImplicitHead):
            features = encode(self.returns, bfloat16, features, fractions)
            outputs = self.head(features).view(-1, self.returns.atoms, self._streams).transpose(1, 2)
        else:
            outputs = self.head(features).view(-1, self._streams, self.returns.atoms)
        if not self.dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def forward(self, observations: Tensor, mask: Tensor | None = None) -> Tensor:
        values = self.returns.values(self.outputs(observations))
        if self.reward_sums is not None:
            values = values * self.reward_sums.root_mean_square()
        return values if mask is None else masked(values, mask)
