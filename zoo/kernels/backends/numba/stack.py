"""Lays images and instructions out for the compiled loops, and shares the work among threads."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.kernels.backends import polynomials
from zoo.kernels.backends.instructions import NONE, RELU, UNDERFLOW, Convolutions, Stage
from zoo.kernels.backends.numba import slabs
from zoo.layers.simd import LANES
from zoo.runtime.memory import free_bytes, require_memory

_DUALS_A_JOB = 2**22  # some tens of milliseconds
_PACKED_COST = 1.25  # of a run whose lanes have left images of their own
_LARGE_SCRATCH = 2**27  # bytes of a thread, which holds pooled covariances for all its lanes
_NOTHING = np.empty((2, 0, 0))


class _Encoded(NamedTuple):
    shape: tuple[int, ...]
    layers: np.ndarray
    reach: tuple[int, int]
    scale: tuple[int, ...]
    cells: np.ndarray


class _Scratch(NamedTuple):
    slabs: np.ndarray
    pooled: list[np.ndarray]
    """The covariance before each stage, and after the last. The two at the ends are empty."""


_Job = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Left records, a block of right ones, and the lanes' pairs for each of the former."""


@dataclass(eq=False)
class Records:
    """Those of `count` images, as [blocks, record, LANES], with blanks to fill a block."""

    blocks: np.ndarray
    count: int

    @cached_property
    def by_image(self) -> np.ndarray:
        return np.ascontiguousarray(self.blocks.swapaxes(1, 2)).reshape(
            len(self.blocks) * LANES, -1
        )


