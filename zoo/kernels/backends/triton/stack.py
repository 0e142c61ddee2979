"""Lays images and pairs of them out for the Triton kernels, and launches those."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.backends.instructions import NONE, OVERFLOW, UNDERFLOW, Convolutions
from zoo.kernels.backends.triton import encoding, slabs

# Left to itself the compiler would fuse products and sums, not always alike in records and tiles.
OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": False}

# The interpreter pays for each block, and hardly for its size.
_THREADS = 2**13 if triton.knobs.runtime.interpret else 128
_SCRATCH_NUMBERS = 2**26  # of the slabs in memory, for one launch


class _Stage(NamedTuple):
    form: encoding.Form
    integers: Tensor
    reals: Tensor
    start: int
    """Of its planes in a record."""
    offsets: int
    blocks: tuple[int, int]
    """The rows and columns that the pooling after it takes together."""


class Stack:
    """Runs `Convolutions` in Triton's kernels. A covariance is [2, pairs of images, entries]."""

    def __init__(
        self, convolutions: Convolutions, dtype: torch.dtype, device: torch.device
    ) -> None:
        channels, stages, pairs, summed = self.convolutions = convolutions
        self.shape, self.dtype, self.device = (channels, *stages[0].shape), dtype, device
        self.record_size = 2 * math.prod(self.shape)
        self.stages, self.duals = [], 0
        self._last_activation = slice(1), 0.0  # its plane in a record, and the least size of that
        excess: float = channels or 1  # the kernels' K and T are this many times the true ones
        for stage, after in zip(stages, [*stages[1:], None], strict=True):
            stage = replace(stage, instructions=stage.instructions or [stage.output])
            form, integers, reals, excess = encoding.encode(stage, excess, _THREADS)
            area, power = math.prod(stage.shape), 2 if pairs or after else 1
            (rows, columns), cells = stage.output.shape, after.shape if after else (1, 1)
            blocks = rows // cells[0], columns // cells[1]
            tables = (
                torch.tensor(integers, dtype=torch.int32, device=device),
                torch.tensor(reals, dtype=dtype, device=device),
            )
            offsets = form.offsets ** (power - 1)
            self.stages.append(_Stage(form, *tables, self.record_size, offsets, blocks))
            for step in stage.instructions:
                self.record_size += 0 if step.activation == NONE else 2 * area
                if step.smallest_record:
                    plane = slice(self.record_size - area, self.record_size)
                    self._last_activation = plane, step.smallest_record
                self.duals += area * offsets * step.cost
            if after or summed:
                excess *= math.prod(blocks) ** power
        self._excess = excess
        scratch = max(self._scratch(stage) for stage in self.stages)
        self._pairs_a_launch = max(_SCRATCH_NUMBERS // scratch, 1)

    def records(self, inputs: Tensor) -> Tensor:
        """[n, record] for images [n, channels, pixels], or else for each sample's covariance."""
        given = None if self.shape[0] else inputs
        values = inputs.to(self.dtype).repeat(1, 1, 2).flatten(1) if given is None else given[0]
        records = self._empty(len(values), self.record_size)
        if given is None:
            records[:, : values.shape[1]] = values
        for pairs, before in self._launches(self._each_with_itself(records), given):
            for index, stage in enumerate(self.stages):
                matching = None if before is None else before[:, :1].contiguous()
                self._run(stage, records, records, pairs, 1, matching)
                if index + 1 < len(self.stages):
                    before = self._pooled(index, records, records, pairs, before)
        if not records.isfinite().all():  # a maximum in a later dual could hide it
            raise OverflowError(OVERFLOW)
        last, smallest = self._last_activation
        if smallest and values[records[:, last].amax(1) < smallest].any():
            raise FloatingPointError(UNDERFLOW)
        return records

    def cross(self, left: Tensor, right: Tensor, given: Tensor | None) -> Tensor:
        """All pairs, row by row. For one set of records, half of a sum is computed and mirrored."""
        wanted = torch.ones(len(left), len(right), dtype=torch.bool, device=self.device)
        if not (left is right and self.convolutions.summed):
            return self._entries(left, right, wanted.nonzero(), given)
        pairs, out = wanted.triu().nonzero(), self._empty(2, *wanted.shape, 1, dtype=torch.float64)
        k = self._entries(
            left, right, pairs, None if given is None else given[:, wanted.triu().flatten()]
        )
        out[:, pairs[:, 0], pairs[:, 1]] = out[:, pairs[:, 1], pairs[:, 0]] = k
        return out.flatten(1, 2)

    def own(self, records: Tensor, given: Tensor | None) -> Tensor:
        """Each image with itself."""
        return self._entries(records, records, self._each_with_itself(records), given)

    def _entries(
        self, left: Tensor, right: Tensor, all_pairs: Tensor, given: Tensor | None
    ) -> Tensor:
        last, parts = self.stages[-1], []
        for pairs, before in self._launches(all_pairs, given):
            for index in range(len(self.stages) - 1):
                before = self._pooled(index, left, right, pairs, before)
            if self.convolutions.summed:
                totals = self._empty(len(pairs), last.offsets, 2)
                self._run(last, left, right, pairs, last.offsets, before, totals=totals)
                parts.append(_sum_by_halves(totals.double()).T[..., None])
            else:
                after = self._slabs(last, len(pairs), last.offsets)
                self._run(last, left, right, pairs, last.offsets, before, after=after)
                parts.append(after.movedim(2, 0).flatten(2)[..., self._output_entries].double())
        return torch.cat(parts, 1) / self._excess

    @cached_property
    def _input_entries(self) -> Tensor:
        """For each number of the first stage's slabs, its place among all pairs of pixels."""
        form = self.stages[0].form
        sizes, steps = (form.rows, form.columns) * 2, (*form.steps, 1, 1)
        dy, dx, y, x = self._grid(sizes, steps)
        theirs = (y + dy) % form.rows * form.columns + (x + dx) % form.columns
        return (y * form.columns + x) * form.rows * form.columns + theirs

    @cached_property
    def _output_entries(self) -> Tensor:
        """For each entry of the result, its place among the last stage's slabs."""
        form, shape = self.stages[-1].form, self.convolutions.stages[-1].output.shape
        sizes, sides = (
            [n * scale for n, scale in zip(shape, form.scale, strict=True)],
            1 + self.convolutions.pairs,
        )
        y, x, *theirs = self._grid(sizes * sides, form.scale * sides)
        their_y, their_x = theirs or (y, x)
        dy = (their_y - y) % form.rows // form.steps[0]
        slab = dy * (form.columns // form.steps[1]) + (their_x - x) % form.columns // form.steps[1]
        return ((slab * form.rows + y) * form.columns + x).flatten()

    def _grid(self, sizes: Sequence[int], steps: Sequence[int]) -> tuple[Tensor, ...]:
        axes = zip(sizes, steps, strict=True)
        return torch.meshgrid(
            [torch.arange(0, *axis, device=self.device) for axis in axes], indexing="ij"
        )

    def _pooled(
        self, index: int, left: Tensor, right: Tensor, pairs: Tensor, before: Tensor | None
    ) -> Tensor:
        """The first slabs of the stage after `index`."""
        stage, then = self.stages[index : index + 2]
        after, pooled = (self._slabs(s, len(pairs), s.offsets) for s in (stage, then))
        self._run(stage, left, right, pairs, stage.offsets, before, after=after)
        arguments = after, pooled, pooled.numel(), then.offsets, *stage.blocks
        forms = stage.form, then.form
        self._launch(slabs.pool, pooled.numel(), *arguments, *map(_known, forms))
        return pooled

    def _run(
        self, stage: _Stage, left: Tensor, right: Tensor, pairs: Tensor, offsets: int,
        before: Tensor | None, after: Tensor | None = None, totals: Tensor | None = None,
    ) -> None:  # fmt: skip
        form, count = stage.form, len(pairs) * offsets
        homes = self._slabs(stage, count, form.homes) if form.homes else None
        self._launch(
            slabs.run_stage, count * form.width, left, right, pairs, self.record_size, stage.start,
            self.shape[0], stage.integers, stage.reals, len(stage.reals), count, offsets, before,
            homes, after, totals, _known(form),
        )  # fmt: skip

    def _launch(self, kernel: Any, threads: int, *arguments: Any) -> None:
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
            kernel[(triton.cdiv(threads, _THREADS),)](*arguments, **OPTIONS)

    def _scratch(self, stage: _Stage) -> int:
        """Numbers in memory for one pair, at most."""
        in_memory = stage.form.homes + (len(self.stages) > 1) + (not self.shape[0])
        in_memory += not self.convolutions.summed
        return stage.offsets * (in_memory * 2 * stage.form.rows * stage.form.columns + 8)

    def _launches(
        self, all_pairs: Tensor, given: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the pairs of each launch, and their first slabs if a covariance is given."""
        _, rows, columns = self.shape
        for first in range(0, len(all_pairs), self._pairs_a_launch):
            part, before = slice(first, first + self._pairs_a_launch), None
            if given is not None:
                k = given[:, part].to(self.dtype)
                k = k if k.shape[2] == rows * columns else k[..., self._input_entries]
                before = k.view(2, k.shape[1], -1, rows, columns).movedim(0, 2).contiguous()
            yield all_pairs[part].contiguous(), before

    def _each_with_itself(self, records: Tensor) -> Tensor:
        return torch.arange(len(records), device=self.device)[:, None].expand(-1, 2)

    def _slabs(self, stage: _Stage, *counts: int) -> Tensor:
        return self._empty(*counts, 2, stage.form.rows, stage.form.columns)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


def _known(form: encoding.Form) -> encoding.Form:
    """Triton 3.5 and 3.6 do not take the fields of a constant for constants."""

    def marked(value: Any) -> Any:
        return tuple(map(marked, value)) if isinstance(value, tuple) else tl.constexpr(value)

    return encoding.Form(*marked(form))


def _sum_by_halves(x: Tensor) -> Tensor:
    """Over axis 1. The order of `torch.sum` would depend on how many pairs share the launch."""
    x = F.pad(x, (0, 0, 0, triton.next_power_of_2(x.shape[1]) - x.shape[1]))
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, 1))
    return x[:, 0]
