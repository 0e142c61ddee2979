"""Matrix products at the processor's peak.

`torch.matmul` gives float32 to MKL, which runs at less than half of oneDNN's speed on AMD's
processors, and no faster than it on Intel's.
"""

import numpy as np
import torch
from torch import Tensor

from zoo.internals.operators import onednn_linear
from zoo.kernels.backends.tiles import COLUMNS, ROWS, in_panels, in_threads, multiply_tile
from zoo.layers.jit import cached_njit

_LARGE = 2**23  # multiplications; oneDNN compiles a loop for each new shape
_BLOCK = 384  # the side of a square that stays in the second-level cache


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


def _is_large_float32(a: Tensor, b: Tensor) -> bool:
    return (
        a.device.type == "cpu"
        and a.dtype == b.dtype == torch.float32
        and a.numel() * len(b) >= _LARGE
        and not (a.requires_grad or b.requires_grad)
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
