"""Keeps the fast Gaussian kernel of a large uniform filter for all but the sparse samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.data import batches
from zoo.kernels.gram.tiling import Samples, Tiling
from zoo.kernels.program.non_gaussian import large_filters
from zoo.kernels.program.steps import Step
from zoo.kernels.program.terms import sparsity

_SCANNED_NUMBERS = 2**17  # of the inputs, at a time


class SparseTiling(Tiling):
    """Runs `dense`, which may be fused, and then `whole` for the rows of sparse samples.

    Between any other two samples, the two programs give the same kernel.
    """

    def __init__(
        self, dense: Step, whole: Step, known: Callable[[Any], dict[str, Any]], pairs: bool
    ) -> None:
        super().__init__(dense, known, pairs)
        self._whole, self._filters = Tiling(whole, known, pairs), large_filters(whole)

    def matrices(
        self, left: Samples, right: Samples | None, dtype: torch.dtype, progress: bool
    ) -> Tensor:
        rows = self._are_sparse(left.x)
        columns = rows if right is None else self._are_sparse(right.x)
        if rows.all() or columns.all():
            return self._whole.matrices(left, right, dtype, progress)
        out = super().matrices(left, right, dtype, progress)
        blocks = [(rows, columns), (rows, ~columns)]
        if right is not None:
            blocks.append((~rows, columns))
        for ours, theirs in blocks:
            if ours.any() and theirs.any():
                (first, i), (second, j) = _chosen(left, ours), _chosen(right or left, theirs)
                is_own = right is None and theirs is ours
                block = self._whole.matrices(first, None if is_own else second, dtype, progress)
                out[..., i[:, None], j] = block
                if right is None:
                    out[..., j[:, None], i] = block.mT
        return out

    def diagonals(self, x: Any, dtype: torch.dtype) -> Tensor:
        out, are_sparse = super().diagonals(x, dtype), self._are_sparse(x)
        if are_sparse.any():
            count = len(are_sparse)
            samples, rows = _chosen(Samples(x, [out.shape[1] // count] * count), are_sparse)
            out[:, rows] = self._whole.diagonals(samples.x, dtype)
        return out

    @torch.no_grad()
    def _are_sparse(self, x: Any) -> Tensor:
        found = []
        for part in batches.split(x, max(_SCANNED_NUMBERS // batches.values_of(x)[0].numel(), 1)):
            side = self._bare_side(part, slice(0, batches.count(part)))
            found.append(torch.stack([sparsity(s.inputs[0], side) for s in self._filters]).any(0))
        return torch.cat(found).cpu()


def _chosen(samples: Samples, mask: Tensor) -> tuple[Samples, Tensor]:
    """Some of the samples, and the indices of their rows."""
    indices = mask.nonzero()[:, 0].tolist()
    x = batches.join([batches.take(samples.x, slice(index, index + 1)) for index in indices])
    rows = mask.repeat_interleave(torch.tensor(samples.rows)).nonzero()[:, 0]
    return Samples(x, [samples.rows[index] for index in indices]), rows
