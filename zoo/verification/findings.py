"""A measured figure beside what the theory expects, and tolerances from sampling errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

SIGMAS = 4
"""Standard errors in a tolerance. A Gaussian estimate is further off once in 16,000 times."""


class Finding(NamedTuple):
    what: str
    measured: float
    expected: float
    tolerance: float
    one_sided: bool = False
    """Whether anything below the expected value passes."""

    @property
    def holds(self) -> bool:
        """A NaN never does."""
        excess = self.measured - self.expected
        return bool((excess if self.one_sided else abs(excess)) <= self.tolerance)

    def cells(self) -> tuple[str, ...]:
        return (
            self.what,
            f"{self.measured:#.5g}",
            f"{'at most ' * self.one_sided}{self.expected:.4g}",
            f"{self.tolerance:.2g}",
            "ok" if self.holds else "FAILED",
        )


COLUMNS = ("figure", "measured", "expected", "tolerance", "verdict")


class Evidence(NamedTuple):
    findings: list[Finding]
    figure: Figure
    caption: str


def standard_error(draws: np.ndarray) -> np.ndarray:
    """Of the mean over the first axis."""
    return draws.std(0, ddof=1) / np.sqrt(len(draws))


def mean_of(what: str, draws: np.ndarray, expected: float) -> Finding:
    return Finding(what, draws.mean(), expected, SIGMAS * float(standard_error(draws)))


def slope_of(what: str, sizes: Sequence[int], errors: np.ndarray, expected: float) -> Finding:
    """The power of the size in errors shaped [draws, sizes], by least squares on their logarithms.

    The law's next term is smaller by one more power of the size, and the tolerance allows for it.
    """
    centred = np.log(sizes) - np.log(sizes).mean()
    weights, logs = centred / (centred @ centred), np.log(errors)
    sampling = np.linalg.norm(weights * standard_error(logs))
    return Finding(what, weights @ logs.mean(0), expected, SIGMAS * sampling + 1 / min(sizes))


def kernel_of(what: str, draws: np.ndarray, exact: np.ndarray, width: int) -> Finding:
    """The largest error of the mean of [draws, n, n], with the exact diagonal scaled to 1.

    A deep network's mean kernel is off by a term in 1 / width, and the tolerance allows for it.
    """
    errors = (draws - exact) / np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
    tolerance = SIGMAS * standard_error(errors).max() + 1 / width
    return Finding(what, np.abs(errors.mean(0)).max(), 0, tolerance)
