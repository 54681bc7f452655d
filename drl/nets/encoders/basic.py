"""The common encoders. The choice of encoder makes a trainer tabular, linear or deep."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest

import torch
from torch import Tensor, nn

from drl.nets.layers import Dense, PixelConv

_NATURE_SMALLEST_SIDE = 36  # the Nature CNN reduces this to a single pixel


class Encoder(nn.Module):
    """A PyTorch module whose `forward` maps observations in shape [batch, *spaces.shape] to [batch, features].

    Subclass it for the setting `network`. The trainer builds your class with one argument, the environment's `Spaces`,
    and adds the heads. Images come as [batch, channel, height, width], and bytes stay bytes. A Dict or Tuple with an
    image comes as a dict or tuple of batches, in `spaces.shapes`.

    Your subclass runs eagerly, unless it sets `capturable = True` and obeys the rules of capture.

    Attributes:
        features: The width of the output. Set it in `__init__`.
    """

    features: int


class OneHot(Encoder):
    """Numbered states. The number passes through, and the `Dense` layer after it looks up its column."""

    def __init__(self, states: int) -> None:
        super().__init__()
        self.features = states

    def forward(self, states: Tensor) -> Tensor:
        return states.flatten()


class Flatten(Encoder):
    """An encoder with no weights. It flattens each observation of that `shape`, and multiplies it by `scale`."""

    def __init__(self, shape: Sequence[int], scale: float = 1.0) -> None:
        super().__init__()
        self.features = math.prod(shape)
        self.scale = scale

    def forward(self, observations: Tensor) -> Tensor:
        vectors = observations.flatten(1)
        vectors = vectors if vectors.is_floating_point() else vectors.float()
        return vectors if self.scale == 1 else vectors * self.scale


class MLP(Encoder):
    """An encoder of fully connected layers on top of another encoder.

    Args:
        inputs: The encoder before the layers, such as `Flatten` or `ConvEncoder`.
        hidden: The width of each layer.
        layer_norm: Adds LayerNorm before each activation.
        tanh: Uses tanh in place of ReLU.
    """

    def __init__(self, inputs: Encoder, hidden: Sequence[int], layer_norm: bool = False, tanh: bool = False) -> None:
        super().__init__()
        sizes = [inputs.features, *hidden]
        self.features = sizes[-1]
        self.inputs, self.tanh = inputs, tanh
        self.layers = nn.ModuleList(Dense(before, after) for before, after in pairwise(sizes))
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in hidden if layer_norm)

    def forward(self, observations: Tensor) -> Tensor:
        features = self.inputs(observations)
        for layer, norm in zip_longest(self.layers, self.norms):
            features = layer(features) if norm is None else norm(layer(features))
            features = features.tanh_() if self.tanh else features.relu_()
        return features


class ConvEncoder(Encoder):
    """The three convolutions of the 2015 DQN paper. `MLP(ConvEncoder((4, 84, 84)), [512])` is its whole encoder.

    Images with a side under 36 pixels would vanish in those, and get padded 3×3 convolutions instead.

    Args:
        shape: Of one image, as [channel, height, width].
        channels: The output channels of each convolution.
        scale: Multiplies the pixels.
        centred: Gives the first filters a mean of zero and 4 times the gain, so a plain background adds nothing.
        layer_norm: Adds LayerNorm over each pixel's channels, after each convolution.
    """

    def __init__(
        self,
        shape: Sequence[int],
        channels: Sequence[int] = (32, 64, 64),
        scale: float = 1 / 255,
        centred: bool = False,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        inputs, *sides = shape
        if min(sides) >= _NATURE_SMALLEST_SIDE:
            geometry = [(8, 4, 0), (4, 2, 0), (3, 1, 0)]  # kernel, stride, padding
        else:
            geometry = [(3, 1, 1), (3, 2, 1), (3, 2, 1)]
        self.layers = nn.ModuleList([PixelConv(inputs, channels[0], *geometry[0], scale=scale, centred=centred)])
        for (before, after), layout in zip(pairwise(channels), geometry[1:], strict=True):
            self.layers.append(nn.Conv2d(before, after, *layout))
        for kernel, stride, padding in geometry:
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in channels if layer_norm)  # over each pixel's channels
        self.features = channels[-1] * math.prod(sides)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        norms = iter(self.norms)
        for layer in self.layers:
            images = layer(images)
            if self.norms:
                images = next(norms)(images.permute(0, 2, 3, 1)).relu_().permute(0, 3, 1, 2)
            else:
                images = images.relu_()
        return images.permute(0, 2, 3, 1).flatten(1)  # the order in memory, so nothing is copied


def encode(encoder: nn.Module, bfloat16: bool, inputs: Tensor, *more: Tensor | None) -> Tensor:
    """With `bfloat16`, the encoder runs at that precision. Weights and features stay float32."""
    if not bfloat16:
        return encoder(inputs, *more)
    # Autocast's cache of converted weights would go stale inside a captured graph.
    with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
        features = encoder(inputs, *more)
    return features.float() if features.is_floating_point() else features


def he_initialise(encoder: nn.Module) -> None:
    """Keeps the signal's size through ReLU layers. PyTorch's default shrinks it at each."""
    _initialise(encoder, lambda weight: nn.init.kaiming_normal_(weight, nonlinearity="relu"))


def orthogonally_initialise(encoder: nn.Module) -> None:
    """The same size of weights, with each layer's rows at right angles. Published PPO and A2C start so."""
    _initialise(encoder, lambda weight: weight.copy_(nn.init.orthogonal_(torch.empty(weight.shape), math.sqrt(2))))


@torch.no_grad()
def _initialise(encoder: nn.Module, fill: Callable[[Tensor], Tensor]) -> None:
    for layer in encoder.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.is_meta:  # meta tensors have no data
            fill(layer.weight)
            if layer.bias is not None:
                layer.bias.zero_()
