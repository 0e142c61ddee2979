"""Operations on point clouds. A side's covariance is [1, 1, points, points] over all its clouds."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import MatrixMap, PositionMap
from zoo.kernels.program.steps import Context, Covariance, Side, Step
from zoo.kernels.program.weight_functions import FeatureKernel, LearnedMap

_NUMBERS = 2**18  # in a temporary: few enough to stay in the cache


class Windows(NamedTuple):
    """For each output point: [outputs, window, ...]."""

    offsets: Tensor
    """The kernel MLP's inputs."""
    rows: Tensor
    shares: Tensor
    """1 / size inside the window, and 0 at its padding."""
    support: int


class PointMap(PositionMap):
    """A map that changes the points."""

    carries_terms = False

    @abstractmethod
    def points(self, side: Side) -> int:
        """Count the points that it gives for a side."""


@formula("pooled")
@dataclass(frozen=True, eq=False)
class Pooled(PointMap, MatrixMap):
    """The mean of the points in each group."""

    groups: Callable[[Side], Tensor]

    def points(self, side: Side) -> int:
        return int(self.groups(side).max()) + 1

    def matrix_of(self, side: Side, positions: int) -> Tensor:
        return side.memo(self, self._matrix)

    def _matrix(self, side: Side) -> Tensor:
        members = torch.nn.functional.one_hot(self.groups(side)).T.double()
        return members / members.sum(1, keepdim=True).clamp(min=1)


@formula("propagated")
@dataclass(frozen=True, eq=False)
class Propagated(MatrixMap):
    """A matrix over the same points, which is built for a side and its number of points."""

    matrix: Callable[[Side, int], Tensor]

    def matrix_of(self, side: Side, positions: int) -> Tensor:
        if not side.is_clouds:
            raise ValueError("A graph network's twin takes a PyG Data or Batch")
        return side.memo(self, lambda side: self.matrix(side, positions))


@formula("chosen")
@dataclass(frozen=True, eq=False)
class Chosen(PointMap):
    """A choice of points, x[rows]."""

    rows: Callable[[Side], Tensor]

    def points(self, side: Side) -> int:
        return len(self.rows(side))

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return values.index_select(-1, side.memo(self, self.rows)).unsqueeze(-2)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        left, right = context.memos(self, self.rows)
        return k.map(lambda k: k.index_select(2, left).index_select(3, right))


@formula("convolved")
@dataclass(frozen=True, eq=False)
class Convolved(PointMap, LearnedMap):
    """K' = mean(kappa K) and T' = mean(kappa T + theta K), over both points' windows.

    That is a sum over all pairs of edges, unless the features have a rank.
    """

    features: FeatureKernel
    windows: Callable[[Side], Windows]
    outputs: Callable[[Side], int]

    def points(self, side: Side) -> int:
        return self.outputs(side)

    def terms(self, side: Side) -> float:
        """Count the points on which a plain step would take as long."""
        windows, rank = self.windows(side), self.features.rank
        if rank is None:
            return 1.5 * windows.rows.numel()
        return (windows.rows.numel() * windows.support * rank / 64) ** 0.5

    def moments(self, values: Tensor, side: Side) -> Tensor:
        windows, factors = side.memo((self, "factors"), self._factored)
        return torch.einsum("...ow,owr->...ro", values[..., windows.rows], factors)

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        both = torch.stack(k)[:, 0, 0]
        convolve = self._exactly if self.features.rank is None else self._at_low_rank
        return Covariance(*convolve(context, both)[:, None, None])

    def _exactly(self, context: Context, both: Tensor) -> Tensor:
        left, right = context.memos(self, self.windows)
        edges = context.right.memo((self, "edges"), lambda _: self.features.side(right.offsets))
        step, parts = max(_NUMBERS // (left.rows.shape[1] * right.rows.numel()), 1), []
        for offsets, rows, shares in zip(*(part.split(step) for part in left[:3]), strict=True):
            kappa, theta = self.features.between(offsets, edges)
            nngp, ntk = both[:, rows.flatten()].index_select(2, right.rows.flatten())
            terms = torch.stack([kappa * nngp, torch.addcmul(kappa * ntk, theta, nngp)])
            sums = (shares[:, None] @ terms.unflatten(1, rows.shape))[:, :, 0]
            parts.append((sums.unflatten(2, right.rows.shape) * right.shares).sum(3))
        return torch.cat(parts, 1)

    def _at_low_rank(self, context: Context, both: Tensor) -> Tensor:
        """With kappa = f g f'^T, each of the f is a sparse map, applied from both sides in turn."""
        gathered, mixing = context.left.memo((self, "left"), self._left_factor)
        spread = context.right.memo((self, "right"), self._right_factor)
        table, rank = both.flatten(0, 1), mixing.shape[2] // 2
        step, parts = max(_NUMBERS // spread.shape[1], 8), []
        for rows, factors in zip(gathered.split(step), mixing.split(step), strict=True):
            half = table[rows].mT @ factors  # [outputs, right support, 2 x rank]
            half = half.unflatten(2, (rank, 2)).permute(1, 2, 3, 0).reshape(spread.shape[1], -1)
            parts.append((spread @ half).T.unflatten(0, (2, -1)))
        return torch.cat(parts, 1)

    def _factored(self, side: Side) -> tuple[Windows, Tensor]:
        windows = side.memo(self, self.windows)
        return windows, self.features.factors(windows.offsets) * windows.shares[..., None]

    def _left_factor(self, side: Side) -> tuple[Tensor, Tensor]:
        """Rows of K over T for each output, and the matrix that takes them to both halves."""
        windows, factors = side.memo((self, "factors"), self._factored)
        kappa, theta = self.features.gains.to(factors)
        from_nngp = factors[..., None] * torch.stack([kappa, theta], 1)
        from_ntk = factors[..., None] * torch.stack([torch.zeros_like(kappa), kappa], 1)
        rows = torch.cat([windows.rows, windows.rows + windows.support], 1)
        return rows, torch.cat([from_nngp, from_ntk], 1).flatten(2)

    def _right_factor(self, side: Side) -> Tensor:
        """Sparse, [outputs, support x rank]."""
        windows, factors = side.memo((self, "factors"), self._factored)
        (outputs, _, rank), inside = factors.shape, windows.shares > 0
        order = windows.rows.masked_fill(~inside, windows.support).argsort(1)
        rows, inside = windows.rows.gather(1, order), inside.gather(1, order)
        factors = factors.gather(1, order[..., None].expand_as(factors))
        columns = rows[inside][:, None] * rank + torch.arange(rank, device=rows.device)
        starts = torch.nn.functional.pad(inside.sum(1).cumsum(0), (1, 0)) * rank
        _hush_sparse_tensors()
        return torch.sparse_csr_tensor(
            starts.int(),
            columns.flatten().int(),
            factors[inside].flatten(),
            (outputs, windows.support * rank),
        )


@cache
def _hush_sparse_tensors() -> None:
    """Torch warns of its first CSR tensor. Filters are the process's, so this is done only once."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1))
