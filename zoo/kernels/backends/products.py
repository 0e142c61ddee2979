"""Matrix products at the processor's peak.

`torch.matmul` gives float32 to MKL, which runs at less than half of oneDNN's speed on AMD's
processors, and no faster than it on Intel's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.internals.operators import onednn_linear
from zoo.kernels.backends.tiles import (
    COLUMNS,
    ROWS,
    VECTORS,
    in_panels,
    in_threads,
    multiply_tile,
    tile_loop,
)
from zoo.layers.jit import cached_njit
from zoo.layers.simd import LANES, load_flat, prefetch, total

_LARGE = 2**23  # multiplications; oneDNN compiles a loop for each new shape
_BLOCK = 384  # the side of a square that stays in the second-level cache
_LARGE_PASS = 2**28  # multiplications, from which a loop of `normal_product` is worth compiling
_CONVERTED = 2**21  # entries at a time, which the cache should hold
_FEW, _BAND, _RUN = 5, 16, 1024  # columns of v, rows of X and columns of X that are taken together
_AHEAD = 256  # columns

_dot_few, _multiply_few = tile_loop(_FEW, by_lanes=True), tile_loop(_FEW)


def inner(a: Tensor, b: Tensor) -> Tensor:
    """Compute the inner products of all rows of `a` with all rows of `b`: `a @ b.T`.

    Args:
        a: `[..., k]`.
        b: `[n, k]`, of the same type. It may be the transpose of a contiguous matrix.

    Returns:
        `[..., n]`.
    """
    if not (_is_large_float32(a, b) and torch.backends.mkldnn.is_available()):
        return a @ b.T
    # For any other strides oneDNN falls back on a loop that is a thousand times slower.
    b = b if b.T.is_contiguous() else b.contiguous()
    return onednn_linear(a.reshape(-1, a.shape[-1]).contiguous(), b).view(*a.shape[:-1], len(b))


def inner_lower(a: Tensor, lower: Tensor) -> Tensor:
    """Compute `inner(a, lower)` for a lower triangular matrix, in about half of the time."""
    if not _is_large_float32(a, lower):
        return a @ lower.T
    rows, lower = a.reshape(-1, len(lower)), lower.contiguous()
    panels, tiled = in_panels(rows), len(lower) - len(lower) % ROWS
    out, threads = a.new_zeros(len(lower), len(panels) * COLUMNS), torch.get_num_threads()
    arrays = lower.numpy(), panels.numpy(), out.numpy()
    in_threads(lambda thread, _: _add_triangular(*arrays, thread, threads), threads)
    out[tiled:, : len(rows)] = lower[tiled:] @ rows.T
    return out.T[: len(rows)].contiguous().view(a.shape)


@cached_njit(nogil=True)
def _add_triangular(
    lower: np.ndarray, panels: np.ndarray, out: np.ndarray, first: int, step: int
) -> None:
    """Add `lower` times the panels to every `step`th whole tile of the rows of `out`."""
    size, width = out.shape
    for left in range(0, width, _BLOCK):
        for start in range(0, size, _BLOCK):
            for row in range(first * ROWS, size - ROWS + 1, step * ROWS):
                depth = min(row + ROWS - start, _BLOCK)
                if depth <= 0:
                    continue
                for column in range(left, min(left + _BLOCK, width), COLUMNS):
                    a, b = (lower, row * size + start, size), column * size + start * COLUMNS
                    c = out, row * width + column, width
                    multiply_tile(c, a, (panels, b, COLUMNS), depth, True)


def normal_product(pieces: Sequence[tuple[Tensor, float]], v: Tensor) -> Tensor:
    """Compute the sum of `weight * X.T @ X @ v`, reading each X from memory once.

    Args:
        pieces: Each X with its weight. X is the first `len(v)` columns of a contiguous matrix,
            which is finite, and in the type of `v` or, for float32, in float16.
        v: `[columns, few]`.

    Returns:
        `[columns, few]`, in the type of `v`.
    """
    size, count = v.shape
    entries = sum(len(rows) for rows, _ in pieces) * size
    if not (_has_loops(v) and size >= COLUMNS and entries * count >= _LARGE_PASS):
        out = torch.zeros_like(v)
        for rows, weight in pieces:
            for block in rows[:, :size].split(max(_CONVERTED // size, 1)):
                converted = block.to(v.dtype)
                out.addmm_(converted.T, converted @ v, alpha=weight)
        return out
    padded = F.pad(v.T, (0, -size % COLUMNS, 0, -count % _FEW)).contiguous()
    totals = padded.new_zeros(torch.get_num_threads(), *padded.shape)

    def work(thread: int, _: int) -> None:
        for piece, weight in pieces[thread :: len(totals)]:
            rows = (piece.view(torch.int16) if piece.dtype == torch.float16 else piece).numpy()
            # The loops read on into the next row, so the last few are copied to where there is one.
            inside = (len(rows) - 1) // VECTORS * VECTORS
            last = np.zeros((VECTORS + 1, rows.shape[1]), rows.dtype)
            last[: len(rows) - inside] = rows[inside:]
            for part in rows[:inside], last[:VECTORS]:
                _add_normal(part, np.float32(weight), padded.numpy(), totals[thread].numpy())

    in_threads(work, len(totals))
    return totals.sum(0)[:count, :size].T


@cached_njit(nogil=True)
def _add_normal(x: np.ndarray, weight: np.float32, v: np.ndarray, out: np.ndarray) -> None:
    """Add `weight * v @ x.T @ x` to `out`, by bands of rows, which the cache holds."""
    (count, width), stride = v.shape, x.shape[1]
    lanes, u = np.empty((count, _BAND * LANES), np.float32), np.empty((count, _BAND), np.float32)
    for top in range(0, len(x), _BAND):
        rows = min(_BAND, len(x) - top)
        for start in range(0, width, _RUN):
            depth = min(_RUN, width - start) // LANES
            for row in range(0, rows, VECTORS):
                for i in range(0, count, _FEW):
                    c = lanes, (i * _BAND + row) * LANES, _BAND * LANES
                    b = x, (top + row) * stride + start, stride
                    _dot_few(c, (v, i * width + start, width), b, depth, start > 0)
        for i in range(count):
            for row in range(rows):
                u[i, row] = weight * total(load_flat(lanes, (i * _BAND + row) * LANES))
        for start in range(0, width, COLUMNS):
            for row in range(top, top + rows):  # too many streams for the processor to foresee
                for line in range(0, COLUMNS, 32):
                    prefetch(x, row * stride + start + _AHEAD + line)
            for i in range(0, count, _FEW):
                target, band = (out, i * width + start, width), (x, top * stride + start, stride)
                _multiply_few(target, (u, i * _BAND, _BAND), band, rows, True)


def _is_large_float32(a: Tensor, b: Tensor) -> bool:
    is_large = a.numel() * len(b) >= _LARGE
    return is_large and _has_loops(a) and _has_loops(b)


def _has_loops(x: Tensor) -> bool:
    is_plain = x.device.type == "cpu" and x.dtype == torch.float32 and not x.requires_grad
    return is_plain and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
