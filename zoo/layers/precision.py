"""What must stay out of half precision: coordinates, quadrature, and sums over many points.

bfloat16 has 8 bits: it tells 256 coordinates of an axis apart, and a running sum of ones stops at
256. float16 has 11, and rounds the weights of a 4096 x 4096 grid to one bit.

Under mixed precision only the weights that mix channels work in half precision. The rest keeps
float32, or float64 where positions come in it: the integrals of pieces, weight functions and their
nodes; patch whitening and the Gaussian activation; positions, offsets, means over points and rigid
fits; bases, quadrature and synthesis. The loss is given float32.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def full_precision(like: Tensor) -> AbstractContextManager:
    """Suspends autocast on the tensor's device."""
    if not _is_autocast(like):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if autocast may have narrowed it. A model cast to half precision stays so."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if _is_autocast(x) else x


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
