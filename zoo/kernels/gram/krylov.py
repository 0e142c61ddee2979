"""Solves and eigenpairs of a symmetric, positive semidefinite matrix that only gives products."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.linalg import eigvalsh_tridiagonal, solve_banded
from torch import Tensor

Product = Callable[[Tensor], Tensor]

_SPARE = 4  # vectors beyond those asked for, which widen the gap that sets the rate
_BLOCKS = 8  # in the basis, before it is cut back to the best half
_ROUNDS = 200


class Lanczos:
    """Lanczos's method: K Q = Q T + b q e^T, with Q orthonormal and T tridiagonal.

    One Q serves every shift r, since (K + r)^-1 y = Q (T + r)^-1 Q^T y. Conjugate gradients would
    hold less, but in float32 they lose their orthogonality to an NTK's few large eigenvalues.

    Args:
        times: Multiplies a vector by K.
        y: The right side, which is the first column of Q.
        steps: The most columns of Q.

    Attributes:
        size: The norm of y.
    """

    def __init__(self, times: Product, y: Tensor, steps: int) -> None:
        self._times, self.size = times, y.norm().item()
        self._basis = y.new_empty(min(steps, len(y)) + 1, len(y))
        self._basis[0] = y / (self.size or 1.0)
        self._diagonal: list[float] = []
        self._beside: list[float] = []

    @property
    def steps(self) -> int:
        return len(self._diagonal)

    @property
    def top_eigenvalue(self) -> float:
        return float(eigvalsh_tridiagonal(self._diagonal, self._beside[:-1])[-1])

    def vector(self, coefficients: np.ndarray) -> Tensor:
        """Return Q c."""
        return torch.as_tensor(coefficients).to(self._basis) @ self._basis[: len(coefficients)]

    def residual(self, coefficients: np.ndarray, shift: float) -> np.ndarray:
        """Return (T + shift) c - Q^T y."""
        beside = np.array(self._beside[:-1])
        residual = (np.array(self._diagonal) + shift) * coefficients
        residual[1:] += beside * coefficients[:-1]
        residual[:-1] += beside * coefficients[1:]
        residual[0] -= self.size
        return residual

    def solve(self, shift: float, tolerance: float, fewest: int = 1) -> tuple[np.ndarray, bool]:
        """Return c with (K + shift) Q c = y, and whether the relative tolerance was reached."""
        while True:
            if count := self.steps:
                bands = [[0, *self._beside[:-1]], np.add(self._diagonal, shift), self._beside]
                solution = solve_banded((1, 1), np.array(bands), self.size * np.eye(1, count)[0])
                rounding = torch.finfo(self._basis.dtype).eps * max(self._diagonal)
                is_whole = count == self._basis.shape[1] or self._beside[-1] <= rounding
                is_near = abs(self._beside[-1] * solution[-1]) <= tolerance * self.size
                if is_whole or (is_near and count >= fewest) or count + 1 == len(self._basis):
                    return solution, bool(is_whole or is_near)
            self._extend()

    def _extend(self) -> None:
        basis = self._basis[: self.steps + 1]
        image = self._times(basis[-1])
        self._diagonal.append((basis[-1].double() @ image.double()).item())
        for _ in range(2):  # once leaves what cancellation has lost
            image = image - (basis @ image) @ basis
        self._beside.append(image.norm().item())
        self._basis[self.steps] = image / (self._beside[-1] or 1.0)


def top_eigenpairs(times: Product, k: int, like: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues, falling, and their eigenvectors as columns.

    It is a block method with thick restarts. One vector alone would find a repeated eigenvalue
    once, and a network's outputs repeat most of them, or nearly so.

    Args:
        times: Multiplies `[rows, columns]` by K.
        k: The number of pairs.
        like: A vector of K's size, type and device.
        tolerance: The largest |K v - lambda v| / lambda, where rounding allows it.
    """
    block, eps = min(k + _SPARE, len(like)), torch.finfo(like.dtype).eps
    new = torch.randn(len(like), block, generator=torch.Generator().manual_seed(0)).to(like)
    basis = images = like.new_empty(len(like), 0)
    for _ in range(_ROUNDS):
        new = torch.linalg.qr(torch.cat([basis, new], 1)).Q[:, basis.shape[1] :]
        basis, images = torch.cat([basis, new], 1), torch.cat([images, times(new)], 1)
        projected = basis.double().T @ images.double()
        values, turn = (
            part.flip(-1).to(like) for part in torch.linalg.eigh((projected + projected.T) / 2)
        )
        turn = turn[:, : block * _BLOCKS // 2] if len(turn) >= block * _BLOCKS else turn
        basis, images = basis @ turn, images @ turn
        residuals = images[:, :block] - values[:block] * basis[:, :block]
        is_open = residuals.norm(dim=0) > tolerance * values[:block].abs() + 30 * eps * values[0]
        if not is_open[:k].any() or basis.shape[1] == len(like):
            return values[:k].clamp(min=0), basis[:, :k]
        new = residuals[:, is_open]
    raise ArithmeticError("The eigenvectors have not converged. Raise the tolerance.")
