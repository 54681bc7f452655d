"""IMPALA's residual encoder (Espeholt et al., 2018), with the options of Clark et al.'s BTR (2025)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from drl.nets.encoders.basic import Encoder
from drl.nets.layers import PixelConv

_CHANNELS = (16, 32, 32)
_FIRST_POWER_STEPS = 15


class ImpalaEncoder(Encoder):
    """Three stages, each a convolution, a pooling that halves the image, and two residual blocks.

    `width` multiplies the channels. `pool` takes maxima at the end, down to that many pixels a side.
    """

    def __init__(
        self,
        shape: Sequence[int],
        width: int = 1,
        scale: float = 1 / 255,
        *,
        spectral_norm: bool = False,
        pool: int = 0,
        centred: bool = False,
    ) -> None:
        super().__init__()
        before, *sides = shape
        self.layers = nn.Sequential()
        for channels in (width * size for size in _CHANNELS):
            first = not self.layers
            self.layers.append(
                PixelConv(before, channels, 3, 1, 1, scale, centred) if first else nn.Conv2d(before, channels, 3, 1, 1)
            )
            self.layers.append(nn.MaxPool2d(3, 2, 1))
            self.layers.extend(_Residual(channels, spectral_norm) for _ in range(2))
            before, sides = channels, [(side + 1) // 2 for side in sides]
        self._sides = [min(side, pool or side) for side in sides]
        self.features = before * math.prod(self._sides)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.layers(images).relu_().permute(0, 2, 3, 1)
        for axis, side in enumerate(self._sides, 1):
            pixels = _adaptive_max(pixels, axis, side)
        return pixels.flatten(1)


class _Residual(nn.Module):
    def __init__(self, channels: int, spectral_norm: bool) -> None:
        super().__init__()
        kind = SpectralConv if spectral_norm else nn.Conv2d
        self.first, self.second = (kind(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        return images + self.second(self.first(images.relu()).relu_())


class SpectralConv(nn.Conv2d):
    """Divides its weights by their largest singular value, whose estimate improves with each gradient step.

    PyTorch's own also updates when acting or in a target network, and so depends on how often it is called.
    """

    direction: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int, padding: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=padding)
        self.register_buffer("direction", torch.full((outputs,), outputs**-0.5))
        self.refine()

    @torch.no_grad()
    def refine(self, steps: int = _FIRST_POWER_STEPS) -> None:
        matrix = self.weight.flatten(1)
        for _ in range(0 if matrix.is_meta else steps):  # that has no numbers
            self.direction.copy_(functional.normalize(matrix @ (matrix.T @ self.direction), dim=0))

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            if self.training and torch.is_grad_enabled():
                self.refine(1)
            largest = torch.linalg.vector_norm(self.weight.flatten(1).T @ self.direction)
        return functional.conv2d(images, self.weight / largest, self.bias, self.stride, self.padding)


def _adaptive_max(values: Tensor, axis: int, size: int) -> Tensor:
    """The windows of PyTorch's adaptive pooling, whose own gradient on a GPU is summed in no fixed order."""
    length = values.shape[axis]
    if size == length:
        return values
    windows = ((i * length // size, -(-(i + 1) * length // size)) for i in range(size))
    return torch.stack([values.narrow(axis, start, stop - start).amax(axis) for start, stop in windows], axis)
