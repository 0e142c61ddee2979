"""Linear maps over positions: the L_g of a layer sum_g W_g (L_g h), and those without weights."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.program.filters import windows
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step

Apply = Callable[[Tensor, Side, Step], Tensor]


class PositionMap(Op):
    """Linear maps L_1, ..., L_G over the positions of a sample, which treat all channels alike.

    A subclass gives `apply`, and the covariance follows: K' = sum_g L_g K L_g'^T, and likewise T.
    Pooling is one map. A convolution has one for each shift, and the weights that follow see each
    of those groups as channels of its own.

    A subclass overrides `__call__`, and `reads_pairs` with it, only to give the same result faster.
    """

    @abstractmethod
    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        """Apply every L_g to the last axis.

        Args:
            values: `[..., samples, channels, positions]`, with the axes of the positions flattened.
            side: Those samples, for a map that depends on them. Clouds count as one sample.
            step: The step that is being run, under which `side.variances` has its input's.

        Returns:
            `[..., samples, channels, groups, new positions]`. Where the covariance is a mean over
            the groups, each is divided by the root of their number.
        """

    def derived(self, context: Context, k: Covariance) -> Covariance:
        """The covariance that follows from `apply`, given that of all pairs of positions."""
        return k.map(lambda k: on_both_sides(self.apply, self.apply, k, context))

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        if self.needs_variances:
            context.variances(k)
        return self.derived(context, k)

    def reads_pairs(self, pairs: bool) -> bool:
        return True

    @property
    def carries_terms(self) -> bool:
        """Whether the terms of uniform weights are followed through it, or count as Gaussian."""
        return True


def on_both_sides(left: Apply, right: Apply, k: Tensor, context: Context) -> Tensor:
    """Compute sum_g L_g K R_g^T, where K is `[n1, n2, positions1, positions2]`."""
    halves = left(k.permute(1, 0, 3, 2), context.left, context.step).unbind(-2)
    # Each side's samples must be on axis 1. With `own`, the right one's are the left one's.
    turned = (half.mT if context.own else half.permute(1, 0, 3, 2) for half in halves)
    terms = (right(half, context.right, context.step)[..., g, :] for g, half in enumerate(turned))
    total = reduce(torch.add, terms)
    return total.transpose(0, 1) if context.own else total


class MatrixMap(PositionMap):
    """One map that is held as a matrix, so that K' = L K L'^T is two products."""

    @abstractmethod
    def matrix_of(self, side: Side, positions: int) -> Tensor:
        """The L of a side: `[new positions, positions]`, or one such for each sample."""

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return (values @ self.matrix_of(side, values.shape[-1]).to(values).mT).unsqueeze(-2)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        left = self.matrix_of(context.left, k.nngp.shape[2]).to(k.nngp)
        right = self.matrix_of(context.right, k.nngp.shape[3]).to(k.nngp)
        if left.ndim == 3:
            left, right = context.across(left, right)
        if context.pairs:
            return k.map(lambda k: left @ k @ right.mT)
        return k.map(lambda k: (left @ k * right).sum(3))


@formula("window")
@dataclass(frozen=True)
class Window(PositionMap):
    """The shifts of a convolution with zero padding: K' is their mean."""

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

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return self.shifts(values)

    def padded(self, images: Tensor) -> Tensor:
        """[rows, *shape] with the zeros that the filter meets between and around its pixels."""
        sides = [width for widths in reversed(self.padding) for width in widths]
        return F.pad(self._spread_out(images), sides)

    def shifts(self, values: Tensor) -> Tensor:
        """`apply`, which needs nothing of a side."""
        x = self.padded(values.reshape(-1, *self.shape)) / math.prod(self.size) ** 0.5
        x = windows(x, self.size, self.stride, self.dilation)
        return x.reshape(*values.shape[:-1], math.prod(self.output_shape), -1).mT

    def reads_pairs(self, pairs: bool) -> bool:
        return pairs

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(self.mean)

    def mean(self, k: Tensor) -> Tensor:
        """The mean over the shifts, axis by axis, between matching positions or all pairs."""
        images, rank = k.ndim - 2, len(self.shape)
        samples, k = k.shape[:2], k.reshape(-1, *self.shape * images)
        k = self._spread_out(k)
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
        return k.reshape(*samples, *[math.prod(self.output_shape)] * images) / math.prod(self.size)

    def _spread_out(self, k: Tensor) -> Tensor:
        """Put zeros between the pixels of [rows, *shape], or of [rows, *shape, *shape]."""
        if max(self.spread) == 1:
            return k
        gaps = self.spread * ((k.ndim - 1) // len(self.shape))
        sizes = ((n - 1) * gap + 1 for n, gap in zip(k.shape[1:], gaps, strict=True))
        spread = k.new_zeros(len(k), *sizes)
        spread[(slice(None), *(slice(None, None, gap) for gap in gaps))] = k
        return spread


@formula("gather")
@dataclass(frozen=True, eq=False)
class Gather(PositionMap):
    """Positions become channels: K'[p, q] = sum_g shares[g] K[groups[g, p], groups[g, q]]."""

    groups: Tensor
    shares: Tensor
    fixed_shape = True

    @property
    def carries_terms(self) -> bool:
        return len(self.groups) == 1

    @property
    def keeps_constants(self) -> bool:
        return _is_one(self.shares.sum())

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values[..., self.groups.to(values.device)] * self.shares.to(values).sqrt()[:, None]

    def reads_pairs(self, pairs: bool) -> bool:
        return pairs

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        groups, shares = self.groups.to(k.nngp.device), self.shares.to(k.nngp)
        index = (groups[:, :, None], groups[:, None, :]) if k.has_pairs else (groups,)
        return k.map(lambda k: k[(..., *index)].movedim(2, -1) @ shares)


@formula("matrix")
@dataclass(frozen=True, eq=False)
class Matrix(MatrixMap):
    """One map that all samples share, `[new positions, positions]`."""

    matrix: Tensor
    fixed_shape = True

    @property
    def keeps_constants(self) -> bool:
        return _is_one(self.matrix.sum(1))

    def matrix_of(self, side: Side, positions: int) -> Tensor:
        return self.matrix


@formula("separable")
@dataclass(frozen=True, eq=False)
class Separable(PositionMap):
    """One matrix along the rows of each plane, and one along its columns, as in a blur."""

    shape: tuple[int, ...]
    """Of the input's positions. Axes before the last two are left as they are."""
    rows: Tensor
    columns: Tensor
    """Each is `[new length, length]`."""
    fixed_shape = True

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.shape[:-2], len(self.rows), len(self.columns)

    @property
    def keeps_constants(self) -> bool:
        return _is_one(self.rows.sum(1)) and _is_one(self.columns.sum(1))

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        planes = values.unflatten(-1, (-1, *self.shape[-2:])) @ self.columns.to(values).T
        return (self.rows.to(values) @ planes).flatten(-3).unsqueeze(-2)


@formula("block_mean")
@dataclass(frozen=True)
class BlockMean(PositionMap):
    """Average pooling over blocks that tile the image."""

    shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    fixed_shape = True
    keeps_constants = True

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return self.means(values, images=1).unsqueeze(-2)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(lambda k: self.means(k, images=2))

    def means(self, k: Tensor, images: int) -> Tensor:
        """Pool each of the last `images` axes."""
        axes = zip(self.shape, self.output_shape, strict=True)
        blocks = [part for length, cells in axes for part in (cells, length // cells)] * images
        means = k.reshape(-1, *blocks).mean(list(range(2, len(blocks) + 1, 2)))
        return means.reshape(*k.shape[:-images], *[math.prod(self.output_shape)] * images)


@formula("global_mean")
@dataclass(frozen=True)
class GlobalMean(PositionMap):
    """Global average pooling: K' is the mean over all pairs of positions."""

    keeps_constants = True

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values.mean(-1)[..., None, None]

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        return k.map(lambda k: k.mean((2, 3), keepdim=True))


class Reweighting(PositionMap):
    """A diagonal map: K'[p, q] = m[p] K[p, q] m'[q], for factors m of each sample's own."""

    @abstractmethod
    def factors(self, side: Side, step: Step) -> Tensor:
        """The factors m of a side, `[samples, positions]`."""

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return (values * self.factors(side, step)[:, None]).unsqueeze(-2)

    def reads_pairs(self, pairs: bool) -> bool:
        return pairs

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        if self.needs_variances:
            context.variances(k)
        sides = context.left, context.right
        left, right = context.across(*(self.factors(side, context.step) for side in sides))
        both = left[..., None] * right[..., None, :] if k.has_pairs else left * right
        return k.map(lambda k: k * both)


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


def _is_one(sums: Tensor) -> bool:
    return bool(((sums - 1).abs() < 1e-12).all())
