"""Ridge regression on a Gram matrix, and the choice of its ridge."""

import logging
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.inference.posterior import Solution
from zoo.inference.scale import Number
from zoo.inference.system import Factored, System, relative_size
from zoo.kernels.gram.store.gram import StoredGram
from zoo.kernels.gram.structured import Gram, eigh

CANDIDATES = [10.0**power for power in range(-9, 2)]

_LARGEST = 1e8  # ridge for rollouts, which shrinks even so many rows
_ROWS = 256  # of a Gram matrix, in which copies are looked for at a time

_log = logging.getLogger(__name__)

Validation = tuple[Tensor | Gram, Tensor]
"""The kernel from other samples to the support, and their targets."""


def solve(
    system: System,
    y: Tensor,
    ridge: Number | None,
    noise: Number | None = None,
    validation: Validation | None = None,
) -> Solution:
    """Fit targets shaped `[rows, outputs]`, with a relative ridge or an absolute noise.

    Without either, the ridge is the one with the least squared error on `validation`. Without that
    it is chosen by leave-one-out or, for a stored matrix or where samples have many rows, on the
    last fifth of them.
    """
    has_intercept = system.has_intercept
    if ridge is None and noise is None:
        ridge = _chosen(system, y, validation)
    factored, ridge = _factored(system, *system.scale.ridge_and_penalty(ridge, noise))
    coefficients = factored.inverse(y)
    with torch.no_grad():
        fitted = system.targets(coefficients, factored.penalty)
        fitted, wanted = (less_intercept(part[system.kept], has_intercept) for part in (fitted, y))
        residual = relative_size(fitted - wanted, wanted)
    return Solution(
        ridge,
        factored.penalty,
        coefficients,
        system.intercept(y, coefficients),
        system.inverses.method,
        residual,
        has_intercept,
        system.kept,
        signal=system.scale.signal,
        note=system.inverses.note,
        factored=factored,
        weights=system.weights if system.is_weighted else None,
    )


def _factored(system: System, ridge: float, penalty: Any) -> tuple[Factored, float]:
    """Raise the ridge until the matrix is positive definite."""
    scale, growth = system.scale, 1.0
    is_rough = isinstance(system.whole, StoredGram) and system.whole.index.dtype == "float32"
    while (factored := system.factored(growth * penalty)) is None:
        if growth * penalty > 1e-2 * scale.size:
            raise ValueError("The Gram matrix is not positive semi-definite: check the kernel")
        # Each try on a large float32 matrix takes long, so the next outweighs its rounding.
        growth = max(10 * growth, scale.negligible(1e-5, 1e-2) / penalty if is_rough else 0)
    if growth > 1:
        message = f"The Gram matrix is singular, so the ridge rose to {growth * ridge:g}"
        warnings.warn(message, stacklevel=2)
    return factored, growth * ridge


def less_intercept(y: Tensor, has_intercept: bool) -> Tensor:
    return y - y.mean(0) if has_intercept else y


@torch.no_grad()
def _chosen(system: System, y: Tensor, validation: Validation | None) -> float:
    if validation:
        return _by_validation(system, y, *validation)
    if isinstance(system.whole, Tensor) and len(y) > 1:
        return _by_leave_one_out(system, y[system.kept])
    # A stored matrix does not know its samples.
    sizes = [1] * len(y) if isinstance(system.whole, Tensor | StoredGram) else system.whole.rows
    if (held := system.last_samples(sizes)) is None:
        return 0.0
    held_out = y.masked_fill(~held[:, None], math.nan)
    return _by_validation(system.without(held), y, system.whole, held_out)


def _by_validation(system: System, y: Tensor, cross: Tensor | Gram, y_val: Tensor) -> float:
    def error(ridge: float) -> float:
        if (factored := system.factored(ridge * system.scale.unit)) is None:
            return math.inf
        coefficients = factored.inverse(y)
        return squared_error(cross, y_val, coefficients, system.intercept(y, coefficients))

    candidates = system.scale.candidates
    return by_descending(candidates, error) if system.is_costly else min(candidates, key=error)


def squared_error(
    cross: Tensor | Gram, y: Tensor, coefficients: Tensor, intercept: Tensor
) -> float:
    return (cross @ coefficients + intercept - y)[~y.isnan()].square().sum().item()


