"""A continuous hidden layer is Linear, an activation's mean along each piece, and Linear."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program import duals
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Signal
from zoo.layers.continuous_hidden import ContinuousHidden

_DUALS = {"relu": duals.relu, "tanh": duals.tanh}
_GAPS = 12


@kernel_rule(ContinuousHidden)
def continuous_hidden(call: Call, x: Signal | Known) -> Signal:
    layer = call.target
    if layer.kind == "function" or layer.is_refined:
        what = "a refined layer" if layer.is_refined else "a weight function of z"
        raise NoTwinError(f"{what} does not have independent pieces")
    dual: duals.Dual = _DUALS[layer.activation]
    if layer.kind == "affine":
        dual = AffinePieces(dual)
    knots = call.apply(layer.knots, x)
    if layer.kind == "affine" and knots.offset:
        raise NoTwinError("its knots' bias is a constant, and only zero or a random one has a rule")
    if layer.kind == "affine":  # its dual is of no pointwise function, which could be expanded
        knots = replace(knots, has_terms=False)
    pieces = knots.activated(layer._g.function, dual).along(-1)
    readout = call.weighted(pieces, layer.readout, layer.readout.out_features)
    return readout.rearranged(lambda ids: ids.movedim(1, -1))


@formula("affine_pieces")
@dataclass(frozen=True)
class AffinePieces:
    """The dual of an activation's mean along a piece between two independent knots.

    At positions s and t of the piece the covariance is rho(s, t) K, with rho = (1-s)(1-t) + st.
    F is integrated over the unit square, and so is rho Fdot.
    """

    dual: duals.Dual

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return duals.Averaged(self.dual, self.terms)(k, left, right)

    @property
    def terms(self) -> tuple[tuple[float, ...], ...]:
        return _terms(homogeneous=self.dual is duals.relu)


@cache
def _terms(homogeneous: bool) -> tuple[tuple[float, ...], ...]:
    """Rows of a weight, rho(s, t), rho(s, s) and rho(t, t).

    A position is the angle of (1 - s, s), so the correlation is the cosine of a gap. Reflection
    leaves only positive gaps to do. The nodes crowd at gap 0, where equal inputs have a kink.
    """
    u, du = duals.gauss_rule(_GAPS)
    gap, d_gap = (math.pi / 2 * u**2)[:, None], (math.pi * u * du)[:, None]
    v, dv = duals.gauss_rule(16 if homogeneous else 6)
    start = (math.pi / 2 - gap) * v
    s, t = (1 / (np.cos(angle) + np.sin(angle)) for angle in (start, start + gap))
    weight = 2 * d_gap * (math.pi / 2 - gap) * dv * (s * t) ** 2
    if homogeneous:  # the deviations factor out, which leaves one node for each gap
        weight = (weight * s * t).sum(1, keepdims=True)
        s = t = np.ones_like(gap)
    columns = np.broadcast_arrays(weight, np.cos(gap) * s * t, s * s, t * t)
    return tuple(map(tuple, np.stack(columns, -1).reshape(-1, 4).tolist()))
