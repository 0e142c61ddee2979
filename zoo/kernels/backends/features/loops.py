"""The compiled loops of a fused activation. Rows are positions, and a vector's lanes are landmarks.

A matrix of pairs is int32: in bfloat16, the first half of the columns beside the second.
"""

from typing import NamedTuple

import numpy as np

from zoo.kernels.backends.instructions import GAUSSIAN, RELU
from zoo.kernels.backends.numba import lanes
from zoo.kernels.backends.polynomials import Polynomials
from zoo.kernels.backends.tiles import COLUMNS, ROWS, VECTORS, multiply_tile
from zoo.layers.jit import cached_njit
from zoo.layers.simd import LANES, broadcast, fma, load, load_flat, store, store_flat

compiled = cached_njit(nogil=True, error_model="numpy")


class Product(NamedTuple):
    """Inner products of rows with landmarks: rows @ panels + row_means x landmark_means."""

    rows: np.ndarray
    """[rows, depth], in float32 or as pairs."""
    panels: np.ndarray
    """[panels, depth, COLUMNS], likewise."""
    row_means: np.ndarray
    landmark_means: np.ndarray
    """Each side's part along the landmarks' mean direction, where that was taken off."""


class Formula(NamedTuple):
    """The two results: F, and Fdot (t + k_rate K) + rate F, where t is the second `Product`."""

    kind: int
    parameter: np.float32
    """A leaky ReLU's slope, or a Gaussian's gamma."""
    eps: np.float32
    k_rate: np.float32
    rate: np.float32


class Pooling(NamedTuple):
    """A sparse matrix whose row i is the value `rows + i`, as a weighted sum of earlier values."""

    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    rows: int
    cells: int
    """So many of the last values are the result."""


@compiled
def fill_records(kind: int, eps: float, variances: np.ndarray, records: np.ndarray) -> None:
    """Set [2 n, LANES] to what a dual reads of the variances [n, LANES]."""
    for i in range(len(variances)):
        first, second = lanes.pixel_record(kind, eps, load(variances, i), broadcast(0))
        store(records, 2 * i, first)
        store(records, 2 * i + 1, second)


@compiled
def stack_rows(
    values: np.ndarray,
    taps: np.ndarray,
    factors: np.ndarray,
    first: int,
    stack: np.ndarray,
    at: int,
) -> None:
    """Set the columns of `stack` from `at` to a block's windows, from the row `first` on.

    `values` is [samples, positions, channels]. `taps` is [new positions, window], with -1 for
    padding, and `factors` has a number for each row.
    """
    channels = values.shape[2]
    for row in range(min(len(stack), len(factors) - first)):
        sample, position = divmod(first + row, len(taps))
        factor = factors[first + row]
        for tap in range(taps.shape[1]):
            target, source = stack[row, at + tap * channels :], taps[position, tap]
            if source < 0:
                target[:channels] = 0
                continue
            vector = values[sample, source]
            for channel in range(channels):
                target[channel] = factor * vector[channel]


@cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def narrow(stack: np.ndarray, direction: np.ndarray, means: np.ndarray, pairs: np.ndarray) -> None:
    """Move each row's part along a unit vector to `means`, and round the rest to `pairs`.

    That part is most of a product, and whitening would amplify its rounding.
    """
    rest = np.empty_like(direction)
    half = pairs.shape[1]
    low, high = rest[:half].view(np.uint32), rest[half:].view(np.uint32)
    for row in range(len(stack)):
        vector, words, mean = stack[row], pairs[row], np.float32(0)
        for i in range(len(rest)):
            mean += vector[i] * direction[i]
        for i in range(len(rest)):
            rest[i] = vector[i] - mean * direction[i]
        for i in range(half):
            words[i] = (low[i] + 0x8000) >> 16 | (high[i] + 0x8000) & 0xFFFF0000
        means[row] = mean


