"""Lays images and instructions out for the compiled loops, and shares the work among threads."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from zoo.kernels.backends import polynomials
from zoo.kernels.backends.instructions import NONE, RELU, UNDERFLOW, Stage
from zoo.kernels.backends.numba import slabs
from zoo.layers.simd import LANES

_DUALS_A_JOB = 2**22  # some tens of milliseconds
_SMALLEST_DEVIATION = 1e-15  # its square, and a millionth of that, are still normal float32


class _Encoded(NamedTuple):
    shape: tuple[int, ...]
    layers: np.ndarray
    reach: tuple[int, int]
    cells: np.ndarray


class _Scratch(NamedTuple):
    slabs: np.ndarray
    pooled: list[np.ndarray]
    """The covariance before each stage, and after the last. The two at the ends are empty."""


class Stack:
    """Stages on images of one shape, then the mean over matching pixels or over all their pairs."""

    def __init__(
        self, channels: int, stages: Sequence[Stage], pooled: bool, dtype: torch.dtype
    ) -> None:
        self.dtype, self._real = dtype, np.dtype(f"f{dtype.itemsize}")
        fits = polynomials.FLOAT32 if dtype == torch.float32 else polynomials.FLOAT64
        self._fits = polynomials.Polynomials(*(tuple(np.array(fit, self._real)) for fit in fits))
        rows, columns = stages[0].shape
        margin = max(max(step.padding) for stage in stages for step in stage.instructions)
        stride = 2 * (columns + 2 * margin)
        # The first row holds column sums, and the slabs follow it.
        self.frame = (1 + margin) * stride + 2 * margin, stride
        self._slab_size, self._slab_count = (rows + 2 * margin) * stride, 1
        self.record_size = self.pixels = channels * rows * columns
        self.stages, self.duals, self._last_start = [], 0, 0
        excess: float = channels  # the loops' K and T are this many times the true ones
        for stage, after in zip(stages, [*stages[1:], None], strict=True):
            layers, excess = self._encode(stage, excess)
            rows, columns = stage.output_shape
            cell_rows, cell_columns = after.shape if after else (1, 1)
            y, x = np.indices((rows, columns))
            cells = y * cell_rows // rows * cell_columns + x * cell_columns // columns
            power = 2 if pooled or after else 1
            reach = (rows - 1, columns - 1) if power == 2 else (0, 0)
            self.stages.append(_Encoded((channels, *stage.shape), layers, reach, cells))
            self.duals += (rows * columns) ** power * max(len(layers), 1)
            excess *= (rows * columns // (cell_rows * cell_columns)) ** power
        self._excess = excess

    def records(self, images: np.ndarray, threads: int) -> np.ndarray:
        """[blocks, record, LANES] for images [n, channels, pixels], with blanks to fill a block."""
        records = self._aligned_empty(math.ceil(len(images) / LANES), self.record_size, LANES)

        def fill(block: int, scratch: _Scratch) -> None:
            pixels, record = (
                images[block * LANES :][:LANES].reshape(-1, self.pixels),
                records[block],
            )
            record[: self.pixels, len(pixels) :] = 0
            record[: self.pixels, : len(pixels)] = pixels.T
            for index, (shape, layers, _, _) in enumerate(self.stages):
                before = scratch.pooled[index]
                slabs.fill_record(
                    record, shape, layers, self._fits, before, scratch.slabs, self.frame
                )
                if index + 1 < len(self.stages):
                    self._run_stage(index, record[None], record, scratch, np.empty((1, 2, LANES)))
            largest = np.abs(record[self._last_start :: 2, : len(pixels)]).max(axis=0)
            if self._last_start and pixels[largest < _SMALLEST_DEVIATION].any():
                raise FloatingPointError(UNDERFLOW)

        self._share(fill, range(len(records)), threads)
        return records

    def cross(self, left: np.ndarray, count: int, right: np.ndarray, threads: int) -> np.ndarray:
        """[2, count, lanes of `right`]. For one set of records, only on and above the diagonal."""
        out = np.zeros((len(right), count, 2, LANES))
        blocks = np.empty((len(left), LANES, self.record_size), self._real)
        self._share(lambda b, _: np.copyto(blocks[b], left[b].T), range(len(left)), threads)
        lefts = blocks.reshape(-1, self.record_size)
        # A pooled covariance holds one left image at a time.
        step, jobs = max(1, _DUALS_A_JOB // self.duals) if len(self.stages) == 1 else 1, []
        for block in range(len(right)):
            stop = min(count, (block + 1) * LANES) if left is right else count
            jobs += [(block, slice(row, min(row + step, stop))) for row in range(0, stop, step)]

        def add(job: tuple[int, slice], scratch: _Scratch) -> None:
            block, rows = job
            for index in range(len(self.stages)):
                self._run_stage(index, lefts[rows], right[block], scratch, out[block, rows])

        self._share(add, jobs, threads)
        return out.transpose(2, 1, 0, 3).reshape(2, count, -1) / self._excess

    def own(self, records: np.ndarray, threads: int) -> np.ndarray:
        """[2, lanes of `records`]: each image with itself."""
        out = np.zeros((len(records), 2, LANES))

        def add(block: int, scratch: _Scratch) -> None:
            for index in range(len(self.stages)):
                self._run_stage(
                    index, records[block, None], records[block], scratch, out[block, None]
                )

        self._share(add, range(len(records)), threads)
        return out.transpose(1, 0, 2).reshape(2, -1) / self._excess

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
            layers[index] = (
                *(source, target, other, *step.shape, *step.size, *step.padding),
                *(step.activation, self.record_size, w_var / terms, b_var, w_rate / terms, b_rate),
                *(step.other_weight / excesses[step.other or 0], step.slope),
            )
            if step.activation != NONE:
                self._last_start = self.record_size
                self.record_size += 2 * math.prod(step.shape)
        self._slab_count = max(self._slab_count, max(homes) + 1)
        return layers, excesses[-1]

    def _run_stage(
        self, index: int, lefts: np.ndarray, right: np.ndarray, scratch: _Scratch, out: np.ndarray
    ) -> None:
        (shape, layers, reach, cells), (before, after) = (
            self.stages[index],
            scratch.pooled[index:][:2],
        )
        after[:] = 0
        work = before, scratch.slabs, self.frame
        slabs.run_stage(lefts, right, shape, layers, self._fits, *work, reach, cells, after, out)

    def _share(self, work: Callable[..., Any], jobs: Iterable[Any], threads: int) -> None:
        # Numba's own thread pool would clash with torch's OpenMP and with forked loader workers.
        local = threading.local()

        def allocate() -> None:
            sizes = [0, *(2 * math.prod(stage.shape[1:]) ** 2 for stage in self.stages[1:]), 0]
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
