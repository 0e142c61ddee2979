"""ZCA whitening of images, as for the Myrtle kernel (Shankar et al., 2020)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_LEVELS = 2**16


@dataclass(frozen=True, eq=False)
class Whitening:
    """(C + `bias`)^-1/2 u, with u an image less its mean and of norm 1, and C the mean of u u^T.

    Pixels and the matrix are rounded to whole numbers, whose products float64 sums exactly. So an
    image gives the same bits in any batch and on any threads, and a Gram store knows it again.
    """

    matrix: Tensor
    """Whole multiples of `step`, in float64."""
    step: float

    @classmethod
    def fitted(cls, x: Tensor, rows: Tensor, bias: float) -> Self:
        """To those rows of the images as bytes. The eigenvalues that get the `bias` sum to 1."""
        moments = torch.zeros(2 * [x[0].numel()], dtype=torch.float64)
        for chunk in rows.split(2048):
            units = torch.div(*_centred(x[chunk]))
            moments.addmm_(units.T, units, alpha=1 / len(rows))
        spectrum, vectors = torch.linalg.eigh(moments)
        matrix = vectors * (spectrum.clamp(min=0) + bias).rsqrt() @ vectors.T
        step = bias**-0.5 / _LEVELS  # no entry is larger than the root
        return cls((matrix / step).round(), step)

    def __call__(self, x: Tensor) -> Tensor:
        """For pixels from 0 to 1."""
        centred, norms = _centred((255 * x).round())
        return (centred @ self.matrix / norms * self.step).float().view_as(x)


def _centred(levels: Tensor) -> tuple[Tensor, Tensor]:
    """A whole multiple of each image less its mean, and the norm of that."""
    flat = levels.flatten(1).double()
    centred = flat * flat.shape[1] - flat.sum(1, keepdim=True)
    return centred, centred.square().sum(1, keepdim=True).sqrt().clamp(min=1)
