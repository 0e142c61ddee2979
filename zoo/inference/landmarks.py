"""K as K_nm K_mm^+ K_mn, from its columns at m landmark samples (Williams and Seeger, 2001)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zoo.inference.scale import Scale
from zoo.kernels.gram.store import StoredGram
from zoo.kernels.gram.structured import eigh

_ROWS = 2048


def landmarks_among(count: int, landmarks: int) -> Tensor:
    """Always the same, and at random, since data may be sorted."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order[:landmarks].sort().values


def centred(gram: Tensor) -> Tensor:
    """Return H K H, with H = I - 1 1^T / n: the kernel of features less their mean."""
    rest = gram - gram.mean(0)
    return rest.sub_(rest.mean(1, keepdim=True))


class Features:
    """F = (K_nm - `means`) `basis`, with F F^T the approximation and F^T F = diag(`spectrum`).

    Args:
        columns: K_nm, in memory or stored.
        landmarks: Their rows in it.
        has_intercept: Centre the features, and let the landmarks' weights sum to zero.
    """

    def __init__(
        self, columns: Tensor | StoredGram, landmarks: Tensor, has_intercept: bool = False
    ) -> None:
        self.columns, self.has_intercept, own = columns, has_intercept, columns[landmarks]
        self.scale = Scale(own.diagonal().mean(), own.mean(), has_intercept)
        self.means = torch.zeros_like(own[0])
        if has_intercept:
            self.means = sum((band.sum(0) for band in self._bands()), self.means) / columns.shape[0]
        sizes, vectors = eigh(centred(own) if has_intercept else own)
        # Below the first a float32 kernel's eigenvalues are rounding, which a negative one shows.
        kept = sizes > max(self.scale.negligible(1e-6, 1e-3), -2 * sizes[0].item())
        whitening = vectors[:, kept] / sizes[kept].sqrt()
        if has_intercept:  # exactly, since the kernel's constant multiplies what is left
            whitening -= whitening.mean(0)
        # Whitened first: K_mn K_nm itself would square the condition number.
        moments: Any = sum(part.T @ part for part in self._parts(whitening))
        self.spectrum, rotation = eigh(moments)
        self.basis = whitening @ rotation

    def project(self, y: Tensor) -> Tensor:
        """F^T y."""
        pairs = zip(self._bands(), y.split(_ROWS), strict=True)
        return self.basis.T @ sum(band.T @ part for band, part in pairs)

    def weights(self, projected: Tensor, noise: float) -> Tensor:
        """Of the landmarks' columns, in ridge regression on the features."""
        weights = self.basis @ (projected / (self.spectrum[:, None] + noise))
        return weights - weights.mean(0) if self.has_intercept else weights

    def cross_validation(self, projected: Tensor, y: Tensor) -> Callable[[float], float]:
        """The generalised error of a noise: |y - H y|^2 / (n - tr H)^2, where H y is the fit.

        Copies of a sample count as one, with their mean target, or they would predict each other.
        """
        groups, sizes = self._copies()
        sums = y.new_zeros(len(sizes), y.shape[1]).index_add_(0, groups, y)
        total = (sums.square() / sizes[:, None]).sum()

        def error(noise: float) -> float:
            shrunk = self.spectrum / (self.spectrum + noise)
            fitted = projected.square().sum(1) @ ((2 - shrunk) / (self.spectrum + noise))
            rest = (total - fitted).clamp(min=1e-10 * total)  # or rounding would win
            return (rest / (len(sizes) - self.has_intercept - shrunk.sum()) ** 2).item()

        return error

    def _copies(self) -> tuple[Tensor, Tensor]:
        """Return each row's group of equal rows, and the groups' sizes, by a random projection."""
        direction = torch.randn(self.columns.shape[1], 1, generator=torch.Generator())
        marks, order = torch.cat([*self._parts(direction.to(self.means))])[:, 0].sort()
        is_new = marks.diff(prepend=marks[:1]) > 1e-10 * (marks[-1] - marks[0])
        groups = is_new.cumsum(0)[order.argsort()]
        return groups, groups.bincount()

    def _bands(self) -> Iterator[Tensor]:
        for at in range(0, self.columns.shape[0], _ROWS):
            band = self.columns[at : at + _ROWS]
            yield band - self.means if self.has_intercept else band

    def _parts(self, basis: Tensor) -> Iterator[Tensor]:
        return (band @ basis for band in self._bands())
