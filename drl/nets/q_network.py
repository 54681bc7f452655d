"""Observations in, a value for each action out."""

import torch
from torch import Tensor, nn

from drl.nets.encoders import Encoder
from drl.nets.layers import Dense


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

    def forward(self, observations: Tensor) -> Tensor:
        if self._mixed_precision and self.training:
            # Autocast's cache of converted weights would go stale inside a captured graph.
            with torch.autocast(observations.device.type, torch.bfloat16, cache_enabled=False):
                features = self.encoder(observations)
            features = features.float() if features.is_floating_point() else features
        else:
            features = self.encoder(observations)
        outputs = self.head(features)
        if not self.dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)