def by_descending(candidates: list[float], error: Callable[[float], float]) -> float:
    """From the largest, until one gains less than 0.1%: the smallest cost most steps."""
    best, least = candidates[-1], math.inf
    for ridge in reversed(candidates):
        try:
            found = error(ridge)
        except ArithmeticError as reason:
            warnings.warn(f"The search for a ridge ends above {ridge:g}. {reason}", stacklevel=2)
            break
        _log.info("A ridge of %g has a held-out squared error of %.6g", ridge, found)
        best = ridge if found < least else best
        if not found < 0.999 * least:
            break
        least = found
    return best


def by_rollouts(least: float, error: Callable[[float], float]) -> float:
    """Raise the ridge that is best for one step to the one that is best for many.

    A small ridge leans on directions in which the training inputs hardly vary. A rollout's own
    errors do lie along them, and are amplified by each step. So the ridge acts as noise on the
    inputs would, and must grow with the rows. An error of 1 or more has diverged.
    """
    errors: dict[int, float] = {}

    def ridge(half_decades: int) -> float:
        return least * 10 ** (half_decades / 2)

    def tried(at: int) -> float:
        if at not in errors:
            errors[at] = error(ridge(at))
            _log.info("A ridge of %g has a rollout error of %.6g", ridge(at), errors[at])
        return errors[at]

    # The error may be flat over many decades, so only a clear rise ends the search.
    for at in range(0, round(2 * math.log10(_LARGEST / least)) + 1, 4):
        if 1.2 * min(errors.values(), default=math.inf) < min(tried(at), 1.2):
            break
    best = min(errors, key=lambda at: (errors[at], -at if math.isinf(errors[at]) else at))
    for step in 2, 1:
        best = min([best, max(best - step, 0), best + step], key=tried)
    is_at_edge = best > 0 and tried(best - 1) >= 1 > tried(best)  # where other starts may diverge
    return ridge(best + is_at_edge)


def _by_leave_one_out(system: System, y: Tensor) -> float:
    """Leave each sample out with its copies, which would otherwise predict it without any ridge.

    With u their mask and P as in `Factored`, their mean residual is u^T P y / u^T P u.
    """
    gram, scale = system.gram.dense(), system.scale
    groups, count = _copies(gram, scale.negligible(1e-7, 1e-6))
    weights = system.weights[system.kept]
    roots, sizes = weights.sqrt()[:, None], weights.new_zeros(count).index_add_(0, groups, weights)
    if system.has_intercept:
        # Less a constant, the direction of the intercept comes first, and is dropped.
        gram = (gram - system.means).sub_(system.means[:, None] - system.mean(system.means))
        spectrum, vectors = eigh(gram.sub_(scale.unit).mul_(roots).mul_(roots.T))
        spectrum, vectors, y = spectrum[1:], vectors[:, 1:], y - system.mean(y)
    else:
        spectrum, vectors = eigh((gram * roots).mul_(roots.T) if system.is_weighted else gram)
    del gram
    spectrum, vectors = spectrum / scale.unit, vectors.mul_(roots)
    rotated = vectors.T @ y
    if count < len(y):
        vectors = vectors.new_zeros(count, len(spectrum)).index_add_(0, groups, vectors)
    squares = vectors.square()

    def error(ridge: float) -> float:
        if ridge < -2 * spectrum[0]:  # within the Gram matrix's own rounding
            return math.inf
        inverse = 1 / (spectrum[:, None] + ridge)
        residuals = vectors @ (inverse * rotated) / (squares @ inverse)
        return (residuals.square() * sizes[:, None]).sum().item()

    return min([ridge * step for ridge in scale.candidates for step in (1, 10**0.5)], key=error)


def _copies(gram: Tensor, tolerance: float) -> tuple[Tensor, int]:
    """Return each row's group of rows within a squared distance, and the number of groups.

    Where all are alike, each is a group of its own, since some must be left to fit on.
    """
    diagonal, firsts = gram.diagonal(), []
    for rows, own in zip(gram.split(_ROWS), diagonal.split(_ROWS), strict=True):
        firsts.append((own[:, None] + diagonal - 2 * rows <= tolerance).byte().argmax(1))
    if not (first := torch.cat(firsts)).any():
        first = torch.arange(len(gram), device=gram.device)
    distinct, groups = first.unique(return_inverse=True)
    return groups, len(distinct)
