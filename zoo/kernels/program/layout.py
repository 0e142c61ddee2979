"""Which sample, channel and position each entry of a tensor is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program import maps

_MIXES_SAMPLES = "it mixes the samples of a batch, which must lie along axis 0"


@dataclass(frozen=True)
class Layout:
    """A reshape, a permutation or a slice needs no rule of its own: it is applied to `ids`."""

    ids: Tensor
    """(sample * channels + channel) * positions + position, shaped as the tensor is."""
    samples: int
    channels: int
    positions: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Layout":
        """For a tensor shaped [samples, channels, *positions]."""
        ids = torch.arange(math.prod(shape)).view(shape)
        return cls(ids, shape[0], shape[1], math.prod(shape[2:]))

    def channels_in(self, ids: Tensor) -> int:
        """How many different channels these entries come from."""
        return int((ids.flatten() // self.positions % self.channels).bincount().count_nonzero())

    def fibres(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The channels and the positions of one sample of `ids`, which must have samples first."""
        size = self.channels * self.positions
        first = torch.arange(self.samples).view(-1, *[1] * (ids.ndim - 1)) * size
        if len(ids) != self.samples or not (ids - first == ids[:1]).all() or ids[0].max() >= size:
            raise NoTwinError(_MIXES_SAMPLES)
        return ids[0] // self.positions, ids[0] % self.positions

    def gathering(self, axis: int) -> tuple[tuple[int, ...], maps.Gather | None]:
        """The shape with `axis` as axis 1, and what that does to the positions, if anything."""
        if self.ids.ndim < 2:
            raise NoTwinError(_MIXES_SAMPLES)
        ids = self.ids.movedim(axis, 1)
        channels, positions = (part.reshape(ids.shape[1], -1) for part in self.fibres(ids))
        if (channels != channels[:, :1]).any():
            raise NoTwinError("it acts along an axis of positions, which does not widen")
        if torch.equal(positions, torch.arange(self.positions).expand(len(positions), -1)):
            return ids.shape, None
        if positions.shape[1] == 1:  # much faster than unique rows
            values, counts = positions.unique(return_counts=True)
            groups = values[:, None]
        else:
            groups, counts = positions.unique(dim=0, return_counts=True)
        return ids.shape, maps.Gather(groups, counts.double() / counts.sum())
