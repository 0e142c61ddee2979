"""Ridge regression on a Gram matrix in float64. A ridge is relative to the mean diagonal."""

import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.inference.iterative import relative_size
from zoo.inference.nystrom import Features, landmarks_among
from zoo.inference.solver import Solver
from zoo.kernels.grams import DenseGram, Gram, Inverse, span
from zoo.kernels.store.gram import Among, StoredGram

SMALLEST_RIDGE = 1e-10
"""Below it, duplicate samples would leave the solution to rounding errors."""

CANDIDATES = [10.0**power for power in range(-9, 2)]
_HELD_OUT = 0.2
_FLOAT32_RIDGE = 1e-5  # outweighs the rounding of a large float32 matrix

_log = logging.getLogger(__name__)

Validation = tuple[Tensor | Gram, Tensor]
"""The kernel from other samples to the support, and their targets."""


class Solution(NamedTuple):
    ridge: float
    coefficients: Tensor
    method: str
    inverse: Inverse | None = None
    residual: float | None = None
    """|(gram + ridge) coefficients - y| / |y|, of the worst output. Nystrom's has neither."""


def solve(
    gram: Tensor | Gram,
    y: Tensor,
    ridge: float | None,
    solver: Solver,
    validation: Validation | None = None,
    noise: float | None = None,
) -> Solution:
    """(gram + ridge)^-1 y, for y shaped [rows, outputs]. Rows with a NaN are left out.

    `gram` is the kernel from the training samples to the solver's support. A ridge of None is the
    one with the least squared error on `validation`. Without that it is chosen by leave-one-out or,
    for a stored matrix or where samples have many rows, on the last fifth of them. A `noise` is an
    absolute ridge.
    """
    for name, value in (("ridge", ridge), ("noise", noise)):
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {value}")
    if solver.is_approximate:
        return _approximate(gram, y, ridge, validation, noise)
    if ridge is None and noise is None and not validation:
        is_held = isinstance(gram, Tensor)
        ridge = _by_leave_one_out(gram, y) if is_held else _by_holding_out(gram, y, solver)  # type: ignore[arg-type]
    problem = _Problem(gram, y, solver)
    if noise is not None:
        ridge = noise / problem.scale
    if ridge is None:
        assert validation is not None
        ridge = problem.best_ridge(*validation)
    used = ridge = max(ridge, SMALLEST_RIDGE)
    is_rough = isinstance(gram, StoredGram) and gram.index.dtype == "float32"
    while (inverse := problem.inverse(used)) is None:
        if used > 1e-2:
            raise ValueError("The Gram matrix is not positive semi-definite: check the kernel")
        used = max(10 * used, _FLOAT32_RIDGE * is_rough)  # there, each try takes long
    if used > ridge:
        warnings.warn(f"The Gram matrix is singular, so the ridge rose to {used:g}", stacklevel=3)
    coefficients = inverse(y)
    x, b = coefficients[problem.kept], y[problem.kept]
    residual = relative_size(problem.gram @ x + used * problem.scale * x - b, b)
    return Solution(used, coefficients, problem.method, inverse, residual)


def inverse_of(gram: Tensor | Gram, has_target: Tensor, ridge: float, solver: Solver) -> Inverse:
    """That of an earlier `solve`, from the same matrix and the ridge that it used."""
    y = torch.where(has_target, 0.0, math.nan)[:, None]
    if (inverse := _Problem(gram, y, solver).inverse(ridge)) is None:
        raise ValueError(f"The Gram matrix is too near singular for a ridge of {ridge:g}")
    return inverse