@compiled
def respond(
    k: Product,
    t: Product,
    formula: Formula,
    fits: Polynomials,
    left: np.ndarray,
    right: np.ndarray,
    pooling: Pooling,
    heads: np.ndarray,
    projections: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    """Take the rows through the products, the dual, the pooling and any projection, by panels.

    Args:
        k: The products that give K.
        t: Those that give the rest of T.
        formula: The dual.
        fits: Its polynomials.
        left: The rows' records, [2 rows].
        right: The landmarks' records.
        pooling: What follows the dual.
        heads: Which of the formula's two results are wanted.
        projections: [heads, landmarks, kept], or with no columns.
        values: Scratch, [2, values, COLUMNS].
        out: [heads, cells, kept or landmarks], in whole tiles.
    """
    nngp, ntk, has_ntk = values[0], values[1], heads[-1] == 1
    result = pooling.rows + len(pooling.starts) - 1 - pooling.cells
    kept, width = projections.shape[2], out.shape[2]
    for panel in range(len(k.panels)):
        for row in range(0, len(k.rows), ROWS):
            _multiply(k, row, panel, nngp)
            if has_ntk:
                _multiply(t, row, panel, ntk)
            if formula.kind == GAUSSIAN:  # constant kinds get loops without branches
                _duals(GAUSSIAN, formula, fits, k, t, left, right, row, panel, nngp, ntk, has_ntk)
            elif formula.kind == RELU:
                _duals(RELU, formula, fits, k, t, left, right, row, panel, nngp, ntk, has_ntk)
            else:
                kind = formula.kind
                _duals(kind, formula, fits, k, t, left, right, row, panel, nngp, ntk, has_ntk)
        for index, head in enumerate(heads):
            pooled, target, projection = values[head], out[index], projections[index]
            _pool(pooling, pooled)
            for cell in range(0, len(target), ROWS):
                for column in range(0, kept, COLUMNS):
                    multiply_tile(
                        (target, cell * kept + column, kept),
                        (pooled, (result + cell) * COLUMNS, COLUMNS),
                        (projection, panel * COLUMNS * kept + column, kept),
                        COLUMNS,
                        panel > 0,
                    )
            for cell in range(0 if kept else pooling.cells):
                for lane in range(0, COLUMNS, LANES):
                    vector = load_flat(pooled, (result + cell) * COLUMNS + lane)
                    store_flat(target, cell * width + panel * COLUMNS + lane, vector)


@lanes.inlined
def _multiply(product: Product, row: int, panel: int, out: np.ndarray) -> None:
    depth = product.rows.shape[1]
    rows = product.rows, row * depth, depth
    panels = product.panels, panel * depth * COLUMNS, COLUMNS
    multiply_tile((out, row * COLUMNS, COLUMNS), rows, panels, depth, False)


@lanes.inlined
def _duals(
    kind: int,
    formula: Formula,
    fits: Polynomials,
    k: Product,
    t: Product,
    left: np.ndarray,
    right: np.ndarray,
    first: int,
    panel: int,
    nngp: np.ndarray,
    ntk: np.ndarray,
    has_ntk: bool,
) -> None:
    """Replace a tile's products by the formula's results."""
    for vector in range(VECTORS):
        column = panel * VECTORS + vector
        for row in range(first, first + ROWS):
            at, p, q = row * COLUMNS + vector * LANES, 2 * row, 2 * column
            products = fma(
                load(k.row_means, row), load(k.landmark_means, column), load_flat(nngp, at)
            )
            a, eps = formula.parameter, formula.eps
            value, slope, _ = lanes.dual(kind, a, eps, products, left, p, right, q, fits)
            if kind == RELU:  # which come doubled
                value, slope = value * 0.5, slope * 0.5
            store_flat(nngp, at, value)
            if has_ntk:
                rest = fma(
                    load(t.row_means, row), load(t.landmark_means, column), load_flat(ntk, at)
                )
                tangents = slope * fma(products, formula.k_rate, rest)
                store_flat(ntk, at, fma(value, formula.rate, tangents))


@lanes.inlined
def _pool(pooling: Pooling, values: np.ndarray) -> None:
    for row in range(len(pooling.starts) - 1):
        a = b = c = d = broadcast(0)  # sums that do not wait for each other
        for entry in range(pooling.starts[row], pooling.starts[row + 1]):
            weight, at = load(pooling.weights, entry), pooling.sources[np.uintp(entry)] * COLUMNS
            a = fma(weight, load_flat(values, at), a)
            b = fma(weight, load_flat(values, at + LANES), b)
            if VECTORS == 4:
                c = fma(weight, load_flat(values, at + 2 * LANES), c)
                d = fma(weight, load_flat(values, at + 3 * LANES), d)
        at = (pooling.rows + row) * COLUMNS
        store_flat(values, at, a)
        store_flat(values, at + LANES, b)
        if VECTORS == 4:
            store_flat(values, at + 2 * LANES, c)
            store_flat(values, at + 3 * LANES, d)
