"""The eigendecomposition of a symmetric matrix of any size."""

import scipy.linalg
import torch
from torch import Tensor

from zoo.runtime.memory import require_memory

_MOST_ROWS = 32_766  # torch asks LAPACK for 2 n^2 + 6 n + 1 numbers, and counts them in 32 bits


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of `[..., n, n]`, as torch does.

    A matrix beyond torch's limit goes to LAPACK's `syevr`, whose workspace is linear in n.
    """
    rows = matrices.shape[-1]
    workspace = (2 if rows <= _MOST_ROWS else 1) * rows**2  # beside the eigenvectors
    size, what = (matrices.numel() + workspace) * matrices.itemsize, f"Decomposing {rows:,} rows"
    require_memory(size, matrices.device, what)
    if rows <= _MOST_ROWS:
        return torch.linalg.eigh(matrices)
    values, vectors = scipy.linalg.eigh(matrices.cpu().numpy(), driver="evr", check_finite=False)
    return torch.from_numpy(values).to(matrices), torch.from_numpy(vectors).to(matrices)
