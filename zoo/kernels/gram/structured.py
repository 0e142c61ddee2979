"""Structured Gram matrices and their linear algebra. Rows go by sample, then by position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Self

import scipy.linalg
import torch
from torch import Tensor

from zoo.runtime.memory import require_memory

Inverse = Callable[[Tensor], Tensor]
"""Applies (gram + noise)^-1 to [rows, columns]."""

_CG_TOLERANCE = 1e-11
_CG_STEPS = 500
_MOST_ROWS = 32_766  # torch asks LAPACK for 2 n^2 + 6 n + 1 numbers, and counts them in 32 bits


class Gram(ABC):
    """A matrix that can multiply, solve and turn dense, without being dense where it need not.

    A subclass gives `shape`, `device`, `dense`, `diagonal` and `_times`, and overrides `inverse`
    where its structure has a cheaper one than Cholesky's.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    def __matmul__(self, y: Tensor) -> Tensor:
        """For y shaped [columns] or [columns, k]."""
        return self._times(y.reshape(self.shape[1], -1)).reshape(-1, *y.shape[1:])

    def solve(self, y: Tensor, noise: float) -> Tensor:
        """(gram + noise I)^-1 y, for the Gram matrix of one set of samples."""
        if (inverse := self.inverse(noise)) is None:
            raise ValueError(f"The Gram matrix is too near singular for a noise of {noise:g}")
        return inverse(y.reshape(self.shape[0], -1)).reshape(y.shape)

    def inverse(self, noise: float) -> Inverse | None:
        """Return the map (gram + noise I)^-1, or None where that is not positive definite."""
        return DenseGram(self.dense(), [], []).inverse(noise)

    @property
    def rows(self) -> list[int]:
        """The number of each left sample's rows."""
        return [1] * self.shape[0]

    @abstractmethod
    def dense(self) -> Tensor: ...

    @abstractmethod
    def diagonal(self) -> Tensor: ...

    @abstractmethod
    def _times(self, y: Tensor) -> Tensor:
        """Multiply by `[columns, k]`."""


@dataclass(frozen=True, eq=False)
class DenseGram(Gram):
    matrix: Tensor
    left_rows: list[int]
    right_rows: list[int]

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    @property
    def rows(self) -> list[int]:
        return self.left_rows

    def dense(self) -> Tensor:
        return self.matrix

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def inverse(self, noise: float) -> Inverse | None:
        size = self.matrix.nbytes * (1 + self.matrix.requires_grad)
        require_memory(size, self.device, f"Factoring {len(self.matrix):,} rows")
        factor = self.matrix.clone().T  # the order that LAPACK factors in place
        factor.diagonal().add_(noise)
        if factor.requires_grad:
            factor, failed = torch.linalg.cholesky_ex(factor)
        else:
            failed = torch.empty((), dtype=torch.int32, device=factor.device)
            torch.linalg.cholesky_ex(factor, out=(factor, failed))
        return None if failed else partial(_by_cholesky, factor)

    def between(self, left: slice, right: slice) -> Self:
        """Return the part between some of the left samples and some of the right."""
        part = self.matrix[span(self.left_rows, left), span(self.right_rows, right)]
        return type(self)(part, self.left_rows[left], self.right_rows[right])

    def _times(self, y: Tensor) -> Tensor:
        return self.matrix @ y


