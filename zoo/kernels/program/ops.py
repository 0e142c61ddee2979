"""The operations of a kernel program that act on channels. `maps` has those on positions."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program.duals import Dual, sigmoid, tanh
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.quadrature import ByQuadrature
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step

_TANH_EFFORT = 16  # its dual is that of 36 erfs
_QUADRATURE_EFFORT = 1500  # about one for each node

Scalar = float | Tensor
"""A float, or a tensor of one number where `w_std` or `b_std` has a gradient."""

Gain = Literal["by channel", "by entry"]
"""A normalisation's trained gain is shared by all positions, or is each position's own."""


@formula("input")
@dataclass(frozen=True)
class Input(Op):
    """K = x.x' / channels and T = 0, for the known value `name` with its channels on `axis`."""

    name: str
    axis: int
    shape: tuple[int, ...]
    """Channels, then the axes of the positions."""
    batch_axis: int = field(default=0, kw_only=True)
    part: tuple[int, int] = field(default=(0, 1), kw_only=True)
    """Which of how many equal parts of the channels."""

    @property
    def are_patches(self) -> bool:
        """Whether its channels are a filter's shifts of the data."""
        return False

    def raw(self, side: Side) -> Tensor:
        x = side.known[self.name].movedim((self.batch_axis, self.axis), (0, 1))
        return x.chunk(self.part[1], 1)[self.part[0]].double()

    def values(self, side: Side) -> Tensor:
        """[samples, channels, positions]."""
        x = self.raw(side)
        return x.flatten(1).T[None] if side.is_clouds else x.reshape(len(x), x.shape[1], -1)

    def entries(self, side: Side) -> tuple[Tensor, Tensor | None]:
        """What the next weights multiply and, if those are an embedding's, from which rows."""
        return self.values(side), None

    def __call__(self, context: Context) -> Covariance:
        left, right = self.values(context.left), self.values(context.right)
        samples = "acp,acq->a" if context.own else "acp,bcq->ab"
        equation = samples + "pq" if context.pairs else samples.replace("q", "p") + "p"
        k = torch.einsum(equation, left, right).contiguous() / left.shape[1]
        k = k[:, None] if context.own else k
        return Covariance(k, k.new_zeros(()).expand_as(k))


@formula("fixed")
@dataclass(frozen=True, eq=False)
class Fixed(Input):
    """Values that all samples share, such as a positional encoding or a grid's coordinates."""

    shared: Tensor
    """[channels, positions]."""
    fixed_shape = True

    @classmethod
    def step(cls, values: Tensor) -> Step:
        return Step(cls("", 1, tuple(values.shape), values), (), values.shape[1])

    def raw(self, side: Side) -> Tensor:
        if side.is_clouds:
            raise NoTwinError("The model has no twin: it gives its points fixed values by number.")
        return self.shared.to(side.device).expand(side.samples, -1, -1)


@formula("affine")
@dataclass(frozen=True)
class Affine(Op):
    """Independent weights across channels: K' = w_var K + b_var, T' = w_var T + w_rate K + b_rate.

    The rates are the squared sizes of the gradients, which the parameterization sets.
    """

    w_var: Scalar
    b_var: Scalar = 0.0
    w_rate: Scalar = 0.0
    b_rate: Scalar = 0.0

    @property
    def keeps_constants(self) -> bool:
        return self == Affine(1)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        ntk = (self.w_rate * k.nngp).add_(self.b_rate).add_(self.w_var * k.ntk)
        return Covariance((self.w_var * k.nngp).add_(self.b_var), ntk)


@formula("scale")
@dataclass(frozen=True)
class Scale(Affine):
    """A constant factor, whose square is `w_var`: the channels stay those of its input."""


@formula("activation")
@dataclass(frozen=True)
class Activation(Op):
    """K' = E[g(u) g(v)], T' = T E[g'(u) g'(v)].

    The gradient of a gain on u is u over the gain, so K in its term of T becomes
    E[u g'(u) v g'(v)].
    """

    dual: Dual
    gain: Gain | None = None
    gain_size: float = 1.0
    needs_variances = True

    @property
    def effort(self) -> int:
        return _effort(self.dual)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return self.combined(k, self.moments(k.nngp, *context.variances(k)))

    def moments(self, k: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
        """E[f(u) f(v)] for f = g, for f = g' and, after a gain, for f(u) = u g'(u)."""
        if self.gain is None:
            return [*self.dual(k, left, right)]
        # That is the derivative of F in a gain on each side, here by central differences.
        step, term = 2e-4, torch.zeros_like(k)
        for up, over in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            a, b = 1 + up * step, 1 + over * step
            moved = self.dual(a * b * k, a * a * left, b * b * right)[0]
            term = term + moved * (up * over / (2 * step) ** 2)
        return [*self.dual(k, left, right), term]

    def combined(self, k: Covariance, moments: list[Tensor]) -> Covariance:
        values, slopes = moments[:2]
        if self.gain is None:
            return Covariance(values, slopes * k.ntk)
        term = (moments[2] - slopes * k.nngp) / self.gain_size**2
        return Covariance(values, slopes * k.ntk + term * _sharing(self.gain, k))


def _effort(dual: Dual) -> int:
    """A dual that is averaged over pairs of nodes takes its inner one for each."""
    if terms := getattr(dual, "terms", ()):
        return len(terms) * _effort(dual.dual)  # type: ignore[attr-defined]
    if isinstance(dual, ByQuadrature):
        return _QUADRATURE_EFFORT
    return _TANH_EFFORT if dual in (tanh, sigmoid) else 1


@formula("gained")
@dataclass(frozen=True)
class Gained(Op):
    """A gain scales K and T by its square. If trained, it adds K to T, and a bias adds 1."""

    gain: bool
    bias: bool
    kind: Gain
    size: float = 1.0

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        trained = (self.gain * k.nngp + self.bias) * _sharing(self.kind, k)
        k = k if self.size == 1 else k.map(lambda k: self.size**2 * k)
        return k._replace(ntk=k.ntk + trained)


def _sharing(kind: Gain, k: Covariance) -> Tensor | int:
    """1 where two positions share their gain."""
    return torch.eye(k.nngp.shape[2]).to(k.nngp) if kind == "by entry" and k.has_pairs else 1


@formula("sum")
@dataclass(frozen=True)
class Sum(Op):
    """A weighted sum of covariances: of uncorrelated terms, or of groups of channels."""

    weights: tuple[float, ...]

    def __call__(self, context: Context, *terms: Covariance) -> Covariance:
        def total(parts: tuple[Tensor, ...]) -> Tensor:
            return reduce(torch.add, (w * k for w, k in zip(self.weights, parts, strict=True)))

        return Covariance(*map(total, zip(*terms, strict=True)))


@formula("product")
@dataclass(frozen=True)
class Product(Op):
    """The product of two independent layers: K' = K_a K_b and T' = T_a K_b + K_a T_b."""

    def __call__(self, context: Context, a: Covariance, b: Covariance) -> Covariance:
        return Covariance(a.nngp * b.nngp, a.ntk * b.nngp + a.nngp * b.ntk)
