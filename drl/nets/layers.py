"""Two standard layers, taught to read observations in the form in which they are stored."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Without the background, little signal is left, and the biases' first few updates would swamp it.
_CENTRED_GAIN = 4


class Dense(nn.Linear):
    """A linear layer that reads integers as the binary vector with ones at those indices, without building it."""

    def forward(self, inputs: Tensor) -> Tensor:
        return dense(inputs, self.weight, self.bias)


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.is_floating_point():
        return functional.linear(inputs, weight, bias)
    columns = functional.embedding(inputs, weight.T)
    columns = columns.sum(1) if inputs.ndim == 2 else columns
    return columns if bias is None else columns + bias


class PixelConv(nn.Conv2d):
    """A first convolution, over raw pixels multiplied by `scale`.

    With so few channels, a convolution spends more time moving pixels than multiplying them. At stride 4,
    each run of 4 bytes is therefore moved as one word and folded into the channels, and the weights are
    folded to match. The result and the stored weights are those of the ordinary convolution.

    `centred` filters have a mean of zero. A plain background then adds nothing, and a small ball stands out.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, padding: int, scale: float, centred: bool = False
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding)
        self.scale, self.centred = scale * (_CENTRED_GAIN if centred else 1), centred
        self._foldable = stride == 4 and kernel % 4 == 0 and padding == 0

    def forward(self, pixels: Tensor) -> Tensor:
        device = pixels.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        weight = self._filters() * self.scale  # far fewer numbers to scale than the pixels
        if not self._foldable or pixels.dtype != torch.uint8 or pixels.shape[2] % 4 or pixels.shape[3] % 4:
            pixels = pixels.to(dtype, memory_format=torch.channels_last)
            return functional.conv2d(pixels, weight, self.bias, self.stride, self.padding)

        rows = 4 if pixels.is_cuda else 1  # tensor cores gain from folding rows too; a CPU loses
        words = _fold(pixels.contiguous().view(torch.int32), rows, 1)
        folded_pixels = words.view(torch.uint8).permute(0, 3, 1, 2).to(dtype)
        folded_weight = _fold(weight, rows, 4).permute(0, 3, 1, 2)
        return functional.conv2d(folded_pixels, folded_weight, self.bias, (4 // rows, 1))

    def _filters(self) -> Tensor:
        return self.weight - self.weight.mean((1, 2, 3), keepdim=True) if self.centred else self.weight


def _fold(images: Tensor, rows: int, columns: int) -> Tensor:
    """[N, C, H, W] to a contiguous [N, H / rows, W / columns, C × rows × columns]."""
    count, channels, height, width = images.shape
    patches = images.reshape(count, channels, height // rows, rows, width // columns, columns)
    flat = patches.permute(0, 2, 4, 1, 3, 5).contiguous().view(-1)
    return flat.view(count, height // rows, width // columns, -1)
