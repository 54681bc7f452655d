"""Running statistics that belong to a network, and so travel in its policy file."""

import torch
from torch import Tensor, nn

from drl.core.packing import Packing
from drl.runtime import ranks

_MOST_DEVIATIONS = 10.0
_SMALLEST_SIZE = 1e-18  # its square is about the least that float32 holds


class RunningMoments(nn.Module):
    """A module that keeps a running mean and variance. Calling it standardises its input, and clips that to ±10.

    Args:
        shape: Of one sample.
        packing: With `Spaces.packing`, inputs are packed rows. Only their first `shape[0]` floats are standardised.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), packing: Packing | None = None) -> None:
        super().__init__()
        self._packing = packing
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, values: Tensor) -> Tensor:
        standardised = self._standardise(self._measurements(values))
        if self._packing is None:
            return standardised
        start = standardised if values.is_floating_point() else standardised.contiguous().view(torch.uint8)
        return torch.cat([start, values[..., start.shape[-1] :]], -1)

    def _measurements(self, values: Tensor) -> Tensor:
        return self._packing.sections(values)[0][..., : len(self.mean)] if self._packing else values

    def _standardise(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def observe(self, batch: Tensor) -> None:
        """Adds a `batch` in shape [batch, *shape] to the statistics.

        Under torchrun it takes in the batches of all ranks, so each must call it equally often.
        """
        batch = self._measurements(batch)
        mean = batch.mean(0)
        count, mean, variance = ranks.team.pool(len(batch), mean, (batch - mean).square().mean(0))
        share = count / self.count.add_(count)
        between = (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance + between, share)
        self.mean.lerp_(mean, share)

    def root_mean_square(self) -> Tensor:
        """Their typical size. Unlike their standard deviation, it is not 0 when all are alike."""
        return torch.addcmul(self.variance, self.mean, self.mean).sqrt().clamp(min=_SMALLEST_SIZE)


class ScaleFreeMoments(RunningMoments):
    """Standardises alike in any units: its floor under the variance is only what rounding the mean would give."""

    def _standardise(self, values: Tensor) -> Tensor:
        variance = torch.addcmul(self.variance, self.mean, self.mean, value=1e-12).clamp(min=_SMALLEST_SIZE**2)
        return ((values - self.mean) * variance.rsqrt()).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)


def reward_scale(network: nn.Module) -> float:
    """The unit in which a network's last layer gives values."""
    sums = getattr(network, "reward_sums", None)
    unit = getattr(network, "unit", None) if sums is None else sums.root_mean_square()
    return 1.0 if unit is None else unit.item()
