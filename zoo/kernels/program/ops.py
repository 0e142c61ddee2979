"""The operations that kernel programs are made of."""

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.program.duals import Dual
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step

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


@formula("affine")
@dataclass(frozen=True)
class Affine(Op):
    """Independent weights across channels: K' = w_var K + b_var, T' = w_var T + w_rate K + b_rate.

    The rates are the squared sizes of the gradients, which the parameterization sets.
    """

    w_var: Any
    b_var: Any = 0.0
    w_rate: Any = 0.0
    b_rate: Any = 0.0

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


@formula("window")
@dataclass(frozen=True)
class Window(Op):
    """The mean over a convolution's shifts, each applied to both images, with zero padding."""

    shape: tuple[int, ...]
    size: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    spread: tuple[int, ...]
    """The input's pixels are first moved this far apart, as in a transposed convolution."""
    fixed_shape = True

    @property
    def output_shape(self) -> tuple[int, ...]:
        shape = [(n - 1) * gap + 1 for n, gap in zip(self.shape, self.spread, strict=True)]
        axes = zip(shape, self.size, self.padding, self.stride, self.dilation, strict=True)
        return tuple(
            (length + sum(padding) - dilation * (size - 1) - 1) // stride + 1
            for length, size, padding, stride, dilation in axes
        )

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(self.mean)

    def spread_out(self, k: Tensor) -> Tensor:
        """With zeros between the pixels of [rows, *shape], or of [rows, *shape, *shape]."""
        if max(self.spread) == 1:
            return k
        gaps = self.spread * ((k.ndim - 1) // len(self.shape))
        sizes = ((n - 1) * gap + 1 for n, gap in zip(k.shape[1:], gaps, strict=True))
        spread = k.new_zeros(len(k), *sizes)
        spread[(slice(None), *(slice(None, None, gap) for gap in gaps))] = k
        return spread

    def mean(self, k: Tensor) -> Tensor:
        """Of one covariance, between matching positions or between all pairs."""
        images, rank = k.ndim - 2, len(self.shape)
        samples, k = k.shape[:2], k.reshape(-1, *self.shape * images)
        k = self.spread_out(k)
        for axis, length in enumerate(self.output_shape):
            dims = range(1 + axis, k.ndim, rank)
            padding = [self.padding[axis] if dim in dims else (0, 0) for dim in range(k.ndim)]
            padded = F.pad(k, [side for sides in reversed(padding) for side in sides])
            stride, shifted = self.stride[axis], []
            for start in range(0, self.size[axis] * self.dilation[axis], self.dilation[axis]):
                part = slice(start, start + stride * (length - 1) + 1, stride)
                shifted.append(
                    padded[tuple(part if d in dims else slice(None) for d in range(k.ndim))]
                )
            k = reduce(torch.add, shifted)
        positions = torch.Size(self.output_shape).numel()
        return k.reshape(*samples, *[positions] * images) / torch.Size(self.size).numel()


@formula("gather")
@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Positions become channels: K'[p, q] = sum_g shares[g] K[groups[g, p], groups[g, q]]."""

    groups: Tensor
    shares: Tensor
    fixed_shape = True

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        groups, shares = self.groups.to(k.nngp.device), self.shares.to(k.nngp)
        index = (groups[:, :, None], groups[:, None, :]) if k.has_pairs else (groups,)
        return k.map(lambda k: k[(..., *index)].movedim(2, -1) @ shares)


class PositionMap(Op):
    """K' = L K L'^T, for a linear map L of the positions that treats all channels alike."""

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        """L on a side's own numbers, [samples, channels, positions]."""
        raise NotImplementedError


@formula("matrix")
@dataclass(frozen=True, eq=False)
class Matrix(PositionMap):
    """K' = L K L^T."""

    matrix: Tensor
    fixed_shape = True

    def reads_pairs(self, pairs: bool) -> bool:
        return True

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        matrix = self.matrix.to(k.nngp)
        return k.map(lambda k: matrix @ k @ matrix.T)

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values @ self.matrix.to(values).T


@formula("block_mean")
@dataclass(frozen=True)
class BlockMean(PositionMap):
    """Average pooling over blocks that tile the image."""

    shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    fixed_shape = True

    def reads_pairs(self, pairs: bool) -> bool:
        return True

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(lambda k: self.of(k, images=2))

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return self.of(values, images=1)

    def of(self, k: Tensor, images: int) -> Tensor:
        axes = zip(self.shape, self.output_shape, strict=True)
        blocks = [part for length, cells in axes for part in (cells, length // cells)] * images
        means = k.reshape(-1, *blocks).mean(list(range(2, len(blocks) + 1, 2)))
        return means.reshape(*k.shape[:2], *[math.prod(self.output_shape)] * images)


@formula("global_mean")
@dataclass(frozen=True)
class GlobalMean(PositionMap):
    """Global average pooling: the mean over all pairs of positions."""

    def reads_pairs(self, pairs: bool) -> bool:
        return True

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(lambda k: k.mean((2, 3), keepdim=True))

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values.mean(2, keepdim=True)


@formula("sum")
@dataclass(frozen=True)
class Sum(Op):
    """A weighted sum of covariances: of uncorrelated terms, or of groups of channels."""

    weights: tuple[float, ...]

    def __call__(self, context: Context, *terms: Covariance) -> Covariance:
        def total(parts: tuple[Tensor, ...]) -> Tensor:
            return reduce(torch.add, (w * k for w, k in zip(self.weights, parts, strict=True)))

        return Covariance(*map(total, zip(*terms, strict=True)))


@formula("reweighting")
class Reweighting(PositionMap):
    """K'[p, q] = m[p] K[p, q] m'[q], and likewise T, for factors m of each sample's own."""

    def factors(self, side: Side, step: Step) -> Tensor:
        """[samples, positions]."""
        raise NotImplementedError

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        if self.needs_variances:
            context.variances(k)
        sides = context.left, context.right
        left, right = context.across(*(self.factors(side, context.step) for side in sides))
        both = left[..., None] * right[..., None, :] if k.has_pairs else left * right
        return k.map(lambda k: k * both)

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values * self.factors(side, step)[:, None]


@formula("normalise")
@dataclass(frozen=True)
class Normalise(Reweighting):
    """LayerNorm over centred channels: divides by sqrt((K(x, x) + eps) (K(x', x') + eps))."""

    eps: float
    over_positions: bool
    """The variance is the mean over a sample's positions."""
    needs_variances = True

    def factors(self, side: Side, step: Step) -> Tensor:
        variances = side.variances[step]
        if self.over_positions and not side.is_clouds:  # whose rows are single points
            variances = variances.mean(1, keepdim=True)
        return (variances + self.eps).rsqrt()
