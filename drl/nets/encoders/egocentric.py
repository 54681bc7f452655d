"""A small CNN that finds the player on the screen, and looks at the screen from there as well.

What to do depends mostly on where things are relative to the player, and a plain CNN has to learn that again for
each place on the screen. This one is asked which action led to its frames. Only the player's own movement can tell,
so its attention settles there (Choi et al., "Contingency-aware exploration in reinforcement learning", 2019).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from drl.nets.encoders.basic import Encoder
from drl.nets.layers import PixelConv

SMALLEST_SIDE = 20  # which leaves the last convolution one cell
_WINDOW = 5  # cells a side. A cell is 8 pixels from the next.
# These features are few beside the whole screen's, so they are amplified to be learned from as quickly.
_WINDOW_GAIN, _MAXIMA_GAIN = 2, 4
_ATTENTION_GAIN, _GUESS_GAIN = 4, 2
# The first layer is amplified until it saturates, so that a dim sprite counts about as much as a bright one.
_MOTION_GAIN, _STILL_GAIN, _SATURATION = 16, 6, 1.5


class _MotionConv(PixelConv):
    """Splits each filter into its mean over the frames, and the rest, which sees only what moves.

    With `centred`, the mean ignores a plain background.
    """

    def __init__(self, frames: int, outputs: int, scale: float, centred: bool) -> None:
        super().__init__(frames, outputs, 4, 4, 0, scale)
        self.centred = centred

    def _filters(self) -> Tensor:
        mean = self.weight.mean(1, keepdim=True)
        still = mean - mean.mean((2, 3), keepdim=True) if self.centred else mean
        return _MOTION_GAIN * (self.weight - mean) + _STILL_GAIN * still


class Focus(nn.Module):
    """Attends to one cell of a [batch, row, column, channel] map, and returns the window round it in a second map.

    In training mode it also leaves `guesses`: logits of the previous action, from the cells that it attends to.
    Their loss is all that trains the attention.
    """

    offsets: Tensor
    corners: Tensor

    def __init__(self, rows: int, columns: int, channels: int, num_actions: int) -> None:
        super().__init__()
        # Bare weights, which He's initialisation leaves alone. From its larger ones, attention would start out fixed.
        bound = channels**-0.5
        self.attention = nn.Parameter(torch.empty(channels).uniform_(-bound, bound))
        self.guess_weight = nn.Parameter(torch.empty(num_actions, channels).uniform_(-bound, bound))
        self.guess_bias = nn.Parameter(torch.zeros(num_actions))
        self.guesses: Tensor | None = None

        def numbers_in_padded_map(height: int, width: int) -> Tensor:
            return (torch.arange(height)[:, None] * (columns + _WINDOW - 1) + torch.arange(width)).flatten()

        self.register_buffer("corners", numbers_in_padded_map(rows, columns), persistent=False)
        self.register_buffer("offsets", numbers_in_padded_map(_WINDOW, _WINDOW), persistent=False)

    def forward(self, keys: Tensor, cells: Tensor) -> Tensor:
        listed = keys.flatten(1, 2)
        logits = (listed @ self.attention).float() * _ATTENTION_GAIN
        if self.training:
            attended = torch.bmm(logits.softmax(1).unsqueeze(1), listed).squeeze(1)
            self.guesses = functional.linear(attended * _GUESS_GAIN, self.guess_weight, self.guess_bias).float()
        padded = functional.pad(cells, (0, 0, *[_WINDOW // 2] * 4)).flatten(1, 2)
        window = self.corners.index_select(0, logits.argmax(1)).unsqueeze(1) + self.offsets
        return padded.gather(1, window.unsqueeze(2).expand(-1, -1, cells.shape[3])).flatten(1)

    def take_losses(self, previous_actions: Tensor) -> Tensor:
        """The cross-entropy of each guess of the last forward pass."""
        assert self.guesses is not None, "it guesses in training mode only"
        guesses, self.guesses = self.guesses, None
        return functional.cross_entropy(guesses, previous_actions, reduction="none")


class EgocentricEncoder(Encoder):
    """Four convolutions over [frames, height, width], with a third of the arithmetic of the 2015 paper's three.

    The first takes 4×4 patches that do not overlap. The features are the last one's map, the maximum of each of its
    channels, and a window of the third one's finer map round the player. The attention reads the second one's
    map. Its cells see only 12 pixels a side, so a cell that can tell the action must be on the player.
    """

    def __init__(
        self,
        shape: Sequence[int],
        num_actions: int,
        channels: Sequence[int] = (16, 32, 64),
        scale: float = 1 / 255,
        centred: bool = True,
    ) -> None:
        super().__init__()
        (frames, *sides), (first, middle, last) = shape, channels
        rows, columns = ((side // 4 - 1) // 2 for side in sides)
        self.layers = nn.ModuleList(
            [
                _MotionConv(frames, first, scale, centred),
                nn.Conv2d(first, middle, 3, 2),
                nn.Conv2d(middle, middle, 3, padding=1),
            ]
        )
        self.coarse = nn.Conv2d(middle, last, 3, padding=1)
        self.focus = Focus(rows, columns, middle, num_actions)
        self._coarse_sides = [rows // 2, columns // 2]
        self.features = last * (math.prod(self._coarse_sides) + 1) + middle * _WINDOW**2
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        patches = functional.hardtanh_(self.layers[0](images), 0, _SATURATION)
        keys = self.layers[1](patches).relu_()
        images = self.layers[2](keys).relu_()
        coarse = self.coarse(functional.max_pool2d(images, 2)).relu_()
        maxima = functional.max_pool2d(coarse, self._coarse_sides).flatten(1)
        window = self.focus(keys.permute(0, 2, 3, 1), images.permute(0, 2, 3, 1))
        return torch.cat([coarse.permute(0, 2, 3, 1).flatten(1), maxima * _MAXIMA_GAIN, window * _WINDOW_GAIN], 1)
