"""The eigenvalues of the normal equations: all of them, or the largest as a preconditioner."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from zoo.inference.features.journal import Tensors
from zoo.kernels.gram.structured import eigh

_BAND = 4096  # rows that are rotated at a time


class Spectrum(NamedTuple):
    """G = U diag(values) U^T, plus `tail` times the projection on all other directions."""

    values: Tensor
    """Ascending, `[rank]`."""
    vectors: Tensor
    """U, `[features, rank]`."""
    tail: float = 0.0
    rounding: float = 0.0
    """The eigenvalues' error, as far as a negative one shows it."""

    @classmethod
    def of_matrix(cls, lower: Tensor) -> Self:
        """Decompose G, of which only the lower half is read."""
        values, vectors = eigh(lower)
        return cls(values.clamp(min=0), vectors, rounding=max(-values[0].item(), 0.0))

    @classmethod
    def of_rows(cls, rows: Tensor) -> Self:
        """Decompose G = rows^T rows by the smaller matrix rows rows^T. It overwrites the rows."""
        values, vectors = eigh(rows @ rows.T)
        kept = values > 8 * torch.finfo(values.dtype).eps * values[-1]
        rotated = _rotated(rows.T, vectors[:, kept] / values[kept].sqrt())
        return cls(values[kept], rotated, rounding=max(-values[0].item(), 0.0))

    @classmethod
    def of_sketch(cls, image: Tensor, core: Tensor, trace: float, eps: float) -> Self:
        """Return Nystrom's approximation (Frangella, Tropp and Udell, 2023). It overwrites `image`.

        Args:
            image: G S, for a sketch S.
            core: S^T G S.
            trace: That of G.
            eps: The relative rounding of both.
        """
        values, vectors = eigh((core + core.T) / 2)
        kept = values > max(eps * values[-1].item(), -2 * values[0].item(), 0.0)
        if not kept.any():
            return cls(values[kept], image[:, :0])
        found = cls.of_rows(_rotated(image, vectors[:, kept] / values[kept].sqrt()).T)
        left_out = max(trace - found.values.sum().item(), 0.0)
        return cls(found.values, found.vectors, left_out / max(len(image) - len(found.values), 1))

    def state(self) -> Tensors:
        numbers = self.values.new_tensor([self.tail, self.rounding])
        return {"values": self.values, "vectors": self.vectors, "tail_and_rounding": numbers}

    @classmethod
    def from_state(cls, state: Tensors) -> Self:
        return cls(state["values"], state["vectors"], *state["tail_and_rounding"].tolist())

    def solve(self, b: Tensor, penalty: float) -> Tensor:
        """Return (G + penalty I)^-1 b, for b in the span of the vectors."""
        return self.vectors @ (self.vectors.T @ b / (self.values[:, None] + penalty))

    def precondition(self, penalty: float, b: Tensor) -> Tensor:
        """Bring the eigenvalues of G + penalty I that are known down to the least of them."""
        shrunk = (self.values[:1] + penalty) / (self.values + penalty) - 1
        return b + self.vectors @ (shrunk[:, None] * (self.vectors.T @ b))

    def form(self, rows: Tensor, penalty: float, is_whole: bool = False) -> Tensor:
        """Return rows (G + penalty I)^-1 rows^T if `is_whole`, and otherwise its diagonal."""
        inside = rows @ self.vectors.to(rows)
        scaled = inside / (self.values + penalty).sqrt()
        has_others = inside.shape[1] < rows.shape[1]
        if is_whole:
            others = rows @ rows.T - inside @ inside.T if has_others else 0
            return scaled @ scaled.T + others / (self.tail + penalty)
        others = (rows.square().sum(1) - inside.square().sum(1)).clamp(min=0) * has_others
        return scaled.square().sum(1) + others / (self.tail + penalty)


def _rotated(tall: Tensor, rotation: Tensor) -> Tensor:
    """Return tall @ rotation, in the memory of `tall`."""
    for band in tall.split(_BAND):
        band[:, : rotation.shape[1]] = band @ rotation
    return tall[:, : rotation.shape[1]]