class _Problem:
    """A Gram matrix without the rows that have no target."""

    def __init__(self, gram: Tensor | Gram, y: Tensor, solver: Solver) -> None:
        self.y, self.kept = y, ~y.isnan().any(1)
        if not self.kept.any():
            raise ValueError("No training sample has a target")
        is_stored, rows = isinstance(gram, StoredGram), self.kept.nonzero()
        if isinstance(gram, StoredGram) and not self.kept.all():
            gram = Among(gram, rows[:, 0].cpu())
        elif not self.kept.all():
            gram = (gram if isinstance(gram, Tensor) else gram.dense())[rows, rows.T]
        self.gram = DenseGram(gram, [], []) if isinstance(gram, Tensor) else gram
        self.scale = self.gram.diagonal().mean().item() or 1.0
        self.method, self._inverse = solver.inverses(self.gram)
        self._is_costly = is_stored or self.method == "cg"

    def inverse(self, ridge: float) -> Inverse | None:
        inverse = self._inverse(ridge * self.scale)
        return (
            inverse if inverse is None or self.kept.all() else partial(_on_rows, inverse, self.kept)
        )

    def best_ridge(self, cross: Tensor | Gram, y_val: Tensor) -> float:
        def error(ridge: float) -> float:
            inverse = self.inverse(ridge)
            return math.inf if inverse is None else _error(cross, y_val, inverse(self.y))

        return _by_descending(error) if self._is_costly else min(CANDIDATES, key=error)


def _approximate(
    columns: Any, y: Tensor, ridge: float | None, validation: Validation | None, noise: float | None
) -> Solution:
    features = Features(columns, landmarks_among(*columns.shape))
    projected = features.project(y)

    def error(ridge: float) -> float:
        if validation:
            return _error(*validation, features.weights(projected, ridge * features.scale))
        return features.cross_validation_error(projected, y, ridge * features.scale)

    if noise is not None:
        ridge = noise / features.scale
    ridge = min(CANDIDATES, key=error) if ridge is None else max(ridge, SMALLEST_RIDGE)
    return Solution(ridge, features.weights(projected, ridge * features.scale), "nystrom")


def _error(cross: Tensor | Gram, y: Tensor, coefficients: Tensor) -> float:
    return (cross @ coefficients - y)[~y.isnan()].square().sum().item()


def _by_descending(error: Callable[[float], float]) -> float:
    """From the largest, until one gains less than 0.1%: the smallest cost most steps."""
    best, least = CANDIDATES[-1], math.inf
    for ridge in reversed(CANDIDATES):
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


def _on_rows(inverse: Inverse, kept: Tensor, y: Tensor) -> Tensor:
    return torch.zeros_like(y).index_put((kept,), inverse(y[kept]))


def _by_holding_out(gram: Gram, y: Tensor, solver: Solver) -> float:
    if (count := len(y) if isinstance(gram, StoredGram) else len(gram.rows)) == 1:
        return SMALLEST_RIDGE
    cut = count - math.ceil(_HELD_OUT * count)
    if isinstance(gram, StoredGram):
        is_held = torch.arange(count, device=y.device)[:, None] >= cut
        problem = _Problem(gram, y.masked_fill(is_held, math.nan), solver)
        return problem.best_ridge(gram, y.masked_fill(~is_held, math.nan))
    train, held = slice(cut), slice(cut, count)
    problem = _Problem(gram.between(train, train), y[span(gram.rows, train)], solver)
    return problem.best_ridge(gram.between(held, train), y[span(gram.rows, held)])


def _by_leave_one_out(gram: Tensor, y: Tensor) -> float:
    """Leaving sample i out gives the residual (A y)_i / A_ii, with A = (gram + ridge)^-1."""
    if len(y) == 1:
        return SMALLEST_RIDGE
    spectrum, vectors = torch.linalg.eigh(gram)
    spectrum = spectrum / (spectrum.mean().item() or 1.0)
    rotated, squares = vectors.T @ y, vectors.square()

    def error(ridge: float) -> float:
        if ridge < -2 * spectrum[0]:  # within the Gram matrix's own rounding
            return math.inf
        inverse = 1 / (spectrum[:, None] + ridge)
        return (vectors @ (inverse * rotated) / (squares @ inverse)).square().sum().item()

    return min([ridge * step for ridge in CANDIDATES for step in (1, 10**0.5)], key=error)
