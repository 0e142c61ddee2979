"""How far features are from their kernel, measured against its exact entries."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import NoTwinError
from zoo.kernels.feature_map import FeatureMap, Kind
from zoo.kernels.gram.structured import dense
from zoo.kernels.inputs import as_input, coarser_functions
from zoo.kernels.kernel import Kernel

MOST_SAMPLES = 64
"""That an error is measured on."""

_ENOUGH_SAMPLES = 8  # below which smaller samples are tried
_FEWEST_SAMPLES = 4
_FEWEST_POINTS = 32
_MOST_ROWS = 2048
_SHARE = 0.1  # of the work of fitting the features
_LEAST_WORK = 10**9
_OVERRUN = 10  # times the work, which the fewest samples may take


class FeatureError(NamedTuple):
    """Each kind's |H (Z Z^T - K) H| / |H K H|, in the Frobenius norm, where H centres the rows."""

    errors: dict[Kind, float]
    samples: int
    """That it was measured on. If even a few cost too much there are none, and errors are NaN."""
    is_cut: bool
    """They were cut down, since their exact entries at full size cost too much."""


@torch.no_grad()
def measured_error(
    kernel: Kernel, features: FeatureMap, x: Inputs, work: float | None = None
) -> FeatureError:
    """Compare fitted features with their kernel, on as many of the first samples as is cheap.

    Args:
        kernel: The one that the features were made of.
        features: Fitted, on other samples than these.
        x: Held-out samples. At most `MOST_SAMPLES` are used.
        work: About the nanoseconds to spend on exact entries. By default it is a tenth of those of
            the features' fit, and at least a second.
    """
    x = as_input(batches.take(x, slice(MOST_SAMPLES)), "x")
    if (own := features.standard_errors(x)) is not None:  # an estimate has no exact entries
        return FeatureError(own, batches.count(x), False)
    work = work or max(_SHARE * features.cost(x).fit_work, _LEAST_WORK)
    is_shapes = batches.of(x).is_ragged and kernel.output_positions(x) is not None
    # A thinned shape is unlike those of the landmarks, so whole ones may cost more.
    enough = _ENOUGH_SAMPLES / (8 if is_shapes else 1)
    chosen, count = x, _affordable(kernel, x, work)
    for smaller in _smaller_clouds(x, not is_shapes) if batches.of(x).is_ragged else _smaller(x):
        if count >= min(enough, batches.count(x)):
            break
        with suppress(ValueError, NoTwinError):  # the model takes no such size
            features(batches.take(smaller, slice(1)))
            chosen, count = smaller, _affordable(kernel, smaller, work)
    samples = batches.take(chosen, slice(max(count, _FEWEST_SAMPLES)))
    if count or kernel.cost(samples).work <= 2 * _OVERRUN * work:
        with suppress(MemoryError):
            exact, found = kernel(samples, dtype=torch.float64), features.gram(samples)
            errors = {
                kind: centred_error(found[kind], dense(getattr(exact, kind))) for kind in found
            }
            return FeatureError(errors, batches.count(samples), chosen is not x)
    return FeatureError(dict.fromkeys(features.kinds, math.nan), 0, False)


def centred_error(found: Tensor, exact: Tensor) -> float:
    """Return |H (found - exact) H| / |H exact H|. Samples that are all alike are not centred."""

    def centred(k: Tensor) -> Tensor:
        return k - k.mean(0) - k.mean(1, keepdim=True) + k.mean()

    error, size = centred(found - exact).norm(), centred(exact).norm()
    if size <= 1e-14 * exact.norm():
        error, size = (found - exact).norm(), exact.norm()
    return float(error / size) if error else 0.0


def _affordable(kernel: Kernel, x: Inputs, work: float) -> int:
    """The most of the samples whose exact Gram matrix takes no more work."""
    one = kernel.cost(batches.take(x, slice(1)))
    by_work = (2 * work / max(one.work, 1)) ** 0.5  # it is symmetric
    rows = math.prod(kernel.output_positions(x) or ()) if one.is_modal else one.rows
    by_rows = max(_MOST_ROWS / rows, _ENOUGH_SAMPLES * (rows <= _MOST_ROWS / 4))
    return int(min(by_work, by_rows, batches.count(x)))


def _smaller(x: Inputs) -> Iterator[Inputs]:
    """The middles of images or sequences, at half the length each time, or coarser functions."""
    yield from coarser_functions(x)
    while isinstance(x, Tensor) and max(x.shape[2:], default=0) >= 8:
        middles = (slice(n // 4, n // 4 + n // 2) if n >= 8 else slice(n) for n in x.shape[2:])
        yield (x := x[(..., *middles)])


def _smaller_clouds(x: Inputs, is_compact: bool) -> Iterator[Inputs]:
    """Parts of scans or thinned shapes, with half the points each time."""
    most = min(max(batches.cloud_sizes(x)), _MOST_ROWS)
    while (most := most // 2) >= _FEWEST_POINTS:
        yield batches.cut_clouds(x, most, is_compact)
