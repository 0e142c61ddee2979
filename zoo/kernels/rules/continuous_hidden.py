"""A continuous hidden layer is Linear, an activation's mean along each piece, and Linear."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program import duals
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Signal
from zoo.layers.continuous_hidden import ContinuousHidden
from zoo.layers.pieces import b_splines
from zoo.layers.smooth import Bumps

Terms = tuple[tuple[float, ...], ...]
"""Those of `duals.Averaged`."""

# The sigmoid is a mixture of normal distribution functions, so SiLU is one of GELUs.
_GELUS = [(share * 2**0.5 / rate, rate / 2**0.5) for share, rate in duals.TANH_AS_ERFS]
_SILU = tuple((c * d, a * b, a * a, b * b) for c, a in _GELUS for d, b in _GELUS)
_DUALS: dict[str, duals.Dual] = {
    "relu": duals.relu,
    "tanh": duals.tanh,
    "gelu": duals.gelu,
    "silu": duals.Averaged(duals.gelu, _SILU),
    "erf": duals.erf,
    "sine": duals.sine,
}
_GAPS = 12


@kernel_rule(ContinuousHidden)
def continuous_hidden(call: Call, x: Signal | Known) -> Signal:
    layer = call.target
    if layer.kind in ("function", "mlp") or layer.refinement is not None:
        what = "a weight function of z" if layer.refinement is None else "a refined layer"
        raise NoTwinError(f"{what} does not have independent pieces")
    if layer.basis and isinstance(x, Signal) and x.is_final:
        raise NoTwinError("it follows a layer with a correlation length, which does not widen")
    dual, knots = _DUALS[layer.activation], call.apply(layer.knots, x)
    if layer.basis or layer.kind != "constant":
        if knots.offset:
            raise NoTwinError(
                "its knots' bias is a constant, and only zero or a random one has a rule"
            )
        # Its dual is of no pointwise function, which could be expanded.
        dual, knots = _along_z(layer, dual), replace(knots, has_terms=False)
    pieces = knots.activated(layer._g.function, dual).along(-1)
    readout = call.weighted(pieces, layer.readout, layer.out_features)
    readout = readout.rearranged(lambda ids: ids.movedim(1, -1))
    # More pieces add no bumps, so the outputs' covariance has a mean but stays random.
    return replace(readout, is_final=True) if layer.basis else readout


def _along_z(layer: ContinuousHidden, dual: duals.Dual) -> duals.Dual:
    if isinstance(layer.basis, Bumps):
        return duals.Averaged(dual, _smooth_terms(layer.basis))
    if layer.kind == "spline":
        return duals.Averaged(dual, _spline_terms(layer.nodes))
    return AffinePieces(dual)


def _smooth_terms(bumps: Bumps) -> Terms:
    """At a distance d, both W and a have the correlation rho = exp(-d^2 / 2 length^2).

    So F at rho K is integrated against rho, and against 2 (1 - d), the density of distances.
    """
    reach, (u, du) = min(1.0, 6 * bumps.length), duals.gauss_rule(2 * _GAPS)
    distance = reach * u
    rho = np.exp(-((distance / bumps.length) ** 2) / 2)
    weight = bumps.gain**2 / bumps.size * 2 * (1 - distance) * rho * reach * du
    return tuple((w, r, 1.0, 1.0) for w, r in zip(weight.tolist(), rho.tolist(), strict=True))


@cache
def _spline_terms(nodes: int) -> Terms:
    """The layer's own Gauss points, in pieces that share a control point.

    Both W and a have the covariance rho(s, t) = sum of B(s) B(t), over the B-splines.
    """
    s, ds = duals.gauss_rule(nodes)
    cubics = b_splines(torch.tensor(s, device="cpu"), 3).numpy()
    own, rows = (cubics**2).sum(1), []
    for shift in range(-3, 4):
        rho = cubics @ np.eye(4, k=shift) @ cubics.T
        columns = np.broadcast_arrays(np.outer(ds, ds) * rho, rho, own[:, None], own)
        rows += np.stack(columns, -1).reshape(-1, 4).tolist()
    return tuple(map(tuple, rows))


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
    def terms(self) -> Terms:
        return _terms(homogeneous=self.dual is duals.relu)


@cache
def _terms(homogeneous: bool) -> Terms:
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
