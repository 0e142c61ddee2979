"""Conjugate gradients, for a Gram matrix that is never in memory as a whole."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from zoo.inference.landmarks import Features, landmarks_among
from zoo.inference.solvers.exact import ExactSolver
from zoo.inference.system import Inverses, relative_size
from zoo.kernels.gram.store.gram import Among
from zoo.kernels.gram.structured import DenseGram, Gram, Inverse, conjugate_gradients
from zoo.runtime.progress import progress_bar

STEPS = 2000


class ConjugateGradients(ExactSolver):
    """Iterate to the `tolerance`, preconditioned by Nystrom's approximation on the `landmarks`."""

    name = "cg"
    passes = ", then a pass over the tiles for each step,"

    def inverses(self, gram: Gram, has_intercept: bool) -> Inverses:
        rows, matrix = gram.shape[0], gram.dense() if isinstance(gram, DenseGram) else gram
        self.fitting(rows, gram.device)
        solved = Centred(matrix) if has_intercept else matrix
        iterative = Iterative(solved, self.options.tolerance, self._rank(rows))
        note = "Conjugate gradients solved the {kind} to a relative residual of {residual:.1e}."
        return Inverses(self.name, iterative.inverse, is_iterative=True, note=note)

    def solve_bytes(self, rows: int) -> int:
        return 8 * self._rank(rows) * (rows + 8 * self._rank(rows))

    def _rank(self, rows: int) -> int:
        return min(self.options.landmarks, rows // 4 + 1)


class Centred:
    """H K H plus a constant of its own size, which keeps it definite. H is I - 1 1^T / n.

    The constant of K is taken off each entry, as it would otherwise round the products.
    """

    def __init__(self, gram: Any) -> None:
        self.shape = gram.shape
        ones = torch.ones(gram.shape[0], dtype=torch.float64, device=gram.device)
        self._rest = _less(gram, (gram @ ones).mean().item() / len(ones))
        self._means = self._rest @ ones / len(ones)
        self._constant = self._rest.diagonal().mean().clamp(min=0) + self._means.mean()

    def __matmul__(self, y: Tensor) -> Tensor:
        sums = (self._constant - self._means[:, None]) * y.sum(0)
        return self._rest @ y - self._means @ y + sums

    def __getitem__(self, where: tuple[Any, Any]) -> Tensor:
        rows, columns = where
        return self._rest[where] - self._means[rows, None] + (self._constant - self._means[columns])

    def diagonal(self) -> Tensor:
        return self._rest.diagonal() - 2 * self._means + self._constant


def _less(gram: Any, constant: float) -> Any:
    if isinstance(gram, Among):
        return replace(gram, whole=_less(gram.whole, constant))
    return gram - constant if isinstance(gram, Tensor) else replace(gram, offset=constant)


class Iterative:
    """The preconditioner is Nystrom's approximation, plus the mean eigenvalue of what it leaves."""

    def __init__(self, gram: Any, tolerance: float, rank: int) -> None:
        self.gram, self.tolerance, count = gram, tolerance, gram.shape[0]
        picked = landmarks_among(count, rank)
        self.features = Features(gram[:, picked], picked)
        left_out = gram.diagonal().sum() - self.features.spectrum.sum()
        self.floor = max(left_out.item() / count, 1e-8 * self.features.scale.size)

    def inverse(self, noise: float) -> Inverse:
        return partial(self.solve, noise)

    def solve(self, noise: float, y: Tensor) -> Tensor:
        """Until each column's residual is within the tolerance, relative to that column of y."""

        def times(x: Tensor) -> Tensor:
            return self.gram @ x + noise * x

        steps = conjugate_gradients(times, partial(self._precondition, noise), y)
        with progress_bar("Conjugate gradients", unit=" steps", shown=True) as bar:
            for x, running, _ in islice(steps, STEPS):
                # The running residual drifts from the true one, which costs a further pass.
                if (residual := relative_size(running, y)) <= self.tolerance:
                    if (residual := relative_size(y - times(x), y)) <= self.tolerance:
                        return x
                    if relative_size(running, y) < 1e-3 * self.tolerance:
                        break
                if not residual < 1 / self.tolerance:  # as on a matrix that is not definite
                    break
                bar.set_postfix_str(f"residual {residual:.1e}", refresh=False)
                bar.update()
        raise ArithmeticError(
            f"Conjugate gradients have not converged: the residual is {residual:.1e}, and the "
            f"tolerance {self.tolerance:g}. Raise the ridge, the tolerance or the landmarks."
        )

    def _precondition(self, noise: float, r: Tensor) -> Tensor:
        """(F F^T + shift)^-1 r, by Woodbury's identity."""
        features, shift = self.features, self.floor + noise
        return (r - features.columns @ features.weights(features.project(r), shift)) / shift
