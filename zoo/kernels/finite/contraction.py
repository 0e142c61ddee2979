"""Inner products of the samples' gradients, by whichever contraction is cheaper for each layer.

A weight that maps inputs a_p to outputs with gradients d_p, at positions p, has the gradient
G = sum_p d_p a_p^T. Then <G, G'> is also sum_pq (d_p . d'_q) (a_p . a'_q), which forms no G.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from zoo.kernels.backends.products import inner

Factors = dict[int, tuple[Tensor, ...]]
"""By each parameter's id: its gradients `[samples, size]`, or the d and the a of which they are the
sum, each `[samples, positions, channels]`."""

_PANEL = 64  # rows or channels that are multiplied at once
_PAIRS = 2**22  # of positions, held at once


def products(
    left: Sequence[Factors],
    right: Sequence[Factors],
    weightings: Sequence[Mapping[int, float]],
    dtype: torch.dtype,
) -> Tensor:
    """Return the inner products of two batches' gradients, summed over matching outputs.

    Args:
        left: The factors of each output. Pass the same object twice for a symmetric result.
        right: Those of the other batch.
        weightings: For each result, the factor of each parameter's term.
        dtype: That of the products.

    Returns:
        `[weightings, n1, n2]`.
    """
    first, second = (next(iter(side[0].values()))[0] for side in (left, right))
    sums = first.new_zeros(len(weightings), len(first), len(second), dtype=dtype)
    for key in left[0]:
        ours = [factors[key] for factors in left]
        term = _contracted(ours, ours if left is right else [f[key] for f in right], dtype)
        for total, weighting in zip(sums, weightings, strict=True):
            if key in weighting:
                total.add_(term, alpha=weighting[key])
    return sums


def _contracted(
    left: list[tuple[Tensor, ...]], right: list[tuple[Tensor, ...]], dtype: torch.dtype
) -> Tensor:
    """Contract one parameter's terms, of which there is one for each output."""
    sides = [left] if left is right else [left, right]
    if len(left[0]) == 1:
        return _gram(zip(*([term[0] for term in side] for side in sides), strict=True), dtype)
    # All outputs share the inputs, so their gradients are as further channels of one.
    deltas = [torch.cat([term[0] for term in side], 2).to(dtype) for side in sides]
    inputs = [side[0][1].to(dtype) for side in sides]
    (n1, p1, outs), (n2, p2, ins) = deltas[0].shape, inputs[-1].shape
    by_weights = outs * ins * (n1 * n2 + 2 * (n1 * p1 + n2 * p2))  # small products run slower
    if n1 * p1 * n2 * p2 * (outs + ins) <= by_weights:
        return _by_positions(deltas[0], inputs[0], deltas[-1], inputs[-1])
    # A block of every sample's G at a time stays in the cache, and takes no new pages.
    blocks = (
        [
            d[..., i : i + _PANEL].mT @ a[..., j : j + 3 * _PANEL]
            for d, a in zip(deltas, inputs, strict=True)
        ]
        for i, j in product(range(0, outs, _PANEL), range(0, ins, 3 * _PANEL))
    )
    return _gram(blocks, dtype)


def _by_positions(d1: Tensor, a1: Tensor, d2: Tensor, a2: Tensor) -> Tensor:
    (n2, p2), p1 = d2.shape[:2], d1.shape[1]
    step, d2, a2 = max(_PAIRS // (p1 * n2 * p2), 1), d2.flatten(0, 1), a2.flatten(0, 1)
    pairs = zip(d1.split(step), a1.split(step), strict=True)
    terms = (inner(d, d2).mul_(inner(a, a2)).unflatten(2, (n2, p2)) for d, a in pairs)
    return torch.cat([term.sum((1, 3)) for term in terms])


def _gram(blocks: Iterable[Sequence[Tensor]], dtype: torch.dtype) -> Tensor:
    """Sum A B^T over the blocks (A, B), or A A^T over the blocks (A,) from half of the products."""
    total = None
    for block in blocks:
        a, *b = (part.flatten(1).to(dtype) for part in block)
        if total is None:
            total = a.new_zeros(len(a), len(block[-1]))
        if b:
            total += inner(a, b[0])
            continue
        for end in range(_PANEL, len(a) + _PANEL, _PANEL):
            total[:end, end - _PANEL : end] += inner(a[:end], a[end - _PANEL : end])
    assert total is not None
    return total if b else total.triu() + total.triu(1).T
