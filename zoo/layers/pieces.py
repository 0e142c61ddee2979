"""Functions on [0, 1] that are polynomials on equal pieces, as sums of uniform B-splines.

A table has a row for each B-spline: `pieces + degree` rows. Those of degree 0 are the values on the
pieces, those of degree 1 the values at their ends, and those of degree 3 a spline's control points.
"""

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional as F

from zoo.internals.functorch import is_stored, is_transformed
from zoo.layers.activations import ActivationName, activation_named


def b_splines(s: Tensor, degree: int) -> Tensor:
    """The `degree + 1` that cover a piece, at its positions s, by Cox and de Boor's recursion."""
    values, s = torch.ones_like(s)[..., None], s[..., None]
    for d in range(1, degree + 1):
        k = torch.arange(d + 1, device=s.device)
        values = (F.pad(values, (1, 0)) * (s + d - k) + F.pad(values, (0, 1)) * (k + 1 - s)) / d
    return values


def centres(pieces: int, degree: int, device: torch.device) -> Tensor:
    """The position z of each of a table's rows."""
    rows = torch.arange(pieces + degree, dtype=torch.float64, device=device)
    return (rows - (degree - 1) / 2) / pieces


def values_at(table: Tensor, z: Tensor, degree: int) -> Tensor:
    """The function at positions `[points]`, as `[points, columns]`. The end pieces go on beyond."""
    pieces = len(table) - degree
    piece = (z * pieces).floor().clamp(0, pieces - 1)
    shares = b_splines(z * pieces - piece, degree).to(table.dtype)
    total = table.index_select(0, piece.long()) * shares[:, :1]
    for k in range(1, degree + 1):
        total = total.addcmul(table.index_select(0, piece.long() + k), shares[:, k, None])
    return total


def masses_between(masses: Tensor, edges: Tensor, degree: int) -> Tensor:
    """A density's integral between each two edges, from the masses of its B-splines."""
    cumulative = F.pad(masses.double().cumsum(0), (0, 0, 1, 0))
    return values_at(cumulative, edges, degree + 1).diff(dim=0).to(masses.dtype)


def nested_edges(pieces: int, new: int, device: torch.device) -> Tensor:
    """The edges of `new` pieces that each cut or join whole old ones, as evenly as they can."""
    if new <= pieces:
        return (torch.arange(new + 1, device=device) * pieces // new).double() / pieces
    index = torch.arange(new + 1, device=device)
    owner = index * pieces // new
    first, following = ((each * new + pieces - 1) // pieces for each in (owner, owner + 1))
    return (owner + (index - first).double() / (following - first)) / pieces


def spline_on(table: Tensor, new: int) -> Tensor:
    """A cubic spline's control points on `new` pieces: its values less h^2 / 6 of its curvature.

    That is the same function if each old piece is cut into a whole number of new ones.
    """
    pieces, z = len(table) - 3, centres(new, 3, table.device)
    if new < pieces:  # a far extrapolation would amplify the last piece's roughness
        z = z.clamp(-1 / pieces, 1 + 1 / pieces)
    bends = values_at(table.diff(n=2, dim=0), z, 1)
    return values_at(table, z, 3) - min(pieces / new, 1) ** 2 / 6 * bends


def affine_means(u: Tensor, activation: ActivationName, is_trained: bool) -> Tensor:
    """The activation's mean along each straight piece between the knots `[..., pieces + 1]`."""
    # Half precision would lose the difference between two knots.
    u = u.to(torch.promote_types(u.dtype, torch.float32))
    is_eager = not (is_transformed() or torch.compiler.is_compiling() or torch.jit.is_tracing())
    # Only training is worth the time that the loops take to compile.
    if is_eager and is_trained and u.requires_grad and u.is_cpu and u.dtype == torch.float32:
        return _FusedMeans.apply(u, activation)
    return _plain_means(u, activation)


def _plain_means(u: Tensor, activation: ActivationName) -> Tensor:
    return activation_named(activation).mean_between(u[..., :-1], u[..., 1:])


class _FusedMeans(torch.autograd.Function):
    """One pass gives each piece's mean and its slopes in both knots, and one more the gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, u: Tensor, activation: ActivationName) -> Tensor:
        from zoo.layers import piece_loops

        means = u.new_empty(*u.shape[:-1], u.shape[-1] - 1)
        slopes = u.new_empty(2, *means.shape)
        piece_loops.means(activation, _rows(u), _rows(means), _rows(slopes[0]), _rows(slopes[1]))
        ctx.save_for_backward(u, slopes)
        ctx.save_for_forward(slopes)
        ctx.activation = activation  # type: ignore[attr-defined]
        return means

    @staticmethod
    def backward(ctx: FunctionCtx, d_means: Tensor) -> tuple[Tensor, None]:
        from zoo.layers import piece_loops

        (u, slopes), activation = ctx.saved_tensors, ctx.activation  # type: ignore[attr-defined]
        if torch.is_grad_enabled():  # the gradient is itself to be differentiated
            return torch.func.vjp(lambda u: _plain_means(u, activation), u)[1](d_means)[0], None
        if not is_stored(d_means):
            return F.pad(d_means * slopes[0], (0, 1)) + F.pad(d_means * slopes[1], (1, 0)), None
        d_u = u.new_empty(u.shape)
        piece_loops.gradient(_rows(d_means), _rows(slopes[0]), _rows(slopes[1]), _rows(d_u))
        return d_u, None

    @staticmethod
    def jvp(ctx: FunctionCtx, d_u: Tensor, _: None) -> Tensor:
        (slopes,) = ctx.saved_tensors  # type: ignore[attr-defined]
        return d_u[..., :-1] * slopes[0] + d_u[..., 1:] * slopes[1]


def _rows(x: Tensor) -> np.ndarray:
    return x.detach().contiguous().numpy().reshape(-1, x.shape[-1])
