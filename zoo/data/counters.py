"""Columns that count the rows. In data that is sorted by its target, they give the answer away."""

from typing import Literal

import numpy as np

MIN_ROWS = 10
MIN_EXPECTED_TIES = 4
"""Measured whole numbers that lay so densely would be all different in under 2% of tables."""
YEARS = 1700, 2200
UNIX_SECONDS = 5e8, 2.5e9


def counting(numbers: np.ndarray, dropped: int = 0) -> Literal["yes", "perhaps", "no"]:
    """Whether a column numbers its rows, with or without gaps.

    It does if its n whole numbers are all different, although n^2 / (2 range) ties would be
    expected of a measurement, and some are consecutive. Years, even steps and other sorted whole
    numbers may be either. Timestamps are measurements.

    Args:
        numbers: The column, without the copies of any row.
        dropped: How many rows were left out of it, which are no gaps of its own.
    """
    if len(numbers) + dropped < MIN_ROWS or len(numbers) < 3 or (numbers != numbers.round()).any():
        return "no"
    low, high, steps = numbers.min(), numbers.max(), np.diff(np.sort(numbers))
    units = 1, 1e3, 1e6, 1e9
    if not steps.all() or any(
        UNIX_SECONDS[0] < low / u < high / u < UNIX_SECONDS[1] for u in units
    ):
        return "no"
    is_dense = (len(numbers) + dropped) ** 2 > 2 * MIN_EXPECTED_TIES * (high - low)
    if is_dense and steps.min() == 1 and not YEARS[0] <= low < high <= YEARS[1]:
        return "yes"
    is_sorted = abs(np.sign(np.diff(numbers)).sum()) == len(steps)
    return "perhaps" if is_dense or is_sorted else "no"


def sorts(numbers: np.ndarray, targets: np.ndarray) -> bool:
    """Whether, along a column, classes `[n]` lie in blocks or targets `[n, k]` rise or fall."""
    ordered = targets[np.argsort(numbers)]
    if targets.ndim == 1:
        shares = np.unique(targets, return_counts=True)[1] / len(targets)
        return bool((ordered[1:] != ordered[:-1]).mean() < (1 - shares @ shares) / 3)
    signs = np.sign(np.diff(ordered, axis=0))
    return bool((np.abs(signs.sum(0)) > 0.8 * np.abs(signs).sum(0)).any())
