"""Builds Gram matrices tile by tile, so that the memory beside the result stays bounded."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.kernels.backends.fusion import FusedConvolutions
from zoo.kernels.program.non_gaussian import large_filters
from zoo.kernels.program.ops import Input
from zoo.kernels.program.plain import Interpreter
from zoo.kernels.program.point_ops import Convolved, PointMap
from zoo.kernels.program.steps import Covariance, Side, Step
from zoo.kernels.program.terms import sparsity
from zoo.runtime.memory import Growth, require_memory
from zoo.runtime.progress import progress_bar

_TILE_ENTRIES = 2**18  # of a covariance: it and its temporaries stay near the cache
_MIXED_ENTRIES = 2**22  # likewise, at most, where plain steps and fused ones take turns
_SIDE_NUMBERS = 2**23  # that a side holds for its samples
_PANEL = 8  # row sides that are held at once, where a side is costly
_SIDE_POINTS = 1024
_FUSED_DUALS = 2**33  # of a tile, for each thread: a second or two between updates of the bar
_SCANNED_NUMBERS = 2**17  # of the inputs that are searched for sparse samples at a time
_TEMPORARIES = 16
_SURVEYED_POINTS = 4096
_PLAIN_WORK = 16  # of a plain step on one number
_WITHOUT_GRAPH = "Use fewer samples, or work under torch.no_grad()."

Known = Callable[[Inputs], dict[str, Any]]
"""Gives the values that a program reads of a batch."""


class Samples(NamedTuple):
    """A batch, with the number of the Gram matrix's rows that each sample has."""

    x: Inputs
    rows: list[int]

    def part(self, samples: slice) -> "Samples":
        return Samples(batches.take(self.x, samples), self.rows[samples])


class _Part(NamedTuple):
    samples: slice
    rows: slice


