"""Orthonormal functions on [0, 1]. Each family maps points [...] to values [..., count]."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from zoo.layers.precision import full_precision

Family = Callable[[Tensor, int], Tensor]


def cosine(x: Tensor, count: int) -> Tensor:
    """1, then sqrt(2) cos(pi k x) for k = 1, 2, ..."""
    return _waves(x, math.pi * np.arange(count), np.zeros(count))


def sine(x: Tensor, count: int) -> Tensor:
    """sqrt(2) sin(pi k x) for k = 1, 2, ..., which vanish at both ends."""
    return _waves(x, math.pi * np.arange(1, count + 1), np.full(count, math.pi / 2))


def fourier(x: Tensor, count: int) -> Tensor:
    """1, then sqrt(2) cos(2 pi k x) and sqrt(2) sin(2 pi k x) for k = 1, 2, ..."""
    index = np.arange(count)
    return _waves(x, 2 * math.pi * ((index + 1) // 2), math.pi / 2 * ((index + 1) % 2))


def legendre(x: Tensor, count: int) -> Tensor:
    """sqrt(2k + 1) P_k(2x - 1) for k = 0, 1, ..."""
    # Chebyshev polynomials double in number at each step, by T(m+j) = 2 T(m) T(j) - T(m-j),
    # where Legendre's own recurrence would launch a few operations for every degree.
    known = torch.stack([torch.ones_like(x), 2 * x - 1], -1)
    while known.shape[-1] < count:
        higher = 2 * known[..., -1:] * known[..., 1:] - known[..., :-1].flip(-1)
        known = torch.cat([known, higher], -1)
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        change = _chebyshev_to_legendre_op(count).to(x)
    else:
        change = _like(x, _chebyshev_to_legendre(count))
    with full_precision(x):
        return known[..., :count] @ change


FAMILIES: dict[str, Family] = {
    "cosine": cosine,
    "sine": sine,
    "fourier": fourier,
    "legendre": legendre,
}


def _waves(x: Tensor, frequencies: np.ndarray, phases: np.ndarray) -> Tensor:
    varies = frequencies > 0
    table = np.stack([frequencies, -phases * varies, np.sqrt(1.0 + varies)])
    frequency, phase, amplitude = _like(x, table)
    return amplitude * torch.addcmul(phase, x.unsqueeze(-1), frequency).cos()


@cache
def _chebyshev_to_legendre(count: int) -> np.ndarray:
    nodes = np.polynomial.chebyshev.chebpts1(count)
    chebyshev = np.polynomial.chebyshev.chebvander(nodes, count - 1)
    normalised = np.polynomial.legendre.legvander(nodes, count - 1)
    return np.linalg.solve(chebyshev, normalised * np.sqrt(2 * np.arange(count) + 1))


@torch.library.custom_op("zoo::chebyshev_to_legendre", mutates_args=())
def _chebyshev_to_legendre_op(count: int) -> Tensor:
    return torch.tensor(_chebyshev_to_legendre(count)).contiguous()


@_chebyshev_to_legendre_op.register_fake
def _(count: int) -> Tensor:
    return torch.empty(count, count, dtype=torch.float64)


def _like(x: Tensor, array: np.ndarray) -> Tensor:
    return torch.as_tensor(array, dtype=x.dtype, device=x.device)
