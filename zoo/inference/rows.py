"""A model's outputs as the rows of a Gram matrix: by sample, then by position."""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.data import batches


def count_rows(x: Any, positions: tuple[int, ...] | None) -> int:
    """Return the number of a batch's rows. Without `positions`, each point of a cloud is one."""
    if positions is None:
        return sum(batches.cloud_sizes(x))
    return batches.count(x) * math.prod(positions)


def to_rows(outputs: Tensor) -> Tensor:
    """[samples, channels, *positions] as [rows, channels]."""
    return outputs.movedim(1, -1).flatten(0, -2)


def from_rows(rows: Tensor, positions: tuple[int, ...] | None) -> Tensor:
    return rows.unflatten(0, (-1, *positions)).movedim(-1, 1) if positions else rows


def needs_float64(targets: Tensor) -> bool:
    """Tell whether predictions in float32 could lose digits that the targets have."""
    return targets.dtype == torch.float64 or (
        not targets.is_floating_point() and targets.double().abs().max().item() >= 2**16
    )
