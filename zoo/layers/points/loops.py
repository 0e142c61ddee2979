"""Numba loops for the moments of a convolution's windows, and for their gradient.

`affine` is the kernel's hidden layer, [dim + 1, basis], with the bias last. Channels come in
multiples of LANES, the moments' basis in multiples of BLOCK and `affine`'s in multiples of LANES.
"""

import numpy as np
from numba import njit
from numpy import ndarray

from zoo.layers.jit import cached_njit
from zoo.layers.simd import LANES, broadcast, fma, gate, load_flat, prefetch, store_flat, total

BLOCK = 8
"""Basis functions that the loops take at once."""
_CACHED = 2**18  # entries of an array that is small enough to stay in the cache

_compiled = cached_njit(nogil=True, error_model="numpy")
_inlined = njit(inline="always")


@_inlined
def _zeros() -> tuple:
    zero = broadcast(0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@_inlined
def _spread(values: ndarray, row: int, first: int) -> tuple:
    """BLOCK neighbouring numbers, each in all lanes."""
    return (
        broadcast(values[row, first]), broadcast(values[row, first + 1]),
        broadcast(values[row, first + 2]), broadcast(values[row, first + 3]),
        broadcast(values[row, first + 4]), broadcast(values[row, first + 5]),
        broadcast(values[row, first + 6]), broadcast(values[row, first + 7]),
    )  # fmt: skip


@_inlined
def _load_block(array: ndarray, at: int, stride: int) -> tuple:
    return (
        load_flat(array, at), load_flat(array, at + stride),
        load_flat(array, at + 2 * stride), load_flat(array, at + 3 * stride),
        load_flat(array, at + 4 * stride), load_flat(array, at + 5 * stride),
        load_flat(array, at + 6 * stride), load_flat(array, at + 7 * stride),
    )  # fmt: skip


@_inlined
def _accumulate(sums: tuple, block: tuple, factor: object) -> tuple:
    return (
        fma(block[0], factor, sums[0]), fma(block[1], factor, sums[1]),
        fma(block[2], factor, sums[2]), fma(block[3], factor, sums[3]),
        fma(block[4], factor, sums[4]), fma(block[5], factor, sums[5]),
        fma(block[6], factor, sums[6]), fma(block[7], factor, sums[7]),
    )  # fmt: skip


@_inlined
def _window(
    affine: ndarray,
    pos: ndarray,
    out_pos: ndarray,
    neighbours: ndarray,
    heading: ndarray,
    i: int,
    rows: ndarray,
    offsets: ndarray,
    basis: ndarray,
) -> int:
    """Fill in window i's rows, its offsets, and its basis divided by its size, which it returns."""
    dim, width, size = pos.shape[1], affine.shape[1], 0
    for j in range(neighbours.shape[1]):
        rows[size] = neighbours[i, j]
        size += neighbours[i, j] >= 0
    share, zero = broadcast(1 / max(size, 1)), broadcast(0)
    for j in range(size):
        for axis in range(dim):
            offsets[j, axis] = out_pos[i, axis] - pos[rows[j], axis]
        if heading.shape[1]:
            x, y, cos, sin = offsets[j, 0], offsets[j, 1], heading[i, 0], heading[i, 1]
            offsets[j, 0], offsets[j, 1] = cos * x + sin * y, cos * y - sin * x
        for b in range(0, width, LANES):
            u = load_flat(affine, dim * width + b)
            for axis in range(dim):
                u = fma(broadcast(offsets[j, axis]), load_flat(affine, axis * width + b), u)
            store_flat(basis, j * width + b, gate(u, fma(u, share, zero)))
    return size


@_inlined
def _look_ahead(array: ndarray, neighbours: ndarray, i: int) -> None:
    """Fetch the rows of a window that is soon to come: a large cloud's are not in the cache."""
    if i + 2 < len(neighbours) and array.size > _CACHED:
        for j in range(neighbours.shape[1]):
            for d in range(0, array.shape[1], LANES):
                prefetch(array, max(neighbours[i + 2, j], 0) * array.shape[1] + d)


@_inlined
def _scratch(affine: ndarray, neighbours: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    window = neighbours.shape[1]
    return (
        np.empty(window, np.int64),
        np.ones((window, len(affine)), np.float32),  # the last column stays 1, for the bias
        np.empty((window, affine.shape[1]), np.float32),
    )


@_inlined
def _sum_window(
    x: ndarray, rows: ndarray, size: int, basis: ndarray, moments: ndarray, i: int
) -> None:
    """moments[i, b, d] = sum over j < size of basis[j, b] x[rows[j], d]"""
    _, functions, channels = moments.shape
    for b in range(0, functions, BLOCK):
        for d in range(0, channels, LANES):
            sums = _zeros()
            for j in range(size):
                sums = _accumulate(sums, _spread(basis, j, b), load_flat(x, rows[j] * channels + d))
            for n in range(BLOCK):
                store_flat(moments, (i * functions + b + n) * channels + d, sums[n])


@_compiled
def window_sums(x: ndarray, neighbours: ndarray, basis: ndarray, moments: ndarray) -> None:
    """moments[i, b, d] = sum_j basis[i, j, b] x[neighbours[i, j], d]"""
    for i in range(len(moments)):
        _look_ahead(x, neighbours, i)
        _sum_window(x, neighbours[i], neighbours.shape[1], basis[i], moments, i)


@_compiled
def forward(
    x: ndarray,
    affine: ndarray,
    pos: ndarray,
    out_pos: ndarray,
    neighbours: ndarray,
    heading: ndarray,
    moments: ndarray,
) -> None:
    """moments[i, b, d] = mean_j relu(offset_ij . affine[:, b]) x[j, d]"""
    rows, offsets, basis = _scratch(affine, neighbours)
    for i in range(len(moments)):
        _look_ahead(pos, neighbours, i)
        _look_ahead(x, neighbours, i)
        size = _window(affine, pos, out_pos, neighbours, heading, i, rows, offsets, basis)
        _sum_window(x, rows, size, basis, moments, i)


@_compiled
def backward(
    x: ndarray,
    affine: ndarray,
    pos: ndarray,
    out_pos: ndarray,
    neighbours: ndarray,
    heading: ndarray,
    d_moments: ndarray,
    d_x: ndarray,
    d_affine: ndarray,
) -> None:
    """Add the gradients of `forward` to `d_x` and `d_affine`."""
    outputs, functions, channels = d_moments.shape
    width = affine.shape[1]
    rows, offsets, basis = _scratch(affine, neighbours)
    d_basis, d_chunk = np.zeros_like(basis), np.zeros_like(affine)
    for i in range(outputs):
        _look_ahead(d_x, neighbours, i)
        _look_ahead(pos, neighbours, i)
        _look_ahead(x, neighbours, i)
        size = _window(affine, pos, out_pos, neighbours, heading, i, rows, offsets, basis)
        for b in range(0, functions, BLOCK):
            for j in range(size):
                values, sums = _spread(basis, j, b), _zeros()
                for d in range(0, channels, LANES):
                    block = _load_block(d_moments, (i * functions + b) * channels + d, channels)
                    at = rows[j] * channels + d
                    sums = _accumulate(sums, block, load_flat(x, at))
                    gradient = load_flat(d_x, at)
                    for n in range(BLOCK):
                        gradient = fma(values[n], block[n], gradient)
                    store_flat(d_x, at, gradient)
                for n in range(BLOCK):
                    d_basis[j, b + n] = total(sums[n])
        share = broadcast(1 / max(size, 1))
        for b in range(0, width, LANES):
            for axis in range(len(affine)):
                summed = broadcast(0)
                for j in range(size):
                    d_u = gate(load_flat(basis, j * width + b), load_flat(d_basis, j * width + b))
                    summed = fma(d_u, broadcast(offsets[j, axis]), summed)
                at = axis * width + b
                store_flat(d_chunk, at, fma(summed, share, load_flat(d_chunk, at)))
    for at in range(0, affine.size, LANES):
        store_flat(d_affine, at, fma(load_flat(d_chunk, at), broadcast(1), load_flat(d_affine, at)))
