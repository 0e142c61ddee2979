"""The choice of a form and a precision for the normal equations, by what they cost."""

from typing import NamedTuple

import torch

from zoo.inference.features import equations
from zoo.inference.features.forms import PANEL, Form, Rows, Sums
from zoo.inference.problem import Estimate
from zoo.inference.scale import Number
from zoo.runtime.core_speed import FLOAT32_SPEED, FLOAT64_SPEED

EXACT_OPERATIONS = 2e12
"""Sums of more operations take their products in float32, which is four times as fast."""
HALVED_ENTRIES = 2**28
"""More entries of rows are stored in float16."""
LARGEST_BYTES = 16e9
"""Beyond this much memory, the smaller form is taken and not the faster."""

_TINY_RIDGE = 1e-6
_PIECE_ENTRIES, _PROBE_ENTRIES = 2**25, 2**29
_STEPS = 120  # of conjugate gradients, for all ridges
_GAIN = 1.5  # in time, for which rows are stored although their memory grows with the samples


class Layout(NamedTuple):
    """How the features of the training rows are kept."""

    form: type[Form]
    dtype: torch.dtype
    """That of the products of sums, or of stored rows."""
    is_decomposed: bool
    """Whether one eigendecomposition solves for all ridges."""
    cost: Estimate
    """That of one kind of kernel, without the features' own."""


def piece_rows(size: int) -> int:
    """Return the number of rows of so many features that are worked on at a time."""
    return min(max(_PIECE_ENTRIES // size, 256), 2048)


def probe_rows(size: int) -> int:
    """Return the most rows that are kept to choose the ridge on."""
    return min(_PROBE_ENTRIES // size, 2**14)


def is_tiny(ridge: Number | None) -> bool:
    """Tell whether a ridge is given that needs float64, and perhaps a factorisation."""
    return ridge is not None and bool(ridge < _TINY_RIDGE)


def stored_dtype(entries: int) -> torch.dtype:
    return torch.float16 if entries > HALVED_ENTRIES else torch.float32


def layout(
    rows: int, size: int, outputs: int, ridge: Number | None = None, holds_out: bool = False
) -> Layout:
    """Return the cheapest layout. It depends on no clock and no free memory, so ranks agree.

    Args:
        rows: The number of training rows.
        size: The number of features.
        outputs: The number of the targets' channels.
        ridge: The one that is given, if any.
        holds_out: Whether some training samples are summed apart, for want of a validation split.
    """
    side = min(rows, size)
    is_decomposed = side <= equations.DECOMPOSED
    rank = side if is_decomposed else min(equations.PRECONDITIONER, size)
    # The half rank adds about half to each.
    seconds = 1.5 * (10 * rank**3 + 6 * size * rank**2 * (rank < size)) / FLOAT64_SPEED
    steps = 0.0 if is_decomposed else 1.5 * _STEPS * max(outputs, 5)
    probes = min(probe_rows(size), rows // 4) * size
    memory = 8 * rank * (size + 4 * rank) + 32 * min(piece_rows(size), rows) * size
    memory += probes * stored_dtype(probes).itemsize

    is_double = is_tiny(ridge) or rows * size**2 <= EXACT_OPERATIONS
    held = 4 * size * (size + min(PANEL, size)) * (1 + holds_out)
    summing = (
        rows * size**2 / (FLOAT64_SPEED if is_double else FLOAT32_SPEED)
        + 4 * steps * size**2 / FLOAT64_SPEED
    )
    dtype = torch.float64 if is_double else torch.float32
    sums = Layout(Sums, dtype, is_decomposed, Estimate(seconds + summing, memory + held, held))

    dtype = torch.float64 if is_decomposed or is_tiny(ridge) else stored_dtype(rows * size)
    held = rows * size * dtype.itemsize
    iterating = (0 if is_decomposed else (3 * rank + 8 * steps) / FLOAT32_SPEED) * rows * size
    cost = Estimate(seconds + iterating, memory + held + 8 * rows * rank, held)
    stored = Layout(Rows, dtype, is_decomposed, cost)

    if is_decomposed:
        return sums if size <= rows else stored
    if max(sums.cost.memory, stored.cost.memory) > LARGEST_BYTES:
        return min(sums, stored, key=lambda found: found.cost.memory)
    if is_tiny(ridge) and 2 * rows > size:  # near singular, and only sums can be factored
        return sums
    return stored if _GAIN * stored.cost.seconds < sums.cost.seconds else sums
