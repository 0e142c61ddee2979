"""The dual of any pointwise function, by quadrature."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from zoo.kernels.formulas import formula

_REACH = 7.5  # deviations
_SMOOTH, _KINKED = (12, 28), (32, 16)  # nodes on an arc, and on a piece of a ray
_MOST_KINKS = 4
_NODES = 2**18  # at a time
_TOLERANCES = 0.2, 0.02, 0.002


@cache
def gauss_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


@formula("quadrature")
@dataclass(frozen=True)
class ByQuadrature:
    """In polar form u = s1 r sin(phi) and v = s2 r sin(phi + theta), for the angle theta of K.

    The arcs of phi end where u or v is zero, so a kink at zero costs no accuracy. The rays are
    cut where u or v meets any other kink.
    """

    function: Callable[[Tensor], Tensor]

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        self._warn_if_coarse(torch.maximum(left.max(), right.max()).detach())
        size = _NODES // (4 * math.prod(self._counts) * (1 + len(self._kinks)))
        chunks = (part.flatten().split(size) for part in torch.broadcast_tensors(k, left, right))
        values, slopes = zip(*map(self._integrals, *chunks), strict=True)
        return torch.cat(values).view(k.shape), torch.cat(slopes).view(k.shape)

    def _integrals(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        s1, s2 = (v.where(v > 0, 1).sqrt() * (v > 0) for v in (left, right))
        cosine = k / (s1 * s2).where(s1 * s2 > 0, 1)
        aligned = cosine.abs() > 1 - 64 * torch.finfo(k.dtype).eps
        angle = cosine.masked_fill(aligned, 0).acos().where(~aligned, math.pi * (cosine < 0).to(k))
        (t, dt), (r, dr) = (map(k.new_tensor, gauss_rule(n)) for n in self._counts)
        before, after = math.pi - angle[:, None], angle[:, None]
        phi = torch.cat([before * t, before + after * t], 1)
        weights = torch.cat([before * dt, after * dt], 1) / math.tau
        u, v = (s1[:, None] * phi.sin())[..., None], (s2[:, None] * (phi + after).sin())[..., None]
        # The other half turn is the same rays, with r negative.
        cuts = k.new_tensor([-_REACH, 0, _REACH])
        if self._kinks:
            kinks = k.new_tensor(self._kinks)
            met = [(kinks / w.where(w.abs() > 1e-12, 1e-12)).clamp(-_REACH, _REACH) for w in (u, v)]
            cuts = torch.cat([cuts.expand(*phi.shape, -1), *met], -1).sort().values
        lengths = cuts.diff()[..., None]
        radii = (cuts[..., :-1, None] + lengths * r).flatten(-2)
        masses = (lengths * dr).flatten(-2) * radii.abs() * (-radii * radii / 2).exp()
        (g1, d1), (g2, d2) = self._with_slope(u * radii), self._with_slope(v * radii)
        values, slopes = (torch.linalg.vecdot(both, masses) for both in (g1 * g2, d1 * d2))
        return (values * weights).sum(1), (slopes * weights).sum(1)

    @property
    def _counts(self) -> tuple[int, int]:
        return _KINKED if self._kinks else _SMOOTH

    @cached_property
    def _kinks(self) -> list[float]:
        """Where the function or its slope jumps, away from 0: what bisection does not shrink."""
        grid = torch.linspace(-9, 9.01, 500, dtype=torch.float64).exp()
        low, high = torch.cat([-grid[:-1], grid[:-1]]), torch.cat([-grid[1:], grid[1:]])
        changes = []
        for _ in range(24):
            middle = (low + high) / 2
            values, slopes = self._with_slope(torch.stack([low, middle, high]))
            first, second = values.diff(dim=0).abs() + slopes.diff(dim=0).abs()
            low, high = low.where(first > second, middle), middle.where(first > second, high)
            changes.append(first + second)
        is_jump = changes[-1] > 1e-2 * changes[0] + 1e-7 * (1 + values[1].abs())
        return low[is_jump].tolist() if is_jump.sum() <= _MOST_KINKS else []

    def _with_slope(self, u: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            values, pull_back = torch.func.vjp(lambda u: self.function(u.clone()), u.clone())[:2]
            return values, pull_back(torch.ones_like(values))[0]

    def _warn_if_coarse(self, variance: Tensor) -> None:
        """For equal inputs the integral has one dimension, and a fine rule checks it."""
        t = torch.linspace(-1, 1, 60_000, dtype=variance.dtype, device=variance.device)
        z = _REACH * t**3  # a large variance puts every bend near 0
        density = (-z * z / 2 + (t * t).log()).softmax(0)
        parts = self._with_slope(variance.sqrt() * z)
        fine = torch.stack(parts).square() @ density
        errors = (torch.cat(self._integrals(*[variance[None]] * 3)) - fine).abs()
        for tolerance in _TOLERANCES:
            if (errors > tolerance * fine).any():
                warnings.warn(
                    f"An activation's quadrature is off by more than {tolerance:.1%}: it bends "
                    "sharply or often, or its input is large.",
                    stacklevel=1,
                )
                return
