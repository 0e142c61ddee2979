"""Matrix products at the processor's peak.

`torch.matmul` gives float32 to MKL, which runs at less than half of oneDNN's speed on AMD's
processors, and no faster than it on Intel's.
"""

import torch
from torch import Tensor

from zoo.internals.operators import onednn_linear

_LARGE = 2**23  # multiplications; oneDNN compiles a loop for each new shape
_PANEL = 512


def inner(a: Tensor, b: Tensor) -> Tensor:
    """Compute the inner products of all rows of `a` with all rows of `b`: `a @ b.T`.

    Args:
        a: `[..., k]`.
        b: `[n, k]`, of the same type. It may be the transpose of a contiguous matrix.

    Returns:
        `[..., n]`.
    """
    if not _suits_onednn(a, b):
        return a @ b.T
    # For any other strides oneDNN falls back on a loop that is a thousand times slower.
    b = b if b.T.is_contiguous() else b.contiguous()
    return onednn_linear(a.reshape(-1, a.shape[-1]).contiguous(), b).view(*a.shape[:-1], len(b))


def inner_lower(a: Tensor, lower: Tensor) -> Tensor:
    """Compute `inner(a, lower)` for a lower triangular matrix, in about half of the time."""
    ends = range(_PANEL, len(lower) + _PANEL, _PANEL)
    return torch.cat([inner(a[..., :end], lower[end - _PANEL : end, :end]) for end in ends], -1)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        a.device.type == "cpu"
        and a.dtype == b.dtype == torch.float32
        and a.numel() * len(b) >= _LARGE
        and not (a.requires_grad or b.requires_grad)
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
