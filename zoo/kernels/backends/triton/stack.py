"""Lays images and pairs of them out for the Triton kernels, and launches those."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.backends.instructions import OVERFLOW, UNDERFLOW, Instruction, Stage
from zoo.kernels.backends.triton import encoding, slabs

# Left to itself the compiler would fuse products and sums, not always alike in records and tiles.
OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": False}

# The interpreter pays for each block, and hardly for its size.
_THREADS = 2**13 if triton.knobs.runtime.interpret else 128
_SCRATCH_NUMBERS = 2**26  # of the slabs in memory, for one launch
_SMALLEST_DEVIATION = 1e-15  # its square, and a millionth of that, are still normal float32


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
    """Stages on images of one shape, then the mean over matching pixels or over all their pairs."""

    def __init__(
        self,
        channels: int,
        stages: Sequence[Stage],
        pooled: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.dtype, self.device = (channels, *stages[0].shape), dtype, device
        self.record_size = 2 * math.prod(self.shape)
        self.stages, self.duals, self._last_plane = [], 0, slice(0)
        excess: float = channels  # the kernels' K and T are this many times the true ones
        for stage, after in zip(stages, [*stages[1:], None], strict=True):
            stage = replace(stage, instructions=stage.instructions or [Instruction(0, stage.shape)])
            form, integers, reals, excess = encoding.encode(stage, excess, _THREADS)
            area, power = math.prod(stage.shape), 2 if pooled or after else 1
            (rows, columns), cells = stage.output_shape, after.shape if after else (1, 1)
            blocks = rows // cells[0], columns // cells[1]
            tables = (
                torch.tensor(integers, dtype=torch.int32, device=device),
                torch.tensor(reals, dtype=dtype, device=device),
            )
            self.stages.append(_Stage(form, *tables, self.record_size, area ** (power - 1), blocks))
            if planes := encoding.activations(stage):
                self.record_size += planes * 2 * area
                self._last_plane = slice(self.record_size - area, self.record_size)
            self.duals += area**power * len(integers)
            excess *= math.prod(blocks) ** power
        self._excess = excess
        scratch = max(self._scratch(stage) for stage in self.stages)
        self._pairs_a_launch = max(_SCRATCH_NUMBERS // scratch, 1)

    def records(self, images: Tensor) -> Tensor:
        """[n, record] for images [n, channels, pixels]."""
        records = self._empty(len(images), self.record_size)
        pixels = images.to(self.dtype).repeat(1, 1, 2).flatten(1)
        records[:, : pixels.shape[1]] = pixels
        for pairs in self._launches(self._each_with_itself(records)):
            before: Tensor | None = None
            for index, stage in enumerate(self.stages):
                matching = None if before is None else before[:, :1].contiguous()
                self._run(stage, records, records, pairs, 1, matching)
                if index + 1 < len(self.stages):
                    before = self._pooled(index, records, records, pairs, before)
        if not records.isfinite().all():  # a maximum in a later dual could hide it
            raise OverflowError(OVERFLOW)
        last = records[:, self._last_plane]
        if last.numel() and pixels[last.amax(1) < _SMALLEST_DEVIATION].any():
            raise FloatingPointError(UNDERFLOW)
        return records

    def cross(self, left: Tensor, right: Tensor) -> Tensor:
        """[2, n1, n2]. For one set of records, half is computed and mirrored."""
        out = self._empty(2, len(left), len(right), dtype=torch.float64)
        wanted = torch.ones(out.shape[1:], dtype=torch.bool, device=self.device)
        pairs = (wanted.triu() if left is right else wanted).nonzero()
        out[:, pairs[:, 0], pairs[:, 1]] = k = self._entries(left, right, pairs)
        if left is right:
            out[:, pairs[:, 1], pairs[:, 0]] = k
        return out

    def own(self, records: Tensor) -> Tensor:
        """[2, n]: each image with itself."""
        return self._entries(records, records, self._each_with_itself(records))

    def _entries(self, left: Tensor, right: Tensor, all_pairs: Tensor) -> Tensor:
        last, parts = self.stages[-1], []
        for pairs in self._launches(all_pairs):
            before = None
            for index in range(len(self.stages) - 1):
                before = self._pooled(index, left, right, pairs, before)
            totals = self._empty(len(pairs), last.offsets, 2)
            self._run(last, left, right, pairs, last.offsets, before, totals=totals)
            parts.append(_sum_by_halves(totals.double()))
        return torch.cat(parts).T / self._excess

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
        in_memory = stage.form.homes + (len(self.stages) > 1)
        return stage.offsets * (in_memory * 2 * stage.form.rows * stage.form.columns + 8)

    def _launches(self, pairs: Tensor) -> tuple[Tensor, ...]:
        return pairs.contiguous().split(self._pairs_a_launch)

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
