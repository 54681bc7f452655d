"""Encoders for observations of several parts, and for images that may be grids of category codes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from drl.core.packing import Packing
from drl.nets.encoders.basic import Encoder

_MOST_CODE_BITS, _MOST_ONE_HOT_BITS = 5, 4
_SMALLEST_VARIANCE = 1e-3  # leaves the nearly black plane of brightness quiet


class Joined(Encoder):
    """Reads packed rows. Each image has an encoder, the other parts share one, and their features lie end to end.

    Args:
        packing: Of the rows, in which the images come last.
        images: Their encoders in that order, under the names that the weights are saved by.
        vector: The encoder of the numbers before the images, or None if there are none.
        vector_size: How many numbers those are.
    """

    def __init__(
        self, packing: Packing, images: Mapping[str, Encoder], vector: Encoder | None, vector_size: int
    ) -> None:
        super().__init__()
        self.images, self.vector = nn.ModuleDict(images), vector
        self._packing, self._vector_size = packing, vector_size
        self.features = sum(encoder.features for encoder in filter(None, [*images.values(), vector]))

    def forward(self, rows: Tensor) -> Tensor:
        parts = self._packing.views(rows)
        images = parts[len(parts) - len(self.images) :]
        features = [encoder(own_copy(image)) for encoder, image in zip(self.images.values(), images, strict=True)]
        if self.vector is not None:
            with torch.autocast(rows.device.type, enabled=False):  # bfloat16 would keep two digits of a measurement
                encoded = self.vector(self._packing.sections(rows)[0][:, : self._vector_size])
            features.append(encoded.to(features[0].dtype) if features else encoded)
        return torch.cat(features, 1) if len(features) > 1 else features[0]


def own_copy(part: Tensor) -> Tensor:
    """Contiguous and aligned, as convolutions need. `contiguous` would leave a single row at its odd offset."""
    return part.clone(memory_format=torch.contiguous_format)


class Codes(Encoder):
    """Shows an encoder each byte's brightness, and also its bits if no byte of that image is over 31.

    A grid such as MiniGrid's says what is in each cell with codes from 0 to 10, though its space allows 255. As
    brightness they would be nearly black, and a key nearly a ball. A real picture has brighter pixels, and no bits.

    Args:
        shape: Of an image, as [channels, height, width].
        highest: The largest byte that its space allows.
        scale: Multiplies the brightness.
        build: Makes the encoder, from the shape of its input.
        one_hot: In place of the bits, each code up to 15 gets a plane, which is standardised over the image. A lone
            key then stands out as much as all the walls do.
    """

    planes: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        highest: int,
        scale: float,
        build: Callable[[tuple[int, ...]], Encoder],
        one_hot: bool = False,
    ) -> None:
        super().__init__()
        bits = min(highest.bit_length(), _MOST_ONE_HOT_BITS if one_hot else _MOST_CODE_BITS)
        self._code_count, self._standardises = 2**bits, one_hot
        patterns = [1 << code if one_hot else code for code in range(self._code_count)]
        width = patterns[-1].bit_length()
        pixels = [[byte * scale, *[0] * width] for byte in range(256)]
        codes = [[code * scale, *(ones >> bit & 1 for bit in range(width))] for code, ones in enumerate(patterns)]
        self.register_buffer("planes", torch.tensor(pixels + codes, dtype=torch.float32), persistent=False)
        self.encoder = build((shape[0] * (1 + width), *shape[1:]))
        self.features = self.encoder.features

    def forward(self, images: Tensor) -> Tensor:
        cells = images.permute(0, 2, 3, 1).long()
        holds_codes = cells.amax((1, 2, 3), keepdim=True) < self._code_count
        planes = functional.embedding(cells + 256 * holds_codes, self.planes)
        planes = planes.flatten(3).permute(0, 3, 1, 2)
        if self._standardises:
            planes = functional.layer_norm(planes, planes.shape[2:], eps=_SMALLEST_VARIANCE)
        return self.encoder(planes)
