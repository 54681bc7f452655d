"""Observations in, a value for each action out."""

from torch import Tensor, nn

from drl.nets.encoders import Encoder, encode
from drl.nets.layers import Dense
from drl.ops.masks import masked


class QNetwork(nn.Module):
    """An encoder and one linear layer, whose initial weights are PyTorch's times `head_scale`.

    Over `OneHot`, with no bias and a `head_scale` of 0, it is a Q-table of zeros.
    With `bfloat16` the encoder runs at that precision in training mode. Weights and values stay float32.
    """

    def __init__(
        self,
        encoder: Encoder,
        num_actions: int,
        *,
        dueling: bool = False,
        bias: bool = True,
        head_scale: float = 1.0,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = Dense(encoder.features, num_actions + dueling, bias)
        self.dueling = dueling
        self._mixed_precision = bfloat16
        for parameter in self.head.parameters():
            parameter.detach().mul_(head_scale)

    def forward(self, observations: Tensor, mask: Tensor | None = None) -> Tensor:
        values = self.head(encode(self.encoder, observations, self._mixed_precision))
        if self.dueling:
            value, advantages = values[:, :1], values[:, 1:]
            values = value + advantages - advantages.mean(1, keepdim=True)
        return values if mask is None else masked(values, mask)