class Stack:
    """Runs `Convolutions` in Numba's loops. A covariance is [2, pairs of images, entries]."""

    def __init__(self, convolutions: Convolutions, dtype: torch.dtype) -> None:
        channels, stages, pairs, summed = self.convolutions = convolutions
        self.dtype, self._real = dtype, np.dtype(f"f{dtype.itemsize}")
        fits = polynomials.FLOAT32 if dtype == torch.float32 else polynomials.FLOAT64
        self._fits = polynomials.Polynomials(*(tuple(np.array(fit, self._real)) for fit in fits))
        rows, columns = stages[0].shape
        margin = max(max(map(max, i.padding)) for stage in stages for i in stage.instructions)
        stride = 2 * (columns + 2 * margin)
        # The first row holds column sums, and the slabs follow it.
        self.frame = (1 + margin) * stride + 2 * margin, stride
        self._slab_size, self._slab_count = (rows + 2 * margin) * stride, 1
        self.record_size = self.pixels = channels * rows * columns
        self.stages, self.duals = [], 0
        self._last_activation = slice(1), 0.0  # its first numbers in a record, and their least size
        excess: float = channels or 1  # the loops' K and T are this many times the true ones
        for stage, after in zip(stages, [*stages[1:], None], strict=True):
            layers, excess = self._encode(stage, excess)
            (rows, columns), scale = stage.output.shape, stage.output.scale
            cell_rows, cell_columns = after.shape if after else (1, 1)
            y, x = np.indices((rows, columns))
            cells = y * cell_rows // rows * cell_columns + x * cell_columns // columns
            power = 2 if pairs or after else 1
            reach = (rows - 1, columns - 1) if power == 2 else (0, 0)
            self.stages.append(_Encoded((channels, *stage.shape), layers, reach, scale, cells))
            costs = (i.cost * math.prod(scale) // math.prod(i.scale) for i in stage.instructions)
            self.duals += (rows * columns) ** power * max(sum(costs), 1)
            if after or summed:
                excess *= (rows * columns // (cell_rows * cell_columns)) ** power
        self._excess = excess

    def records(self, inputs: Tensor) -> Records:
        """For images [n, channels, pixels], or else for each sample's covariance with itself."""
        given = _NOTHING if self.pixels else inputs.numpy()
        samples = inputs.to(self.dtype).numpy() if self.pixels else given[0]
        records = self._aligned_empty(math.ceil(len(samples) / LANES), self.record_size, LANES)
        all_pairs, (last, smallest) = _lanes(np.arange(len(samples))), self._last_activation

        def fill(block: int, scratch: _Scratch) -> None:
            record, pairs = records[block], all_pairs[block]
            values = samples[block * LANES :][:LANES].reshape((pairs >= 0).sum(), -1)
            record[: self.pixels, len(values) :] = 0
            record[: self.pixels, : len(values)] = values.T[: self.pixels]
            for index, (shape, layers, *_) in enumerate(self.stages):
                work = scratch.pooled[index], scratch.slabs, self.frame
                slabs.fill_record(record, shape, layers, self._fits, *work, pairs, given)
                if index + 1 < len(self.stages):
                    self._run_stage(index, record[None], record, scratch, pairs[None], given)
            if smallest and values[record[last, : len(values)].max(axis=0) < smallest].any():
                raise FloatingPointError(UNDERFLOW)

        self._share(fill, range(len(records)))
        return Records(records, len(samples))

    def cross(self, left: Records, right: Records, given: Tensor | None) -> Tensor:
        """All pairs, row by row. For one set of records, half of a sum is computed and mirrored."""
        is_mirrored = left is right and self.convolutions.summed
        numbers = np.arange(left.count * right.count).reshape(left.count, right.count)
        stops = [
            min(left.count, (block + 1) * LANES) if is_mirrored else left.count
            for block in range(len(right.blocks))
        ]
        wanted = numbers[np.triu_indices(left.count)] if is_mirrored else numbers.ravel()
        runs = math.ceil(len(wanted) / LANES)
        if self.convolutions.is_quadratic and runs * _PACKED_COST < sum(stops):
            jobs = self._packed(left, right, _lanes(wanted))
        else:
            jobs = self._by_row(left, right, _lanes(numbers), stops)
        k = self._entries(jobs, numbers.size, given)
        if is_mirrored:
            k = k.view(2, *numbers.shape)
            return (k.triu() + k.triu(1).mT).view(2, -1, 1)
        return k

    def own(self, records: Records, given: Tensor | None) -> Tensor:
        """Each image with itself."""
        blocks = zip(records.blocks, _lanes(np.arange(records.count)), strict=True)
        jobs = ((block[None], block, pairs[None]) for block, pairs in blocks)
        return self._entries(jobs, records.count, given)

    def _by_row(
        self, left: Records, right: Records, pairs: np.ndarray, stops: list[int]
    ) -> Iterator[_Job]:
        """Each left image meets each block of the right ones, up to that block's stop."""
        # A pooled covariance holds one left image at a time.
        step = max(1, _DUALS_A_JOB // self.duals) if len(self.stages) == 1 else 1
        for block, stop in enumerate(stops):
            for row in range(0, stop, step):
                rows = slice(row, min(row + step, stop))
                yield left.by_image[rows], right.blocks[block], pairs[rows, block].copy()

    def _packed(self, left: Records, right: Records, pairs: np.ndarray) -> Iterator[_Job]:
        """Each lane has any pair, so that few images fill the lanes too."""
        for lanes in pairs:
            both = self._aligned_empty(2, self.record_size, LANES)
            rows, columns = np.divmod(lanes.clip(0), right.count)
            both[0], both[1] = left.by_image[rows].T, right.by_image[columns].T
            yield both[:1], both[1], lanes[None]

    def _entries(self, jobs: Iterable[_Job], count: int, given: Tensor | None) -> Tensor:
        out = np.zeros((2, count, self.convolutions.entries))
        ends = _NOTHING if given is None else given.numpy(), out

        def add(job: _Job, scratch: _Scratch) -> None:
            lefts, right, pairs = job
            for index in range(len(self.stages)):
                self._run_stage(index, lefts, right, scratch, pairs, *ends)

        self._share(add, jobs)
        return torch.from_numpy(out).div_(self._excess)

    def _encode(self, stage: Stage, excess: float) -> tuple[np.ndarray, float]:
        """Gives each value a slab that nothing still reads, and its place in a record."""
        layers = np.zeros(len(stage.instructions), slabs.layer_type(self._real))
        last_read = {
            v: i for i, step in enumerate(stage.instructions) for v in (step.source, step.other)
        }
        homes, excesses = [0], [excess]
        for index, step in enumerate(stage.instructions):
            taken = {home for value, home in enumerate(homes) if last_read.get(value, -1) >= index}
            homes.append(next(home for home in range(len(homes) + 1) if home not in taken))
            excesses.append(2 if step.activation == RELU else 1)
            source, target, other = (
                -1 if value is None else self.frame[0] + homes[value] * self._slab_size
                for value in (step.source, index + 1, step.other)
            )
            (w_var, b_var, w_rate, b_rate), terms = (
                step.gains,
                math.prod(step.size) * excesses[step.source],
            )
            scale = (a // b for a, b in zip(stage.output.scale, step.scale, strict=True))
            layers[index] = (
                *(source, target, other, step.activation, self.record_size, step.by_entry),
                *(*step.shape, *stage.value(step.source).shape, *step.size),
                *(*step.padding[0], *step.padding[1], *step.stride, *step.dilation, *scale),
                *(w_var / terms, b_var, w_rate / terms, b_rate),
                step.other_weight / excesses[step.other or 0],
                *(step.slope, step.eps, step.coupling, step.gain_rate),
            )
            start = self.record_size
            self.record_size += 0 if step.activation == NONE else 2 * math.prod(step.shape)
            if step.smallest_record:
                self._last_activation = slice(start, self.record_size, 2), step.smallest_record
        self._slab_count = max(self._slab_count, max(homes) + 1)
        return layers, excesses[-1]

    def _run_stage(
        self, index: int, lefts: np.ndarray, right: np.ndarray, scratch: _Scratch,
        pairs: np.ndarray, given: np.ndarray, out: np.ndarray = _NOTHING,
    ) -> None:  # fmt: skip
        shape, layers, *geometry = self.stages[index]
        before, after = scratch.pooled[index : index + 2]
        after[:] = 0
        work = before, scratch.slabs, self.frame, *geometry, after
        slabs.run_stage(lefts, right, shape, layers, self._fits, *work, pairs, given, out)

    def _share(self, work: Callable[..., Any], jobs: Iterable[Any]) -> None:
        # Numba's own thread pool would clash with torch's OpenMP and with forked loader workers.
        local, threads = threading.local(), torch.get_num_threads()
        sizes = [0, *(2 * math.prod(stage.shape[1:]) ** 2 for stage in self.stages[1:]), 0]
        if (size := sum(sizes) * LANES * self._real.itemsize) > _LARGE_SCRATCH:
            what, device = "The exact kernel of such large images", torch.device("cpu")
            require_memory(size, device, what, "Use smaller images, or solver='features'.")
            threads = min(threads, max(free_bytes(device) // size, 1))

        def allocate() -> None:
            space = self._aligned_empty(self.frame[1] + self._slab_count * self._slab_size, LANES)
            space[:] = 0
            local.scratch = _Scratch(space, [self._aligned_empty(size, LANES) for size in sizes])

        with ThreadPoolExecutor(threads, initializer=allocate) as pool:
            list(pool.map(lambda job: work(job, local.scratch), jobs))

    def _aligned_empty(self, *shape: int) -> np.ndarray:
        """A vector that straddles two cache lines costs two loads."""
        size = math.prod(shape)
        buffer = np.empty(size + LANES, self._real)
        start = -buffer.ctypes.data // buffer.itemsize % LANES
        return buffer[start : start + size].reshape(shape)


def _lanes(pairs: np.ndarray) -> np.ndarray:
    """The last axis in blocks of LANES, with -1 to fill the last."""
    spare = [(0, 0)] * (pairs.ndim - 1) + [(0, -pairs.shape[-1] % LANES)]
    return np.pad(pairs, spare, constant_values=-1).reshape(*pairs.shape[:-1], -1, LANES)