class Tiling:
    """A program, ready to run on inputs of one shape.

    Args:
        program: Its last step.
        known: Gives the values that the program reads of a batch.
        pairs: Each position of the output is a row. Otherwise each is a matrix of its own.

    Attributes:
        dtype: The lowest precision of its arithmetic.
    """

    panel = 1
    """Row sides that are held at once, and so share the cost of each column side."""

    def __init__(self, program: Step, known: Known, pairs: bool) -> None:
        self.interpreter, self.known = Interpreter(program, pairs), known
        self.plan, self.entries = self.interpreter.plan, self.interpreter.plan.entries
        if any(step.op.side_numbers for step in self.plan.steps):
            self.panel = _PANEL
        self.matrix_count = 1 if pairs else program.positions
        fused = [step.op for step in self.plan.steps if isinstance(step.op, FusedConvolutions)]
        self.is_fused = bool(fused)
        # Pairs of samples fill the compiled loops' vectors, if plain steps can hold that many.
        side = (
            16
            if self.entries <= _TILE_ENTRIES // 16**2
            else min(math.isqrt(_MIXED_ENTRIES // self.entries), 4)
        )
        self._least_side = max(side, 1) if fused else 1
        is_narrow = any(op.dtype == torch.float32 for op in fused)
        self.dtype = torch.float32 if is_narrow else torch.float64

    def matrices(
        self, left: Samples, right: Samples | None, dtype: torch.dtype, progress: bool
    ) -> Tensor:
        """The NNGP and the NTK, as [2, matrices, rows, columns].

        Without `right`, half is computed and mirrored.
        """
        symmetric, right = right is None, right or left
        shape = 2, self.matrix_count, sum(left.rows), sum(right.rows)
        device = batches.values_of(left.x).device
        size = math.prod(shape) * dtype.itemsize + self._workspace(left, right)
        what = f"The NNGP and NTK of {shape[2]:,} by {shape[3]:,} outputs"
        require_memory(size, device, what)
        out = torch.empty(shape, dtype=dtype, device=device)
        total = shape[2] * (shape[3] + symmetric) // (1 + symmetric)
        graph = Growth(total, device, f"{what}, with gradients,", _WITHOUT_GRAPH)
        with entries_bar(total, progress) as bar:
            for rows, columns, k in self._tiles(left, right, symmetric):
                tile = narrowed(_as_matrices(k), dtype)
                done = tile[0, 0].numel()
                if symmetric and rows == columns:
                    tile, done = tile.triu() + tile.triu(1).mT, (done + tile.shape[-1]) // 2
                elif symmetric:
                    out[..., columns, rows] = tile.mT
                out[..., rows, columns] = tile
                bar.update(done)
                if tile.requires_grad:  # what autograd keeps depends on each operation
                    graph.advance(done)
        return out

    def work(self, left: Samples, right: Samples, by_effort: bool = True) -> int:
        """For all pairs, in activations of the fused path: each is about a nanosecond of a core.

        Unless it is `by_effort`, all plain steps count alike.
        """
        pair = 0
        for step in self.plan.steps:
            if isinstance(step.op, FusedConvolutions):
                pair += step.op.work(self.plan.pairs[step])
            else:
                effort = step.op.effort if by_effort else 1
                pair += _PLAIN_WORK * effort * step.positions ** (1 + self.plan.pairs[step])
        return pair * len(left.rows) * len(right.rows)

    def diagonals(self, x: Inputs, dtype: torch.dtype) -> Tensor:
        """The NNGP and the NTK of each output with itself, as [2, rows]."""
        sides = (self._bare_side(x, samples) for samples in self._own_slices(x))
        parts = [self.plan.run(side, side, own=True).matching() for side in sides]
        return narrowed(torch.cat([torch.stack(k).flatten(1) for k in parts], 1), dtype)

    def _tiles(
        self, left: Samples, right: Samples, symmetric: bool
    ) -> Iterator[tuple[slice, slice, Covariance]]:
        row_parts, column_parts = self._parts(left), self._parts(right)
        for first in range(0, len(row_parts), self.panel):
            panel = row_parts[first : first + self.panel]
            sides = list(self._sides(left.x, panel))
            for index, column in enumerate(column_parts[first if symmetric else 0 :]):
                held = symmetric and index < len(sides)
                column_side = sides[index] if held else self._side(right.x, column.samples)
                for row, side in zip(panel[: index + 1] if held else panel, sides, strict=False):
                    yield row.rows, column.rows, self.plan.run(side, column_side)

    def _sides(self, x: Inputs, panel: list[_Part]) -> Iterator[Side]:
        """With gradients, costly sides can outgrow memory before the first tile."""
        device = batches.values_of(x).device
        growth = Growth(len(panel), device, "The rest of this kernel", _WITHOUT_GRAPH)
        for part in panel:
            yield self._side(x, part.samples)
            if len(panel) > 1:
                growth.advance(1)

    def _parts(self, samples: Samples) -> list[_Part]:
        starts = [0, *accumulate(samples.rows)]
        return [_Part(s, slice(starts[s.start], starts[s.stop])) for s in self._slices(samples.x)]

    def _bare_side(self, x: Inputs, samples: slice) -> Side:
        known, device = self.known(batches.take(x, samples)), batches.values_of(x).device
        return Side(known, samples.stop - samples.start, device, batches.of(x).is_ragged)

    def _side(self, x: Inputs, samples: slice) -> Side:
        return self.interpreter.prepare(self._bare_side(x, samples))

    def _workspace(self, left: Samples, right: Samples) -> int:
        pairs = len(left.rows) * len(right.rows)
        tile = max(_TILE_ENTRIES, self._least_side**2 * self.entries)
        return min(pairs * self.entries, tile) * 8 * _TEMPORARIES

    def _own_slices(self, x: Inputs) -> list[slice]:
        return self._slices(x)

    def _slices(self, x: Inputs) -> list[slice]:
        size, steps = math.isqrt(_TILE_ENTRIES // self.entries), self.plan.steps
        numbers = sum(s.positions * (s.op.needs_variances + s.op.side_numbers) for s in steps)
        for step in steps:
            if isinstance(op := step.op, Input):
                numbers += math.prod(op.shape)
            elif isinstance(op, FusedConvolutions):
                numbers += op.record_size
                pairs = _FUSED_DUALS * op.cores // op.work(self.plan.pairs[step])
                size = min(size, math.isqrt(pairs))
        size = min(size, _SIDE_NUMBERS // max(numbers, 1))
        size = max(size - size % self._least_side, self._least_side)
        count = batches.count(x)
        return [slice(first, min(first + size, count)) for first in range(0, count, size)]


class CloudTiling(Tiling):
    """Clouds differ in size, so a side is one sample whose positions are all its clouds' points."""

    panel = _PANEL

    def work(self, left: Samples, right: Samples, by_effort: bool = True) -> int:
        ours = self._terms(left.x)
        theirs = ours if right is left else self._terms(right.x)
        efforts = [step.op.effort if by_effort else 1 for step in self.plan.steps]
        return round(_PLAIN_WORK * sum(map(math.prod, zip(efforts, ours, theirs, strict=True))))

    def diagonals(self, x: Inputs, dtype: torch.dtype) -> Tensor:
        sizes = batches.cloud_sizes(x)
        size, device = self._workspace(*[Samples(x, sizes)] * 2), batches.values_of(x).device
        what = f"The diagonal of a cloud of {max(sizes):,} points, which takes all their pairs,"
        require_memory(size, device, what, "Cut the cloud, or use zoo.KernelFeatures.")
        return super().diagonals(x, dtype)

    def _terms(self, x: Inputs) -> list[float]:
        """What each step pairs with the other side's, in the proportions of the first cloud."""
        first = batches.cut_clouds(batches.take(x, slice(1)), _SURVEYED_POINTS, is_compact=True)
        side, size = self._bare_side(first, slice(0, 1)), len(batches.values_of(first))
        points: dict[Step, int] = {}
        terms: list[float] = []
        for step in self.plan.steps:
            if isinstance(op := step.op, PointMap):
                points[step] = op.points(side)
            else:
                points[step] = points[step.inputs[0]] if step.inputs else op.values(side).shape[2]  # type: ignore[attr-defined]
            terms.append(op.terms(side) if isinstance(op, Convolved) else points[step])
        return [count * len(batches.values_of(x)) / size for count in terms]

    def _side(self, x: Inputs, samples: slice) -> Side:
        side = self._bare_side(x, samples)
        # One at a time, or each cloud would be paired with all the others for its variances.
        clouds = [
            Tiling._side(self, x, slice(index, index + 1)).variances
            for index in range(samples.start, samples.stop)
        ]
        side.variances = {step: torch.cat([c[step] for c in clouds], 1) for step in clouds[0]}
        return side

    def _workspace(self, left: Samples, right: Samples) -> int:
        largest = max(max(batches.cloud_sizes(side.x)) for side in (left, right))
        return largest**2 * 8 * _TEMPORARIES

    def _own_slices(self, x: Inputs) -> list[slice]:
        return [slice(index, index + 1) for index in range(batches.count(x))]

    def _slices(self, x: Inputs) -> list[slice]:
        sizes = batches.cloud_sizes(x)
        step = max(_SIDE_POINTS // max(sizes), 1)
        return [slice(first, min(first + step, len(sizes))) for first in range(0, len(sizes), step)]


class SparseTiling(Tiling):
    """Keeps the fast Gaussian kernel of a large uniform filter for all but the sparse samples.

    It runs `dense`, which may be fused, and then `whole` for the rows of sparse samples.
    Between any other two samples, the two programs give the same kernel.
    """

    def __init__(self, dense: Step, whole: Step, known: Known, pairs: bool) -> None:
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

    def diagonals(self, x: Inputs, dtype: torch.dtype) -> Tensor:
        out, are_sparse = super().diagonals(x, dtype), self._are_sparse(x)
        if are_sparse.any():
            count = len(are_sparse)
            samples, rows = _chosen(Samples(x, [out.shape[1] // count] * count), are_sparse)
            out[:, rows] = self._whole.diagonals(samples.x, dtype)
        return out

    @torch.no_grad()
    def _are_sparse(self, x: Inputs) -> Tensor:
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


def entries_bar(entries: int, is_shown: bool) -> tqdm:
    """Return the progress bar of a Gram matrix."""
    return progress_bar(
        "Gram matrix", shown=is_shown, total=entries, unit=" entries", unit_scale=True
    )


def _as_matrices(k: Covariance) -> Tensor:
    both = torch.stack(k)
    if k.has_pairs:
        return both.transpose(2, 3).flatten(3).flatten(1, 2)[:, None]
    return both.movedim(3, 1)


def narrowed(k: Tensor, dtype: torch.dtype) -> Tensor:
    """`k` in `dtype`, if that can hold it."""
    limits, name = torch.finfo(dtype), str(dtype).removeprefix("torch.")
    mend = "" if dtype == torch.float64 else "Pass float64 inputs. "
    sizes = k.detach().abs().flatten(1).amax(1)
    if not (sizes <= limits.max).all():
        raise OverflowError(f"The kernel overflows {name}. {mend}Lower w_std or the inputs' scale.")
    if ((sizes > 0) & (sizes < limits.tiny)).any():
        raise FloatingPointError(f"The kernel underflows {name}. {mend}Raise w_std.")
    return k.to(dtype)
