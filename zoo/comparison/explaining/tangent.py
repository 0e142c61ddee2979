"""Ridge regression with a finite network's NTK, K = J J^T, which is never formed.

K has a row for each output of each sample. Its mean over the outputs would be smaller, but is not
the kernel by which this network learns. Lanczos's method gives K Q = Q T + b q e^T, with Q
orthonormal and T tridiagonal, and one Q serves every ridge: (K + r)^-1 y = Q (T + r)^-1 Q^T y.
An intercept centres y, and K on both sides.
"""

import math

import numpy as np
import torch
from scipy.linalg import eigvalsh_tridiagonal, solve_banded
from torch import Tensor

from zoo.comparison.explaining.network import Examples, Function, Network
from zoo.inference.ridge import CANDIDATES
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
        self._size = (y := train.less_intercept(train.y)).norm().item()
        self._basis = train.y.new_empty(min(iterations, len(train.y)) + 1, len(train.y))
        self._basis[0] = y / self._size
        self._diagonal: list[float] = []
        self._beside: list[float] = []
        self.error, size = math.inf, validation.less_intercept(validation.y).norm().item() or 1.0
        tolerance = _RESIDUAL
        with progress_bar("Finite NTK", unit=" iterations") as self._bar:
            for candidate in CANDIDATES[::-1] if ridge is None else [max(ridge, CANDIDATES[0])]:
                while True:  # a smaller error asks for a smaller residual
                    solution, self.converged = self._solve(candidate * scale, tolerance)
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
                    unfitted = candidate * scale * np.linalg.norm(solution) / self._size
                    if unfitted < 0.5 or not error < _SLIGHT_RISE * self.error:
                        break
                if not self.converged:
                    break
        if self.error == math.inf:
            raise FloatingPointError("The finite NTK's predictions are not finite")
        self.solution = np.pad(self.solution, (0, self.iterations - len(self.solution)))

    @property
    def iterations(self) -> int:
        return len(self._diagonal)

    @property
    def top_eigenvalue(self) -> float:
        return float(eigvalsh_tridiagonal(self._diagonal, self._beside[:-1])[-1])

    def predictor(self, coefficients: np.ndarray) -> Function:
        """K(x, training samples) Q coefficients, plus the intercept that goes with them."""
        dual = torch.as_tensor(coefficients).to(self._basis) @ self._basis[: len(coefficients)]
        direction = self._network.pulled(self._weights, self._train, dual)
        return self._train.with_intercept(self._network.pushed(self._weights, direction))

    def residual(self, coefficients: np.ndarray) -> np.ndarray:
        """(T + penalty) c - Q^T y: the ridge objective's gradient in the weights is J^T Q of it."""
        beside = np.array(self._beside[:-1])
        residual = (np.array(self._diagonal) + self.penalty) * coefficients
        residual[1:] += beside * coefficients[:-1]
        residual[:-1] += beside * coefficients[1:]
        residual[0] -= self._size
        return residual

    @property
    def least_objective(self) -> float:
        """Of |J w - y|^2 / 2 + penalty |w|^2 / 2."""
        return self.penalty * self._size * self.solution[0] / 2

    def _solve(self, penalty: float, tolerance: float) -> tuple[np.ndarray, bool]:
        while True:
            if count := self.iterations:
                bands = [[0, *self._beside[:-1]], np.add(self._diagonal, penalty), self._beside]
                solution = solve_banded((1, 1), np.array(bands), self._size * np.eye(1, count)[0])
                rounding = torch.finfo(self._basis.dtype).eps * max(self._diagonal)
                is_whole = count == len(self._train.y) or self._beside[-1] <= rounding
                is_near = abs(self._beside[-1] * solution[-1]) <= tolerance * self._size
                if is_whole or (is_near and count >= _FEWEST) or count + 1 == len(self._basis):
                    return solution, bool(is_whole or is_near)
            self._extend()

    def _extend(self) -> None:
        basis = self._basis[: self.iterations + 1]
        direction = self._network.pulled(self._weights, self._train, basis[-1])
        image = self._train.outputs(self._network.pushed(self._weights, direction))
        for _ in range(2):  # once leaves what cancellation has lost
            image = self._train.less_intercept(image - (basis @ image) @ basis)
        self._diagonal.append(direction.double().square().sum().item())
        self._beside.append(image.norm().item())
        self._basis[self.iterations] = image / (self._beside[-1] or 1.0)
        self._bar.update()
