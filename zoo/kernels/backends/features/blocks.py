"""The value of a step as features: blocks of channels, each with a weight in both kernels."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.backends.products import inner
from zoo.kernels.program.maps import Window

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@dataclass(frozen=True, eq=False)
class Block:
    """Vectors b, one for each position of each sample, which add nngp b.b' to K and ntk b.b' to T.

    A layer's weights only change those two numbers. A convolution's stack of shifts is not built:
    its `window` waits until the block meets landmarks, which then act as filters. A subclass
    may put off another map likewise: it overrides `width` and `dense`, and others for speed.
    """

    values: Tensor
    """[samples, channels, positions], in any memory layout."""
    nngp: float
    ntk: float
    window: Window | None = None
    factors: Tensor | None = None
    """[samples, positions]: what multiplies each position after the window."""

    @property
    def width(self) -> int:
        return self.values.shape[1] * (math.prod(self.window.size) if self.window else 1)

    @property
    def pending(self) -> Hashable:
        """All that is still to be applied to `values`. Blocks with the same share one product."""
        return (self.window, id(self.factors)) if type(self) is Block else self

    def dense(self) -> Tensor:
        """The vectors themselves, [samples, width, positions]."""
        values = self.window.shifts(self.values).flatten(1, 2) if self.window else self.values
        return values if self.factors is None else values * self.factors.to(values)[:, None]

    def squared_norms(self) -> Tensor:
        """[samples, positions], in float64."""
        return self.dense().norm(dim=1).double().square()

    def rows(self, samples: Tensor, positions: Tensor) -> Tensor:
        """The vectors at some pairs of a sample and a position, [pairs, width]."""
        return self.dense()[samples, :, positions]

    def holding(self, values: Tensor) -> "Block":
        """Other vectors, with the same weights."""
        return Block(values, self.nngp, self.ntk)

    def times(self, matrix: Tensor) -> Tensor:
        """The products with the rows of [count, width], as [samples, positions, count]."""
        values, window = self.values.to(matrix.dtype), self.window
        if window is None:
            products = inner(values.mT, matrix)
        else:
            filters = matrix.view(len(matrix), -1, *window.size) / math.prod(window.size) ** 0.5
            images = window.padded(values.reshape(-1, *window.shape))
            images = images.unflatten(0, values.shape[:2]).movedim(1, -1).contiguous()
            products = _CONVOLUTIONS[len(window.size)](
                images.movedim(-1, 1), filters, stride=window.stride, dilation=window.dilation
            )
            products = products.flatten(2).mT
        return products if self.factors is None else products * self.factors.to(matrix)[..., None]


@dataclass(frozen=True, eq=False)
class Features:
    """A step's value on a batch: K and T are sums over its blocks. Clouds count as one sample."""

    blocks: tuple[Block, ...]
    variances: Tensor
    """K of each position with itself, [samples, positions] in float64.

    It also counts what the blocks have lost, so that the loss does not shrink later layers.
    """

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Features":
        """With the variances that the blocks themselves have."""
        counted = [block for block in blocks if block.nngp] or blocks[:1]
        return cls(tuple(blocks), reduce(torch.add, (b.nngp * b.squared_norms() for b in counted)))

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> list[Block]:
        """Each block after a linear function of its vectors, [samples, width, positions]."""
        return [block.holding(function(block.dense())) for block in self.blocks]

    def reweighted(self, function: Callable[[float, float], tuple[float, float]]) -> list[Block]:
        """Each block with a function of its two weights in their place."""
        weights = (function(block.nngp, block.ntk) for block in self.blocks)
        return [replace(b, nngp=k, ntk=t) for b, (k, t) in zip(self.blocks, weights, strict=True)]

    def are_tangents(self) -> list[bool]:
        """For each block, whether the NNGP alone does without it. The first always stays."""
        return [bool(index and not block.nngp) for index, block in enumerate(self.blocks)]

    def without_tangents(self) -> "Features":
        blocks = zip(self.blocks, self.are_tangents(), strict=True)
        return replace(self, blocks=tuple(block for block, is_left in blocks if not is_left))

    def weights(self) -> Tensor:
        """Each column's weight in K and in T, [2, width] in float64."""
        each = torch.tensor([[b.nngp, b.ntk] for b in self.blocks], dtype=torch.float64)
        widths = torch.tensor([block.width for block in self.blocks])
        return each.repeat_interleave(widths, 0).T.to(self.variances.device)

    def rows(self, chosen: Tensor) -> Tensor:
        """The vectors at some positions, counted through all samples, as [chosen, width]."""
        samples, positions = chosen // self.variances.shape[1], chosen % self.variances.shape[1]
        return torch.cat([block.rows(samples, positions) for block in self.blocks], 1)

    def times(self, matrix: Tensor, weights: Sequence[float]) -> Tensor:
        """The sum over the blocks of a weight times the products with the rows of [count, width].

        Returns:
            `[samples, positions, count]`, in the matrix's dtype.
        """
        parts = matrix.split([block.width for block in self.blocks], 1)
        alike: dict[Hashable, list[tuple[Block, Tensor]]] = {}
        for block, part, weight in zip(self.blocks, parts, weights, strict=True):
            if weight:
                alike.setdefault(block.pending, []).append((block, weight * part))
        if not alike:
            return matrix.new_zeros(*self.variances.shape, len(matrix))
        return reduce(Tensor.add_, (_joined_times(group) for group in alike.values()))

    def covariances(self, landmarks: Tensor, with_ntk: bool) -> tuple[Tensor, Tensor | None]:
        """K and T with landmarks [count, width], each [samples, positions, count]."""
        k = self.times(landmarks, [block.nngp for block in self.blocks])
        if not with_ntk:
            return k, None
        rate, rest = self.ntk_beside_nngp()
        return k, self.times(landmarks, rest).add_(k, alpha=rate)

    def ntk_beside_nngp(self) -> tuple[float, list[float]]:
        """The multiple of K that T holds, which needs no products, and the weights of the rest."""
        widest = max(self.blocks, key=lambda block: block.width * (block.nngp != 0))
        rate = widest.ntk / widest.nngp if widest.nngp else 0.0
        return rate, [total(block.ntk, -rate * block.nngp) for block in self.blocks]


def total(a: float, b: float) -> float:
    """The sum of two weights, which is exactly zero where they cancel."""
    return 0.0 if abs(a + b) < 1e-12 * abs(a) else a + b


def _joined_times(group: list[tuple[Block, Tensor]]) -> Tensor:
    """One product for blocks that share their window and their factors."""
    (block, matrix), *others = group
    if others:
        values = torch.cat([each.values.mT.to(matrix.dtype) for each, _ in group], 2).mT
        block, matrix = replace(block, values=values), torch.cat([part for _, part in group], 1)
    return block.times(matrix.contiguous())