@dataclass(frozen=True, eq=False)
class ModalGram(Gram):
    """G[(i, t), (j, u)] = sum_m samples[m, i, j] left[t, m] right[u, m].

    With one matrix of samples for all modes it is the Kronecker product of that and left right^T.
    """

    samples: Tensor
    """[1 or modes, n1, n2]."""
    left: Tensor
    """The basis at the left samples' points, [points, modes]."""
    right: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.samples.shape[1] * len(self.left), self.samples.shape[2] * len(self.right)

    @property
    def device(self) -> torch.device:
        return self.samples.device

    @property
    def rows(self) -> list[int]:
        return [len(self.left)] * self.samples.shape[1]

    def dense(self) -> Tensor:
        (rows, columns), samples = self.shape, self.samples
        what = f"A dense {rows:,} by {columns:,} Gram matrix"
        require_memory(2 * rows * columns * samples.itemsize, samples.device, what)
        if len(samples) == 1:
            return torch.kron(samples[0].contiguous(), self.left @ self.right.T)
        rows_of = ((k.T[None] * self.left[:, None]) @ self.right.T for k in samples.unbind(1))
        return torch.cat([part.flatten(1) for part in rows_of])

    def diagonal(self) -> Tensor:
        own = self.samples.diagonal(dim1=1, dim2=2).expand(self.left.shape[1], -1)
        return (own.T @ (self.left * self.right).T).flatten()

    def variance(self) -> Tensor:
        """Return the mean diagonal, once each position is centred over the samples."""
        centred = self.samples.diagonal(dim1=1, dim2=2).mean(1) - self.samples.mean((1, 2))
        return (centred * (self.left * self.right).mean(0)).sum()

    def between(self, left: slice, right: slice) -> Self:
        return replace(self, samples=self.samples[:, left, right])

    def inverse(self, noise: float) -> Inverse | None:
        if len(self.samples) > 1 and self._sizes.min() < 1e-8 * self._sizes.max():
            # The points cannot tell some modes apart, so the modes' problems do not separate.
            return super().inverse(noise)
        spectra, _ = self._eigen
        if (spectra.amin() * self._sizes.max() ** 2 + noise) <= 0:
            return None
        return partial(self._solve, noise)

    def _times(self, y: Tensor) -> Tensor:
        by_mode = _to_modes(self.right, y, self.samples.shape[2])
        return _from_modes(self.left, _by_mode(self.samples, by_mode))

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        return eigh(self.samples)

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        return torch.linalg.svd(self.left, full_matrices=False)

    @property
    def _sizes(self) -> Tensor:
        """The basis's singular values, with a zero for each mode beyond the number of points."""
        sizes = self._svd[1]
        return torch.nn.functional.pad(sizes, (0, self.left.shape[1] - len(sizes)))

    def _solve(self, noise: float, y: Tensor) -> Tensor:
        """With left = U S V^T, the matrix is `noise` alone outside the span of U."""
        (spectra, vectors), (u, s, vt) = self._eigen, self._svd
        inside = _to_modes(u, y, self.samples.shape[1])

        def shifted_inverse(shifts: Tensor, z: Tensor) -> Tensor:
            scaled = _by_mode(vectors.mT, z) / (spectra + shifts[:, None])[..., None]
            return _by_mode(vectors, scaled)

        if len(self.samples) == 1:
            scaled = _by_mode(vectors.mT, inside) / (s[:, None] ** 2 * spectra + noise)[..., None]
            solved = _by_mode(vectors, scaled)
        else:
            # For b = left^T x: (samples + noise (left^T left)^-1) b = left^+ y. The modes are
            # coupled only as far as the basis fails to be orthogonal on the points.
            back = vt.T / s
            coupling = noise * back @ back.T
            b = _coupled_solve(
                lambda z: _by_mode(self.samples, z) + torch.tensordot(coupling, z, 1),
                partial(shifted_inverse, coupling.diagonal()),
                torch.tensordot(back, inside, 1),
            )
            solved = torch.tensordot(back.T, b, 1)
        return _from_modes(u, solved) + (y - _from_modes(u, inside)) / noise


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of `[..., n, n]`, as torch does.

    A matrix beyond torch's limit goes to LAPACK's `syevr`, whose workspace is linear in n.
    """
    rows = matrices.shape[-1]
    workspace = (2 if rows <= _MOST_ROWS else 1) * rows**2  # beside the eigenvectors
    size, what = (matrices.numel() + workspace) * matrices.itemsize, f"Decomposing {rows:,} rows"
    require_memory(size, matrices.device, what)
    if rows <= _MOST_ROWS:
        return torch.linalg.eigh(matrices)
    values, vectors = scipy.linalg.eigh(matrices.cpu().numpy(), driver="evr", check_finite=False)
    return torch.from_numpy(values).to(matrices), torch.from_numpy(vectors).to(matrices)


def dense(gram: Tensor | Gram) -> Tensor:
    """Return a matrix of any structure as a tensor."""
    return gram if isinstance(gram, Tensor) else gram.dense()


def span(rows: list[int], samples: slice) -> slice:
    """The rows of some samples."""
    starts, (first, stop, _) = [0, *accumulate(rows)], samples.indices(len(rows))
    return slice(starts[first], starts[stop])


def _by_cholesky(factor: Tensor, y: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, y, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)


def _to_modes(basis: Tensor, y: Tensor, samples: int) -> Tensor:
    """[samples x points, k] to [modes, samples, k]."""
    return torch.einsum("tm,itk->mik", basis, y.unflatten(0, (samples, -1)))


def _from_modes(basis: Tensor, z: Tensor) -> Tensor:
    return torch.einsum("tm,mik->itk", basis, z).flatten(0, 1)


def _by_mode(matrices: Tensor, z: Tensor) -> Tensor:
    """Each mode's matrix, or the one for all, times [modes, samples, k]."""
    return torch.einsum("ij,mjk->mik", matrices[0], z) if len(matrices) == 1 else matrices @ z


def conjugate_gradients(
    times: Inverse, precondition: Inverse, b: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Without end: x, its residual r, and r P^-1 r. Each index of the last axis is on its own."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).flatten(0, -2).sum(0)

    x, residual, tiny = torch.zeros_like(b), b, torch.finfo(b.dtype).tiny
    direction = precondition(residual)
    size = dot(residual, direction)
    while True:
        yield x, residual, size
        image = times(direction)
        step = size / dot(direction, image).clamp(min=tiny)
        x, residual = x + step * direction, residual - step * image
        steepest, before = precondition(residual), size
        size = dot(residual, steepest)
        direction = steepest + size / before.clamp(min=tiny) * direction


def _coupled_solve(times: Inverse, precondition: Inverse, b: Tensor) -> Tensor:
    steps = conjugate_gradients(times, precondition, b)
    goal = max(_CG_TOLERANCE, 10 * torch.finfo(b.dtype).eps) ** 2 * next(steps)[2]
    for x, _, size in islice(steps, _CG_STEPS):
        if (size <= goal).all():
            return x
    raise ArithmeticError(
        "The solve has not converged: the output's basis is far from orthogonal on these points. "
        "Use fewer modes, or a dense last layer."
    )
