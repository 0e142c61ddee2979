"""A hidden layer with a continuum of units (Le Roux and Bengio, 2007)."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import require_positive
from zoo.layers import pieces as splines
from zoo.layers.activations import ActivationName, activation_named
from zoo.layers.gaussian import GaussianLinear, Prior
from zoo.layers.mup import own_ratios, set_ratios
from zoo.layers.precision import full_precision, widened
from zoo.layers.smooth import Basis, Bumps, LearnedBasis

PieceKind = Literal["affine", "constant", "spline", "mlp"]

_DEGREES = {"constant": (0, 0), "affine": (1, 0), "mlp": (1, 0), "spline": (3, 3)}
"""Those of W and of a on each piece."""
_MLP_LENGTH = 0.03


class ContinuousHidden(nn.Module):
    """A hidden layer with a continuum of units (Le Roux and Bengio, 2007).

        f(x) = beta + integral over [0, 1] of a(z) g(W(z).x + b(z)) dz

    It maps `[..., in_features]` to `[..., out_features]`. `weight_at` gives W and b, `density_at`
    gives a, and `offset` is beta. The integral is taken over equal pieces:

    | `weight` | W(z) on a piece | a(z) | the integral |
    |---|---|---|---|
    | "affine" | straight, between two knots | constant | closed form |
    | "constant" | constant | constant | a sum: it is an ordinary layer |
    | "spline" | a cubic spline | a cubic spline | `nodes` Gauss points |
    | "mlp" | straight, between a small MLP's values | that MLP's | closed form |
    | a function | its values | constant | `nodes` Gauss points |

    An affine piece gives (G(u1) - G(u0)) / (u1 - u0), where G' = g. That is 0/0 at equal knots, so
    close ones take a rule of sixth order, and values and gradients keep their precision.

    `knots` holds W and b, and `readout` the masses of a, in the coefficients of their kind. With
    independent knots the layer has an exact twin, the limit of many pieces, which is the MLP's only
    for constant ones. With a correlation length it has one only as a model's last layer. There is
    one by Monte Carlo for all others. A twin knows neither the penalty nor random quadratures.

    Args:
        in_features: Size of x.
        out_features: Size of f(x).
        pieces: Number of pieces.
        weight: One of the names above. Or any function from z, shaped `[points, 1]`, to W(z),
            shaped `[points, in_features]`, with b(z) as an optional last column. It is trained if
            it is an `nn.Module`.
        activation: The function g.
        nodes: Gauss-Legendre nodes in each piece, for a spline or a function.
        prior: The distribution of the initial weights.
        correlation_length: Draw W and a from a Gaussian process of the covariance
            exp(-(z - z')^2 / 2 length^2), and not independently for each piece. The weights are
            then those of about 1.5 / length bumps, so that training keeps both smooth, and
            `pieces` only sets the quadrature: take 2 / length or more. For "mlp" it sets the MLP's
            width likewise and its initial frequencies, and is 0.03 by default.
        roughness: The weight of `penalty`, which our tasks add to the loss.
        min_nodes: Train with random quadratures (Solodskikh et al., 2023). In training mode, each
            call is then `to_finite(n)`, for an n drawn between this and `pieces`.

    Example:
        >>> layer, x = zoo.layers.ContinuousHidden(8, 3, pieces=16), torch.randn(5, 8)
        >>> torch.allclose(layer.refine(2)(x), layer(x), atol=1e-5)
        True
        >>> layer.weight_at(torch.linspace(0, 1, 50)).shape
        torch.Size([50, 9])
    """

    basis: Basis | None
    refinement: Tensor | None
    """The ratio of its pieces to those that it was built with, if `with_pieces` has cut them."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pieces: int = 64,
        weight: PieceKind | Callable[[Tensor], Tensor] = "affine",
        activation: ActivationName = "tanh",
        nodes: int = 4,
        prior: Prior = Prior(),
        *,
        correlation_length: float | None = None,
        roughness: float = 0.0,
        min_nodes: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(
            in_features=in_features, out_features=out_features, pieces=pieces, nodes=nodes
        )
        if not (callable(weight) or weight in get_args(PieceKind)):
            raise ValueError(f"weight must be a function or in {get_args(PieceKind)}: {weight!r}")
        if not 0 <= roughness < math.inf:
            raise ValueError(f"roughness must be finite and not negative, not {roughness}")
        if min_nodes is not None:
            require_positive(min_nodes=min_nodes)
        self.in_features, self.out_features = in_features, out_features
        self.pieces, self.nodes = pieces, nodes
        self.activation, self._g = activation, activation_named(activation)
        self.roughness, self.min_nodes = roughness, min_nodes
        self.kind = "function" if callable(weight) else weight
        self._degree, self._density_degree = _DEGREES.get(self.kind, (0, 0))
        self._rule = [part.tolist() for part in np.polynomial.legendre.leggauss(nodes)]
        self.basis = _basis(self.kind, correlation_length, prior)
        self.register_buffer("refinement", None)
        if callable(weight):
            self.weight_function = weight
        else:
            rows = self.basis.size if self.basis else pieces + self._degree
            self.knots = GaussianLinear(in_features, rows, prior=prior)
        masses = self.basis.size if self.basis else pieces + self._density_degree
        self.readout = GaussianLinear(masses, out_features, prior=prior)
        self.register_load_state_dict_pre_hook(expect_refinement)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.min_nodes:
            count = int(torch.randint(min(self.min_nodes, self.pieces), self.pieces + 1, ()))
            rows, masses = self.units(count)
            return F.linear(self._g.function(_applied(rows, x)), masses.T, self.offset)
        if self.kind == "function":
            means = self._means_by_quadrature(x)
        elif self.basis:
            means = self._means(self.knots(x) @ self._basis_at(self._degree).T).to(x.dtype)
            means = means @ self._basis_at(self._density_degree)
        else:
            means = self._means(self.knots(x)).to(x.dtype)
        return self.readout(self._weighted(means))

    @property
    def offset(self) -> Tensor:
        """The constant beta, `[out_features]`."""
        return _rows_of(self.readout)[:, -1]

    def weight_at(self, z: Tensor) -> Tensor:
        """Return the weight function W(z), with the bias b(z) as a last column.

        Args:
            z: Positions in [0, 1], of any shape.

        Returns:
            `[*z.shape, in_features + 1]`, differentiable in the weights.
        """
        return self._weight_at(self._positions(z)).view(*np.shape(z), self.in_features + 1)

    def density_at(self, z: Tensor) -> Tensor:
        """Return the output density a(z).

        Args:
            z: Positions in [0, 1], of any shape.

        Returns:
            `[*z.shape, out_features]`, differentiable in the weights.
        """
        return self._density_at(self._positions(z)).view(*np.shape(z), self.out_features)

    def units(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the midpoint rule on so many equal cells.

        Returns:
            `weight_at` their midpoints, `[count, in_features + 1]`, and the integral of the density
            over each, `[count, out_features]`.
        """
        require_positive(count=count)
        masses, device = self._masses(), self.readout.weight.device
        if count != self.pieces or self._density_degree:
            edges = splines.centres(count, 1, device)
            masses = splines.masses_between(masses, edges, self._density_degree)
        return self._weight_at(splines.centres(count, 0, device)), masses

    @torch.no_grad()
    def to_finite(self, count: int | None = None) -> nn.Sequential:
        """Return an ordinary network: `Linear`, the activation, and `Linear`.

        Args:
            count: Its hidden units are `units(count)`, whose error falls as 1 / count^2 where W is
                smooth. Without it, the layer must have constant pieces, and the two are equal.
        """
        if count is None and self.kind != "constant":
            raise ValueError(
                "Only a layer made with weight='constant' equals a finite network. "
                "to_finite(count) approximates any other by so many units."
            )
        rows, masses = self.units(self.pieces if count is None else count)
        first, last = _stock(rows[:, :-1], rows[:, -1]), _stock(masses.T, self.offset)
        return nn.Sequential(first, self._g.module(), last)

    def penalty(self) -> Tensor:
        """Return `roughness` times R(W) + R(a), with R(f) = integral |f'|^2 / integral |f|^2.

        R is 1 / length^2 for a function of that correlation length, whatever its scale. It is taken
        from the differences between pieces, and is about 2 pieces^2 for independent ones.
        """
        device = self.readout.weight.device
        weights = self._weight_at(splines.centres(self.pieces, min(self._degree, 1), device))
        densities = self._density_at(splines.centres(self.pieces, 0, device))
        return self.roughness * self.pieces**2 * (_roughness(weights) + _roughness(densities))

    def refine(self, factor: int = 2) -> Self:
        """Return `with_pieces(factor * pieces)`: a copy that has each piece cut into `factor`."""
        require_positive(factor=factor)
        return self.with_pieces(self.pieces * factor)

    @torch.no_grad()
    def with_pieces(self, pieces: int) -> Self:
        """Return a copy with another number of pieces, which trains on at the same learning rate.

        More affine or constant pieces give the same output. For the other kinds and with a
        correlation length, it is the same to within the quadrature's error. So it is for a spline,
        at a multiple of its pieces. Fewer pieces only suit a smooth W: see `zoo.resample`.

        With r times the pieces, `readout` keeps its scale and the integral is divided by r. So Adam
        steps as before, and SGD r times more slowly, unless `zoo.with_mup_rates` makes up for that,
        as in our tasks. Cut pieces are not independent, so the copy has no twin.
        """
        require_positive(pieces=pieces)
        other = copy.deepcopy(self)
        other.pieces = pieces
        if self.basis or pieces == self.pieces:
            return other
        before = self.offset.new_ones(()) if self.refinement is None else self.refinement
        other.refinement = before * (pieces / self.pieces)
        rows, masses = self._tables_on(pieces)
        masses = masses / other._weighted(masses.new_ones(()))
        other.readout = _acting_as(masses.T, self.offset, self.readout)
        if rows is not None:
            other.knots = _acting_as(rows[:, :-1], rows[:, -1], self.knots)
        return other

    def extra_repr(self) -> str:
        return f"{self.pieces} pieces, weight={self.kind}, activation={self.activation}"

    def _tables_on(self, pieces: int) -> tuple[Tensor | None, Tensor]:
        """The knots, if it has any, and the masses of the same functions on other pieces."""
        device, masses = self.readout.weight.device, self._masses()
        if self.kind == "function":
            return None, self.units(pieces)[1]
        if self.kind == "spline":
            masses = splines.spline_on(masses, pieces) * (self.pieces / pieces)
            return splines.spline_on(_rows_of(self.knots), pieces), masses
        # The masses carry the pieces' lengths, so unequal ones may become equal.
        edges = splines.nested_edges(self.pieces, pieces, device)
        z = edges if self.kind == "affine" else (edges[:-1] + edges[1:]) / 2
        return self._weight_at(z), splines.masses_between(masses, edges, 0)

    def _positions(self, z: Tensor) -> Tensor:
        z = torch.as_tensor(z, dtype=torch.float64, device=self.readout.weight.device).flatten()
        if not ((z >= 0) & (z <= 1)).all():
            raise ValueError(f"z must lie in [0, 1], and goes from {z.min():g} to {z.max():g}")
        return z

    def _weight_at(self, z: Tensor) -> Tensor:
        with full_precision(z):
            if self.kind == "function":
                return self._function_at(z.to(self.readout.weight.dtype))
            rows = _rows_of(self.knots)
            if self.basis:
                return splines.values_at(self._basis_at(self._degree), z, self._degree) @ rows
            return splines.values_at(rows, z, self._degree)

    def _density_at(self, z: Tensor) -> Tensor:
        return self.pieces * splines.values_at(self._masses(), z, self._density_degree)

    def _masses(self) -> Tensor:
        """The mass of each of the density's B-splines, `[pieces + degree, out_features]`."""
        masses = self._weighted(self.readout.scaled()[0].T)
        return self._basis_at(self._density_degree) @ masses if self.basis else masses

    def _weighted(self, values: Tensor) -> Tensor:
        """Apply the factor that stands between the readout and the masses."""
        if self.basis:
            return values * (self.basis.gain / self.pieces)
        if self.refinement is None:
            return values
        has_root = self.readout.prior.parameterization == "ntk"  # of its fan-in
        return values / (self.refinement.sqrt() if has_root else self.refinement)

    def _basis_at(self, degree: int) -> Tensor:
        assert self.basis is not None
        weight = self.readout.weight
        with full_precision(weight):
            return self.basis(splines.centres(self.pieces, degree, weight.device)).to(weight.dtype)

    def _function_at(self, z: Tensor) -> Tensor:
        w, size = self.weight_function(z[:, None]), self.in_features
        if w.shape not in ((len(z), size), (len(z), size + 1)):
            raise ValueError(
                f"The weight function must map z of shape [points, 1] to [points, {size}], or to "
                f"[points, {size + 1}] with a bias. For {len(z)} points it gave {list(w.shape)}."
            )
        return F.pad(w, (0, size + 1 - w.shape[1]))

    def _means(self, u: Tensor) -> Tensor:
        """The activation's mean under each of the density's B-splines, from u at the knots."""
        if self._degree == 0:
            return self._g.function(u)
        if self._degree == 1:
            return splines.affine_means(u, self.activation, self.training)
        u, (nodes, weights) = widened(u), self._gauss_rule(u.device)
        cubics = splines.b_splines(nodes, 3)
        with full_precision(u):
            around = torch.stack([u[..., k : k - 3 or None] for k in range(4)], -2)
            values = self._g.function(cubics.to(u.dtype) @ around)
            parts = ((cubics.T * weights).to(u.dtype) @ values).unbind(-2)
        return torch.stack([F.pad(part, (k, 3 - k)) for k, part in enumerate(parts)]).sum(0)

    def _means_by_quadrature(self, x: Tensor) -> Tensor:
        nodes, weights = self._gauss_rule(x.device)
        z = (torch.arange(self.pieces, device=x.device)[:, None] + nodes).flatten() / self.pieces
        with full_precision(z):
            rows = self._function_at(z.to(widened(x).dtype))
        values = self._g.function(widened(_applied(rows, x))).unflatten(-1, (self.pieces, -1))
        with full_precision(values):
            return values @ weights.to(values.dtype)

    def _gauss_rule(self, device: torch.device) -> tuple[Tensor, Tensor]:
        nodes, weights = (torch.tensor(p, dtype=torch.float64, device=device) for p in self._rule)
        return (nodes + 1) / 2, weights / 2


def continuous_layers(model: nn.Module) -> list[ContinuousHidden]:
    return [layer for layer in model.modules() if isinstance(layer, ContinuousHidden)]


def expect_refinement(
    layer: ContinuousHidden, state: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    """Give a layer the refinement of the weights that it is to load, which have theirs or none."""
    if f"{prefix}readout.weight" in state:
        saved = state.get(f"{prefix}refinement")
        layer.refinement = None if saved is None else saved.to(layer.readout.weight, copy=True)


def _basis(kind: str, length: float | None, prior: Prior) -> Basis | None:
    if length is not None and not 0 < length < math.inf:
        raise ValueError(f"correlation_length must be positive and finite, not {length}")
    if length is not None and kind == "function":
        raise ValueError("A weight function of your own has no prior: leave correlation_length out")
    if kind == "mlp":
        return LearnedBasis(length or _MLP_LENGTH, prior)
    return None if length is None else Bumps(length)


def _rows_of(layer: GaussianLinear) -> Tensor:
    """Its weight as it acts, with the bias as a last column."""
    weight, bias = layer.scaled()
    assert bias is not None
    return torch.cat([weight, bias[:, None]], 1)


def _applied(rows: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, rows[:, :-1], rows[:, -1])


def _roughness(values: Tensor) -> Tensor:
    size = values.square().sum().clamp(min=torch.finfo(values.dtype).tiny)
    return values.diff(dim=0).square().sum() / size


def _acting_as(weight: Tensor, bias: Tensor, like: GaussianLinear) -> GaussianLinear:
    """A layer like another, also in what is frozen, whose scaled weights are the given."""
    assert like.bias is not None
    layer = GaussianLinear(weight.shape[1], weight.shape[0], prior=like.prior, device="meta")
    if like.prior.parameterization == "ntk":
        w_std, b_std = layer.deviations()
        weight, bias = weight / w_std, bias / (b_std or 1)
    layer.weight = _parameter(weight, like.weight.requires_grad)
    layer.bias = _parameter(bias, like.bias.requires_grad)
    set_ratios(layer, own_ratios(like))
    return layer


def _stock(weight: Tensor, bias: Tensor) -> nn.Linear:
    stock = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    stock.weight, stock.bias = _parameter(weight), _parameter(bias)
    return stock


def _parameter(values: Tensor, requires_grad: bool = True) -> nn.Parameter:
    return nn.Parameter(values.clone(memory_format=torch.contiguous_format), requires_grad)
