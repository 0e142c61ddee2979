"""One Gram matrix, cut into tiles that depend on nothing but their own samples and the kernel."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zoo.data import batches
from zoo.kernels.gram.store.files import KINDS, DamagedTileError, Index, Tile, unversioned_kernels
from zoo.kernels.gram.store.keys import key_of
from zoo.kernels.gram.structured import span
from zoo.kernels.gram.tiling import Samples
from zoo.kernels.kernel import Job, Kernels
from zoo.kernels.program.formulas import formula_of
from zoo.runtime.memory import require_memory

_ROWS = 2048  # of a tile at most: 34 MB in float32
_WORK = {"triton": 2**42, "fused": 2**33, "plain": 2**34}  # of a tile: ten seconds or so
_TOLERANCE = 1e-3  # of float32 on the diagonal
_ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-7}  # an arc cosine halves the digits near 1


class TiledMatrix:
    """Blocks start at the first sample, so more samples leave all but the last as they were."""

    def __init__(self, store: Path, job: Job, block: int | None) -> None:
        self.store, self.job, self.device = store, job, batches.values_of(job.rows.x).device
        self._dtype = job.dtype
        self._rows = self._blocks(job.rows, block)
        self._columns = self._blocks(job.columns, block) if job.columns else self._rows
        dtype = str(self._dtype).removeprefix("torch.")
        steps = job.program.in_order()
        places = {step: place for place, step in enumerate(steps)}
        program = [(s.op, s.positions, [places[source] for source in s.inputs]) for s in steps]
        # A compiled back end runs its own operations in their place.
        run = {formula_of(type(step.op)) for step in job.tiling.plan.steps}
        rows = self._keys(self._rows)
        self.index = Index(
            key_of((program, run, job.tiling.matrix_count, job.backend, job.tiling.dtype, dtype)),
            job.backend,
            dtype,
            job.tiling.matrix_count,
            rows,
            self._keys(self._columns) if job.columns else rows,
            symmetric=job.columns is None,
        )
        self.name = "{}x{}-{}".format(*self.index.shape, key_of(self.index)[:12])

    def tile(self, row: int, column: int) -> Tile:
        return self.index.tile(self.store, row, column)

    def entries(self, row: int, column: int) -> int:
        """That are computed."""
        _, height, width = self.tile(row, column).shape
        return height * (width + 1) // 2 if self.index.is_own(row, column) else height * width

    def bytes(self, row: int, column: int) -> int:
        return 2 * math.prod(self.tile(row, column).shape) * self._dtype.itemsize

    def compute(self, row: int, column: int) -> None:
        self.tile(row, column).write(self._between(row, column, slice(None), slice(None)))

    def corner(self, row: int, column: int) -> np.ndarray:
        """Of two samples a side, since a diagonal alone is blind to most of a rule."""
        return self._between(row, column, slice(2), slice(2))

    def require_current(self, row: int, column: int) -> None:
        """No key shows a change in a library, so a stored tile's corner is computed again."""
        tile = self.tile(row, column)
        for kind, values in zip(KINDS, self.corner(row, column), strict=True):
            stored = tile.read(kind)
            error = np.abs(stored[:, : values.shape[1], : values.shape[2]] - values).max()
            if error > _TOLERANCE * np.abs(stored).max():
                raise ValueError(
                    f"{tile.file} differs from what its kernel gives now, so a rule has changed. "
                    f"Delete the folder {tile.file.parents[1]}, or choose another store."
                )

    def inheritable(self, row: int, column: int) -> Tile | None:
        """A tile of format 1 between the same samples, if its entries are this kernel's."""
        for kernel in self._unversioned:
            tile = replace(self.index, kernel=kernel).tile(self.store, row, column)
            if tile.file.exists() and self._agrees(tile, row, column):
                return tile
        return None

    @cached_property
    def _unversioned(self) -> list[str]:
        return unversioned_kernels(self.store, self.index)

    def _agrees(self, tile: Tile, row: int, column: int) -> bool:
        """Whether its corner, first row and first column are, within rounding, what we compute.

        So every sample is tried, since a corrected rule may change only some.
        """
        try:
            stored = np.stack([tile.read(kind) for kind in KINDS])
        except DamagedTileError:
            return False
        entries = stored.reshape(len(KINDS), -1)
        # A deep kernel is nearly constant, and two such may differ only in what is left.
        allowed = np.minimum(
            _ROUNDING[self._dtype] * np.abs(entries).max(1), _TOLERANCE * np.ptp(entries, axis=1)
        )
        heights, widths = self._rows[row].rows, self._columns[column].rows
        first, rest = slice(1), slice(1, None)
        for left, right in ((slice(2), slice(2)), (first, rest), (rest, first)):
            part = stored[..., span(heights, left), span(widths, right)]
            if part.size:
                errors = np.abs(part - self._between(row, column, left, right)).max((1, 2, 3))
                if not (errors <= allowed).all():
                    return False
        return True

    def assembled(self) -> Kernels:
        """In memory and in float64, as the kernel itself would give them."""
        heights, widths = self.index.heights, self.index.widths
        shape = 2, self.index.matrices, *self.index.shape
        what = f"The NNGP and NTK of {shape[2]:,} outputs"
        require_memory(8 * math.prod(shape), self.device, what)
        out = torch.empty(shape, dtype=torch.float64, device=self.device)
        parts: list[tuple[Tensor, ...]] = [band.split(widths, 3) for band in out.split(heights, 2)]
        for row, column in self.index.places():
            both = torch.from_numpy(np.stack([self.tile(row, column).read(kind) for kind in KINDS]))
            parts[row][column].copy_(both)
            if self.index.symmetric:
                parts[column][row].copy_(both.mT)
        return self.job.shaped(out)

    @torch.no_grad()
    def _between(self, row: int, column: int, rows: slice, columns: slice) -> np.ndarray:
        left, is_own = self._rows[row].part(rows), self.index.is_own(row, column)
        right = None if is_own and rows == columns else self._columns[column].part(columns)
        return self.job.tiling.matrices(left, right, self._dtype, progress=False).cpu().numpy()

    def _blocks(self, samples: Samples, size: int | None) -> list[Samples]:
        if size is None:
            first = samples.part(slice(1))
            # Stored tiles are found by their blocks, so no finer estimate may change those.
            work = self.job.tiling.work(first, first, by_effort=False)
            by_work = math.sqrt(_WORK[self.job.backend] / work)
            by_size = _ROWS / samples.rows[0] / math.sqrt(self.job.tiling.matrix_count)
            size = 2 ** max(int(math.log2(min(by_work, by_size))), 0)
            size = size if self.job.backend == "plain" else max(size, 16)  # whole vectors
        return [samples.part(slice(at, at + size)) for at in range(0, len(samples.rows), size)]

    def _keys(self, blocks: list[Samples]) -> list[tuple[str, int]]:
        """Of what the program reads, which includes the model's own work on its inputs."""
        known = self.job.tiling.known
        return [(key_of(list(known(block.x).values())), sum(block.rows)) for block in blocks]
