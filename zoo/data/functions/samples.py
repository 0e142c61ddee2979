"""Function pairs as a data set that cuts whole batches out of its arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.functions.quadrature import Domain, coordinate_dtype, grid_weights
from zoo.errors import DataError

Points = tuple[Tensor, ...] | Tensor
FunctionInputs = dict[str, Any]
"""A function machine's arguments: the values, with their points, queries and weights."""
PairBatch = tuple[FunctionInputs, Tensor, Tensor]
"""The model's arguments, the targets, and the targets' quadrature weights."""


class Field(Protocol):
    """A tensor whose first axis counts samples, or a view of a file that is indexed like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


class Nodes(NamedTuple):
    """The points of one batch."""

    points: Points
    weights: Tensor
    """[batch or 1, 1, *shape]"""

    def restrict(self, values: Tensor) -> Tensor:
        """`values` without surplus padding, and 0 wherever the weight is."""
        return values[..., : self.weights.shape[-1]].where(self.weights > 0, 0.0)


@dataclass(frozen=True, eq=False)
class Sampling:
    """Where the functions of a data set are known. A first axis of length 1 is shared by all."""

    points: tuple[Tensor, ...] | Field
    """A grid's axes, or scattered points [samples or 1, dim, points]."""
    domain: Domain
    weights: Field
    """[samples or 1, 1, *shape], 0 at padding."""
    mask: Field | None = None
    """[samples or 1, 1, *shape], 0 at the points to leave out."""
    plain: bool = False
    """A whole grid with its own cells for weights, which a model works out for itself."""
    dimension: int | None = None
    """1 or 2 if the weights were estimated for a curve or a surface in more dimensions."""

    @classmethod
    def grid(cls, axes: tuple[Tensor, ...], domain: Domain) -> Self:
        weights = grid_weights(axes, domain)[None, None]
        dtype = coordinate_dtype(domain)
        return cls(tuple(axis.to(dtype) for axis in axes), domain, weights, plain=True)

    def nodes(self, samples: Tensor) -> Nodes:
        weights = rows(self.weights, samples)
        if self.mask is not None:
            weights = weights.where(rows(self.mask, samples) != 0, 0.0)
        if isinstance(self.points, tuple):
            return Nodes(self.points, weights)
        points = rows(self.points, samples).mT
        if self.points.shape[0] == 1:
            return Nodes(points[0], weights)
        used = int(weights.any(0)[0].nonzero().max()) + 1
        weights = weights[..., :used].expand(len(samples), -1, -1)
        # Padding sits at a corner of the domain, where every basis function is finite.
        corner = torch.tensor([low for low, _ in self.domain], dtype=points.dtype)
        return Nodes(points[:, :used].where(weights.mT > 0, corner), weights)


@dataclass(frozen=True, eq=False)
class Pairs(Dataset):
    """Some samples of a set of pairs. Indexing gives a batch `(x, y, y_weights)`, even of one."""

    inputs: Sequence[Field]
    """Each [samples or 1, channels, *shape], or [samples or 1, channels] for parameters."""
    targets: Field
    points: Sampling
    queries: Sampling
    samples: Tensor
    """The rows of the arrays that belong to this split."""
    transforms: tuple[Callable, ...] = ()
    unpaired: Tensor | None = None
    """Those of the rows that are served with targets of NaN."""

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> PairBatch:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> PairBatch:
        samples = self.samples[list(indices)]
        nodes = self.points.nodes(samples)
        queries = nodes if self.queries is self.points else self.queries.nodes(samples)
        y = self.targets[samples]
        x = self.arguments(self.channels(samples), nodes, queries)
        y = y if self.queries.plain else queries.restrict(y)
        if self.unpaired is not None:
            y = y.index_fill(0, torch.isin(samples, self.unpaired).nonzero()[:, 0], torch.nan)
        return x, y, queries.weights

    def channels(self, samples: Tensor) -> list[Tensor]:
        """Each input as [batch, channels, *shape]: a parameter is a constant function."""
        shape = self.points.weights.shape[2:]
        parts = [rows(field, samples) for field in self.inputs]
        parts = [p[(..., *[None] * len(shape))] if p.ndim == 2 else p for p in parts]
        return [part.expand(len(samples), -1, *shape) for part in parts]

    def arguments(self, channels: list[Tensor], nodes: Nodes, queries: Nodes) -> FunctionInputs:
        """What a model is called with."""
        values = torch.cat(channels, 1)
        if not self.points.plain:
            values = nodes.restrict(values)
        if self.transforms:
            values = torch.stack([self.transformed(sample) for sample in values])
            values = nodes.restrict(values)
        x = {"values": values, "points": nodes.points, "queries": queries.points}
        if not self.points.plain:
            weights = nodes.weights[:, 0]
            shared = isinstance(nodes.points, Tensor) and nodes.points.ndim == 2
            per_sample = self.points.weights.shape[0] > 1 or self.points.mask is not None
            x["weights"] = (
                weights[0] if shared and not per_sample else weights.expand_as(values[:, 0])
            )
        return x

    def transformed(self, values: Tensor) -> Tensor:
        shape, dtype = values.shape[1:], values.dtype
        for transform in self.transforms:
            values = transform(values)
        if values.shape[1:] != shape:
            raise DataError(
                f"A transform turned values on {tuple(shape)} points into {tuple(values.shape)}. "
                "It must return [channels, *points] on the same points; use stride to coarsen."
            )
        return values.to(dtype)


def rows(field: Field, samples: Tensor) -> Tensor:
    """The samples' rows, or the one row that they share."""
    return field[samples if field.shape[0] > 1 else samples.new_zeros(1)]


def batches(samples: Tensor, *fields: Field, numbers: int = 2**22) -> tuple[Tensor, ...]:
    """`samples` in pieces that hold about so many of the fields' numbers, for a streaming pass."""
    size = sum(torch.Size(field.shape[1:]).numel() for field in fields)
    return samples.split(max(1, numbers // size))
