"""Operations on functions, whose maps over positions depend on where each side is sampled."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import MatrixMap, PositionMap
from zoo.kernels.program.steps import Context, Covariance, Side, Step
from zoo.kernels.program.weight_functions import FeatureKernel, LearnedMap
from zoo.runtime.memory import require_memory

OfSide = Callable[[Side], Tensor]
Transform = Callable[[Tensor, Side], Tensor]
"""From [samples, channels, positions] to [samples, channels, new positions]."""


@formula("computed")
@dataclass(frozen=True)
class Computed(ops.Input):
    """An input whose values, [samples, channels, positions], are computed from the known ones."""

    compute: OfSide

    def values(self, side: Side) -> Tensor:
        return side.memo(self, self.compute)


@dataclass(frozen=True, eq=False, kw_only=True)
class OfBasis:
    """What features read of a basis's map. It is private, to stay out of a stored tile's key."""

    _transform: Transform | None = None
    _is_fixed: bool = False

    @property
    def transform(self) -> Transform | None:
        """The product with the map's matrix, at a cost that is linear in the points."""
        return self._transform

    @property
    def is_fixed(self) -> bool:
        """Whether its points are a constant of the model."""
        return self._is_fixed


@formula("mapped")
@dataclass(frozen=True, eq=False)
class Mapped(OfBasis, MatrixMap):
    """One map for each side, whose matrix is [1 or samples, new positions, positions]."""

    matrix: OfSide
    carries_terms = False

    def matrix_of(self, side: Side, positions: int) -> Tensor:
        return side.memo(self, self.matrix)


@formula("synthesis")
@dataclass(frozen=True, eq=False)
class Synthesis(OfBasis, PositionMap):
    """From independent coefficients: K'(t, t') = sum_m psi_m(t) K[m] psi_m(t').

    An input of one position stands for every mode. `basis` is [1 or samples, points, modes].
    """

    basis: OfSide
    _is_shared: Callable[[Side], bool]
    carries_terms = False

    def is_shared(self, side: Side) -> bool:
        """Tell whether all samples have one basis, without building it."""
        return self._is_shared(side)

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values[..., None] * side.memo(self, self.basis).mT[:, None]

    def reads_pairs(self, pairs: bool) -> bool:
        return False

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        left, right = context.across(*context.memos(self, self.basis))
        if k.nngp.shape[2] == 1:
            if context.pairs:
                return k.map(lambda k: k[..., None] * (left @ right.mT))
            return k.map(lambda k: k * (left * right).sum(3))
        if context.pairs:
            return k.map(lambda k: (left * k[:, :, None]) @ right.mT)
        return k.map(lambda k: ((left * right) @ k[..., None])[..., 0])


@formula("mixed_modes")
@dataclass(frozen=True, eq=False)
class MixedModes(PositionMap):
    """The maps over modes of an operator layer: the `covariance` and `terms` of its `Mixing`."""

    covariance: Callable[[Tensor], Tensor]
    _terms: Callable[[Tensor], Tensor]  # private, to stay out of a stored tile's key
    carries_terms = False

    def terms(self, values: Tensor) -> Tensor:
        """`apply`, which needs nothing of a side."""
        return self._terms(values)

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return self.terms(values)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(self.covariance)


@formula("trace")
@dataclass(frozen=True, eq=False)
class Trace(PositionMap):
    """Each position is a group, so K' is the sum over matching positions."""

    carries_terms = False

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values[..., None]

    def reads_pairs(self, pairs: bool) -> bool:
        return False

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        k = k.map(lambda k: k.sum(2, keepdim=True))
        return k.map(lambda k: k[..., None]) if context.pairs else k


@formula("integral")
@dataclass(frozen=True, eq=False)
class Integral(LearnedMap):
    """Under an MLP weight function: K' = sum kappa K and T' = sum (kappa T + theta K).

    The sums go over both input positions s, with their quadrature weights. `edges` gives the MLP's
    inputs, [1 or samples, t, s, inputs], and those weights, [1 or samples, s].
    """

    features: FeatureKernel
    edges: Callable[[Side], tuple[Tensor, Tensor]]
    _last: list[Tensor] = field(default_factory=list)

    def moments(self, values: Tensor, side: Side) -> Tensor:
        inputs, weights = side.memo(self, self.edges)
        factors = side.memo((self, "factors"), lambda _: self.features.factors(inputs))
        return torch.einsum("...ncs,ntsr->...ncrt", values * weights[:, None], factors)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        (u1, w1), (u2, w2) = context.memos(self, self.edges)
        w1, w2 = context.across(w1, w2)
        both = torch.stack(k) * w1[..., None] * w2[..., None, :]
        if len(u1) == len(u2) == 1:
            return self._sum(u1[0], u2[0], both)
        n1, n2 = both.shape[1:3]
        u1, u2 = (u.expand(n1, n2, *u.shape[2:]) for u in context.across(u1, u2))
        sums = [
            torch.stack(self._sum(u1[i, j], u2[i, j], both[:, i, j, None, None]))
            for i in range(n1)
            for j in range(n2)
        ]
        return Covariance(*torch.cat(sums, 1)[:, :, 0].unflatten(1, (n1, n2)))

    def _sum(self, u1: Tensor, u2: Tensor, both: Tensor) -> Covariance:
        # On a shared grid, every tile has the same edges.
        if not (self._last and all(map(torch.equal, self._last[:2], (u1, u2)))):
            size = u1[..., 0].numel() * u2[..., 0].numel()
            require_memory(
                48 * size, u1.device, "The twin of an MLP weight function on these points"
            )
            grams = self.features.between(u1, self.features.side(u2))
            grams = grams.view(2, *u1.shape[:2], *u2.shape[:2]).permute(0, 2, 4, 1, 3).contiguous()
            self._last[:] = u1, u2, grams
        kappa, theta = self._last[2]
        nngp, ntk = torch.tensordot(both, kappa, 2)
        return Covariance(nngp, ntk + torch.tensordot(both[0], theta, 2))
