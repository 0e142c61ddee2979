"""Ridge regression with a finite network's NTK, K = J J^T, which is never formed.

K has a row for each output of each sample. Its mean over the outputs would be smaller, but is not
the kernel by which this network learns. One `Lanczos` basis Q serves every ridge.
An intercept centres y, and K on both sides.
"""

import math

import numpy as np
from torch import Tensor

from zoo.comparison.explaining.examples import Examples
from zoo.inference.ridge import CANDIDATES
from zoo.kernels.finite.jacobian import Function, Network
from zoo.kernels.gram.krylov import Lanczos
from zoo.runtime.progress import progress_bar

_RESIDUAL = 3e-3  # of the validation error, each relative to its targets
_LEAST_RESIDUAL = 1e-6  # near float32's rounding
_SLIGHT_RISE = 1.03
_FEWEST = 12  # iterations, for the top eigenvalue


class TangentRidge:
    """The NTK at `weights`. Ridges fall by tens, until the validation error rises.

    Args:
        scale: The mean diagonal of the kernel as it is solved, which ridges are relative to.
        ridge: One that is given, and so is not chosen.

    Attributes:
        ridge: The relative one, and `penalty` the absolute one.
        error: The norm of the error on the validation samples.
        converged: False if the iterations ran out, in the solve or in the search.
    """

    def __init__(
        self,
        network: Network,
        weights: Tensor,
        train: Examples,
        validation: Examples,
        scale: float,
        ridge: float | None,
        iterations: int,
    ) -> None:
        self._network, self._weights, self._train = network, weights, train
        self._lanczos = Lanczos(self._times, train.less_intercept(train.y), iterations)
        self.error, size = math.inf, validation.less_intercept(validation.y).norm().item() or 1.0
        tolerance = _RESIDUAL
        with progress_bar("Finite NTK", unit=" iterations") as self._bar:
            for candidate in CANDIDATES[::-1] if ridge is None else [max(ridge, CANDIDATES[0])]:
                while True:  # a smaller error asks for a smaller residual
                    solution, self.converged = self._lanczos.solve(
                        candidate * scale, tolerance, _FEWEST
                    )
                    error = validation.error(self.predictor(solution))
                    needed = max(_RESIDUAL * error / size, _LEAST_RESIDUAL)
                    if not needed < tolerance / 2:
                        break
                    tolerance = needed
                if error < self.error:
                    self.error, self.solution = error, solution
                    self.ridge, self.penalty = candidate, candidate * scale
                else:
                    # While little is fitted, a slight rise may be noise in the top modes alone.
                    unfitted = candidate * scale * np.linalg.norm(solution) / self._lanczos.size
                    if unfitted < 0.5 or not error < _SLIGHT_RISE * self.error:
                        break
                if not self.converged:
                    break
        if self.error == math.inf:
            raise FloatingPointError("The finite NTK's predictions are not finite")
        self.solution = np.pad(self.solution, (0, self.iterations - len(self.solution)))

    @property
    def iterations(self) -> int:
        return self._lanczos.steps

    @property
    def top_eigenvalue(self) -> float:
        return self._lanczos.top_eigenvalue

    def predictor(self, coefficients: np.ndarray) -> Function:
        """Return K(x, training samples) Q coefficients, plus the intercept that goes with them."""
        return self._train.with_intercept(self._function(self._lanczos.vector(coefficients)))

    def residual(self, coefficients: np.ndarray) -> np.ndarray:
        """(T + penalty) c - Q^T y: the ridge objective's gradient in the weights is J^T Q of it."""
        return self._lanczos.residual(coefficients, self.penalty)

    @property
    def least_objective(self) -> float:
        """The least value of |J w - y|^2 / 2 + penalty |w|^2 / 2."""
        return self.penalty * self._lanczos.size * self.solution[0] / 2

    def _function(self, dual: Tensor) -> Function:
        dual = self._train.less_intercept(dual)
        return self._network.pushed(
            self._weights, self._train.pulled(self._network, self._weights, dual)
        )

    def _times(self, dual: Tensor) -> Tensor:
        self._bar.update()
        return self._train.less_intercept(self._train.outputs(self._function(dual)))
