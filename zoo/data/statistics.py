"""Means and standard deviations of columns or channels. A constant one has the deviation 0."""

import numpy as np
import torch
from torch import Tensor

_FLOAT32_EPS = torch.finfo(torch.float32).eps


def column_statistics(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each column of `[n, columns]`, in float64.

    The deviation is 0 for a column that is constant, or that varies only by rounding.
    """
    std, mean = torch.std_mean(values.double(), dim=0, correction=0)
    std = beyond_rounding(std, mean, values.dtype)
    if values.dtype == torch.float64:
        narrow = (std > 0) & ((std < 2 * _FLOAT32_EPS * mean.abs()) | (std + mean.abs() < 1e-10))
        for column in narrow.nonzero()[:, 0].tolist():
            if _is_earlier_rounding(values[:, column].unique().numpy()):
                std[column] = 0
    return mean, std


def beyond_rounding(std: Tensor, mean: Tensor, dtype: torch.dtype) -> Tensor:
    """`std`, or 0 where it is no more than the rounding of values that are stored as `dtype`."""
    # Text often holds float64 to 15 digits. Whole numbers are exact, but their statistics are not.
    relative = 2 * _FLOAT32_EPS if dtype.is_floating_point and dtype != torch.float64 else 1e-14
    return std.masked_fill(std <= relative * mean.abs(), 0)


def plain_statistics(values: Tensor) -> tuple[Tensor, Tensor]:
    """As `column_statistics`, but every column counts: one of equal values has the deviation 1."""
    std, mean = torch.std_mean(values.double(), dim=0, correction=0)
    return mean, std.masked_fill((values == values[0]).all(dim=0), 1.0)


def standardise(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """(x - mean) / std, and 0 where `std` is 0: a model has learnt nothing of that column."""
    return (x - mean) / std.masked_fill(std == 0, torch.inf)


def has_offset(mean: Tensor, std: Tensor, ratio: float) -> Tensor:
    """Which columns vary, about a mean that is over `ratio` standard deviations from zero."""
    return (std > 0) & (mean.abs() > ratio * std)


def _is_earlier_rounding(levels: np.ndarray) -> bool:
    """Whether the few distinct values of a narrow column are the rounding of what computed it."""
    if np.abs(levels).max() < 1e-9:
        # A difference that should be zero keeps only its terms' last bits. A measurement has all.
        return bool((np.frexp(levels)[0] * 2**12 % 1 == 0).all())
    if len(levels) > 32 or (levels % 1 == 0).all():
        return False
    single = levels.astype(np.float32)  # neighbours in float32, written in full or in short
    return bool(((single == levels) | (single.astype(str).astype(float) == levels)).all())
