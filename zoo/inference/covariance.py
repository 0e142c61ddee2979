"""The covariance of predictions, built tile by tile so that only the result is as large as it."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_TILE_ENTRIES = 2**19


class Explained(NamedTuple):
    """What the data take off a prior covariance: H + H^T, with H = weights^T halves + offsets."""

    weights: Tensor
    """[training rows, rows]: those of the targets in each prediction."""
    halves: Tensor
    """[training rows, rows]."""
    offsets: Tensor
    """[rows]."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Put the rows of several parts one after another."""
        return cls(*(torch.cat(terms, -1) for terms in zip(*parts, strict=True)))

    def half(self, rows: slice, columns: slice) -> Tensor:
        """Return a tile of H."""
        return self.weights[:, rows].T @ self.halves[:, columns] + self.offsets[columns]


def covariance_bytes(rows: int, matrices: int, dtype: torch.dtype) -> int:
    """Return the memory of so many covariances, and of both of a twin's kernels for their prior."""
    return rows**2 * (2 * 8 + matrices * dtype.itemsize)


def write_covariance(
    out: Tensor, prior: Tensor, explained: Explained, amplitude: Any = 1.0, noise: Any = 0.0
) -> None:
    """Fill `[rows, rows, outputs]` with amplitude (prior - explained) + noise I.

    It is exactly symmetric, and no variance is negative. `amplitude` and `noise` are numbers, or
    have one for each output.
    """
    side = math.isqrt(_TILE_ENTRIES // out.shape[2]) + 1
    parts = [slice(start, start + side) for start in range(0, len(out), side)]
    for rows, columns in combinations_with_replacement(parts, 2):
        tile = prior[rows, columns] / 2 - explained.half(rows, columns)
        if rows == columns:
            tile = tile + tile.T
            variances = tile.diagonal().clamp(min=0)[:, None] * amplitude + noise
            out[rows, rows] = (tile[..., None] * amplitude).diagonal_scatter(variances.T)
        else:
            tile = tile + (prior[columns, rows] / 2 - explained.half(columns, rows)).T
            scaled = tile[..., None] * amplitude
            out[rows, columns], out[columns, rows] = scaled, scaled.transpose(0, 1)
