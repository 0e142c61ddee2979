"""A Gram matrix that is read from its tiles when it is used."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from zoo.kernels.gram.store.files import Index
from zoo.kernels.gram.structured import Gram
from zoo.runtime.memory import require_memory


@dataclass(frozen=True, eq=False, repr=False)
class StoredGram(Gram):
    """It multiplies a tile at a time, takes slices and lists of indices, and `np.asarray` reads it.

    Its tensors are float64, and `rows` counts them by block of samples.
    """

    store: Path
    index: Index
    kind: str
    read_to: torch.device
    offset: float = 0.0
    """It is taken off every entry that is read."""

    @property
    def device(self) -> torch.device:
        return self.read_to

    @property
    def shape(self) -> tuple[int, int]:
        return self.index.shape

    @property
    def rows(self) -> list[int]:
        return self.index.heights

    def __repr__(self) -> str:
        return f"StoredGram({self.kind}, {self.shape[0]} x {self.shape[1]}, in {self.store})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense().cpu(), dtype)

    def __getitem__(self, where: object) -> Tensor:
        """Two lists of indices give all their pairs, as with `np.ix_`."""
        axes = where if isinstance(where, tuple) else (where, slice(None))
        picks = [torch.arange(size)[axis] for size, axis in zip(self.shape, axes, strict=True)]
        rows, columns = (pick.flatten() for pick in picks)
        what = f"{len(rows):,} by {len(columns):,} entries of a stored Gram matrix"
        require_memory(8 * len(rows) * len(columns), self.device, what)
        out = torch.empty(len(rows), len(columns), dtype=torch.float64, device=self.device)
        wanted = list(_by_block(columns, self.index.widths))
        for row, to_rows, from_rows in _by_block(rows, self.index.heights):
            for column, to_columns, from_columns in wanted:
                part = self._tile(row, column)[_grid(from_rows, from_columns)]
                out[_grid(to_rows, to_columns)] = part
        return out.view((*picks[0].shape, *picks[1].shape))

    def dense(self) -> Tensor:
        return self[:, :]

    def diagonal(self) -> Tensor:
        if not self.index.symmetric:
            raise ValueError("Only the Gram matrix of one set of samples has a diagonal")
        return torch.cat([self._tile(i, i).diagonal().clone() for i in range(len(self.rows))])

    def _times(self, y: Tensor) -> Tensor:
        parts = y.to(self.device, torch.float64).split(self.index.widths)
        sums = [parts[0].new_zeros(count, y.shape[1]) for count in self.rows]
        for row, column in self.index.places():
            tile = self._tile(row, column)
            sums[row].addmm_(tile, parts[column])
            if self.index.symmetric and row != column:
                sums[column].addmm_(tile.T, parts[row])
        return torch.cat(sums)

    def _tile(self, row: int, column: int) -> Tensor:
        if self.index.symmetric and row > column:
            return self._tile(column, row).T
        values = self.index.tile(self.store, row, column).read(self.kind)
        tile = torch.from_numpy(values[0]).to(self.device).double()
        return tile - self.offset if self.offset else tile


@dataclass(frozen=True, eq=False)
class Among(Gram):
    """A symmetric stored matrix, between its `kept` rows alone."""

    whole: StoredGram
    kept: Tensor
    """Indices, on the CPU."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.kept), len(self.kept)

    @property
    def device(self) -> torch.device:
        return self.whole.device

    def __getitem__(self, where: tuple[Any, Any]) -> Tensor:
        return self.whole[self.kept[where[0]], self.kept[where[1]]]

    def dense(self) -> Tensor:
        return self[:, :]

    def diagonal(self) -> Tensor:
        return self.whole.diagonal()[self.kept]

    def _times(self, y: Tensor) -> Tensor:
        padded = y.new_zeros(self.whole.shape[0], y.shape[1])
        padded[self.kept] = y
        return (self.whole @ padded)[self.kept]


def _by_block(
    indices: Tensor, sizes: list[int]
) -> Iterator[tuple[int, Tensor | slice, Tensor | slice]]:
    """Each block that is needed, with the places of its rows in the result and in its tiles."""
    starts = torch.tensor([0, *accumulate(sizes)])
    owners = torch.bucketize(indices.contiguous(), starts, right=True) - 1
    for block in owners.unique().tolist():
        places = (owners == block).nonzero()[:, 0]
        yield block, _as_slice(places), _as_slice(indices[places] - starts[block])


def _as_slice(indices: Tensor) -> Tensor | slice:
    is_run = (indices.diff() == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else indices


def _grid(rows: Tensor | slice, columns: Tensor | slice) -> tuple[Tensor | slice, Tensor | slice]:
    both_lists = isinstance(rows, Tensor) and isinstance(columns, Tensor)
    return rows[:, None] if both_lists else rows, columns  # type: ignore[index]
