"""Measures the part of a kernel that tells samples apart, which float32 may be too coarse for.

Each stock layer shrinks the differences between samples, and adds a bias that all of them share.
A deep network's kernel, or one of small inputs, is thus a constant plus a far smaller signal.
"""

import torch
from torch import Tensor

from zoo.data import batches
from zoo.kernels.gram.tiling import Samples, Tiling

# The least signals for which float32 is used. The loops round in every layer and a tile once. A
# result has the lowest bar, since its caller expects the inputs' dtype.
LEAST_IN_LOOPS, LEAST_IN_TILES, LEAST_IN_RESULTS = 1e-3, 1e-4, 1e-5

LEAST_IN_ANGLES = 5e-14  # in float64: a few times the gap at which the duals take a cosine for 1

_PROBED_SAMPLES = 4


@torch.no_grad()
def signal(tiling: Tiling, samples: Samples, matrices: Tensor | None = None) -> float:
    """The median of 1 - 2 K(a, b) / (K(a, a) + K(b, b)) over a few samples, in the fainter kernel.

    It is 1 where nothing can be compared, as between clouds of unequal sizes.

    Args:
        tiling: The kernel.
        samples: Those that the probed ones are evenly spaced among.
        matrices: The tiling's matrices of all the samples, if they are at hand.
    """
    if len(set(samples.rows)) > 1:
        return 1.0
    picked, rows = _distinct(samples), samples.rows[0]
    if matrices is None or len(picked) == 1:
        parts = [batches.take(samples.x, slice(index, index + 1)) for index in picked]
        if len(parts) == 1:  # a lone sample meets its own mean value
            x = parts[0]
            if not (isinstance(x, Tensor) and x.is_floating_point() and x.min() < x.max()):
                return 1.0
            parts.append(x.mean().expand_as(x))
        probed, picked = Samples(batches.join(parts), [rows] * len(parts)), list(range(len(parts)))
        matrices = tiling.matrices(probed, None, torch.float64, progress=False)
    by_sample = matrices.unflatten(3, (-1, rows)).unflatten(2, (-1, rows))
    k = torch.einsum("kmapbp->kab", by_sample)[:, picked][:, :, picked]
    a, b = torch.triu_indices(len(picked), len(picked), 1)
    signals = 1 - 2 * k[:, a, b] / (k[:, a, a] + k[:, b, b])
    return signals.nanmedian(1).values.nan_to_num(1.0).min().item()


def _distinct(samples: Samples) -> list[int]:
    """The indices of evenly spaced samples, without those that repeat an earlier one."""
    last = len(samples.rows) - 1
    found: dict[int, list[Tensor]] = {}
    for place in range(_PROBED_SAMPLES):
        index = place * last // (_PROBED_SAMPLES - 1)
        tensors = batches.tensors_of(batches.take(samples.x, slice(index, index + 1)))
        if not any(all(map(torch.equal, tensors, other)) for other in found.values()):
            found[index] = tensors
    return list(found)
