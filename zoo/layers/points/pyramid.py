"""Ever coarser copies of a cloud, with the windows that link them.

A builder is a model's `transform`: a loader runs it on each cloud, and the model runs it itself on
clouds that come without a pyramid, or with one that no longer fits them.
"""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batches import PyGData
from zoo.errors import require_positive
from zoo.internals.compiler import uncompiled
from zoo.internals.functorch import readable
from zoo.layers.points import descriptors
from zoo.layers.points.blocks import mean_by
from zoo.layers.points.search import check_points, cloud_rows, find_neighbours

Tables = dict[str, Tensor]
"""One cloud's pyramid, under keys such as "down 2". Rows count from the cloud's own first."""


class Pyramid(NamedTuple):
    """A batch's pyramid. All but `x` go by level, and level 0 is the input's points."""

    x: Tensor
    """Features at the first level that the network works on."""
    pos: dict[int, Tensor]
    batch: dict[int, Tensor]
    down: dict[int, Tensor]
    """Windows of the level's points, in the level below."""
    within: dict[int, Tensor]
    """Windows of the level's points, in the level itself."""
    parent: dict[int, Tensor]
    """For each point of the level below, the row of this level that stands for it."""
    clouds: int | None = None
    """Their number, in an export, which cannot count them."""


@dataclass(frozen=True)
class Builder(ABC):
    """Base of the transforms. `scans` are the prefixes of a sample's clouds, such as "next_"."""

    k: int
    scans: tuple[str, ...]

    @abstractmethod
    def build(self, pos: Tensor) -> Tables:
        """Compute the levels and the windows of one cloud."""

    @abstractmethod
    def features(self, x: Tensor, pyramid: Pyramid, tables: Tables) -> Tensor:
        """The network's input, from the input points' features with a 1 appended."""

    @abstractmethod
    def channels(self, in_channels: int, dim: int) -> int:
        """The columns of `features`."""

    def __call__(self, data: PyGData) -> PyGData:
        data = copy.copy(data)
        for scan in self.scans:
            pos = positions(data, scan)
            # PyG joins a dict's tensors along their rows, and leaves their values alone.
            setattr(data, f"{scan}pyramid", self.tables(pos) | {"source": pos.detach().clone()})
        data.pyramid_builder = repr(self)  # type: ignore[attr-defined]
        return data

    def tables(self, pos: Tensor) -> Tables:
        if not len(pos):
            raise ValueError("A cloud has no points")
        with readable(), torch.autocast("cpu", enabled=False):
            tables = self.build(pos.detach().cpu())
        sizes = [len(table) for name, table in tables.items() if name.startswith("pos ")]
        return tables | {"sizes": torch.tensor([sizes])}


@dataclass(frozen=True)
class FarthestPoints(Builder):
    """Centres a shape, and takes `counts` points that are spread evenly over it."""

    counts: tuple[int, ...]
    within: tuple[bool, ...]
    normalize: bool

    def __post_init__(self) -> None:
        require_positive(k=self.k, points=min(self.counts, default=0))
        if list(self.counts) != sorted(self.counts, reverse=True):
            raise ValueError(f"points must not grow from level to level: {list(self.counts)}")

    def build(self, pos: Tensor) -> Tables:
        return {key: table[0] for key, table in self._build_each(pos[None]).items()}

    def stacked(self, clouds: dict[str, Any]) -> dict[str, Any]:
        """The transform of many clouds at once. Each attribute has a first axis for the clouds."""
        pos = clouds["pos"]
        distinct = pos[:1] if pos.stride(0) == 0 else pos  # images share their points
        check_points("pos", distinct.flatten(0, 1), None)
        tables = self._build_each(distinct)
        sizes = [table.shape[1] for name, table in tables.items() if name.startswith("pos ")]
        tables |= {"sizes": torch.tensor([[sizes]]), "source": distinct.clone()}
        tables = {key: table.expand(len(pos), -1, -1) for key, table in tables.items()}
        return clouds | {"pyramid": tables, "pyramid_builder": repr(self)}

    def _build_each(self, pos: Tensor) -> Tables:
        from zoo.layers.points import sampling

        axes = np.array(pos.double().numpy().swapaxes(1, 2), order="C")
        axes -= axes.mean(2, keepdims=True)
        squares = np.square(axes).sum(1)
        if self.normalize:
            radii = np.sqrt(squares.max(1))
            axes /= np.where(radii > 0, radii, 1)[:, None, None]
        most = min(self.counts[0], pos.shape[1])
        order = sampling.farthest_points_of_each(axes, squares.argmax(1), most)
        arrays, below = {"pos 0": axes.swapaxes(1, 2)}, axes
        for level, (count, within) in enumerate(zip(self.counts, self.within, strict=True), 1):
            # A prefix of a farthest-point sample is one too.
            here = np.ascontiguousarray(np.take_along_axis(axes, order[:, None, :count], 2))
            arrays[f"pos {level}"] = here.swapaxes(1, 2)
            arrays[f"down {level}"] = sampling.nearest_in_each(below, here, self.k)
            if within:
                arrays[f"within {level}"] = sampling.nearest_in_each(here, here, self.k)
            below = here
        tables = {key: torch.from_numpy(np.ascontiguousarray(a)) for key, a in arrays.items()}
        return _in_precision_of(pos, tables)

    def features(self, x: Tensor, pyramid: Pyramid, tables: Tables) -> Tensor:
        return torch.cat([x, 2 * pyramid.pos[0].to(x.dtype)], 1)

    def channels(self, in_channels: int, dim: int) -> int:
        return in_channels + 1 + dim


@dataclass(frozen=True)
class Voxels(Builder):
    """Takes the centroids of the cells of ever coarser grids."""

    sizes: tuple[float, ...]
    describe: bool = False

    def __post_init__(self) -> None:
        require_positive(k=self.k)
        sizes = list(self.sizes)
        if not sizes or sizes != sorted(sizes) or not all(0 < size < math.inf for size in sizes):
            raise ValueError(f"voxels must be positive sizes, from fine to coarse, not {sizes}")

    def build(self, pos: Tensor) -> Tables:
        tables, below = {"pos 0": pos}, pos.double()
        for level, size in enumerate(self.sizes, 1):
            parent = tables[f"parent {level}"] = _cells(below.numpy(), size)
            here = tables[f"pos {level}"] = mean_by(below, parent)
            if level > 1:
                tables[f"down {level}"] = find_neighbours(below, out_pos=here, k=self.k)
            tables[f"within {level}"] = find_neighbours(here, k=self.k)
            below = here
        if self.describe:
            tables["descriptors"] = self.descriptors_of(tables)
        return _in_precision_of(pos, tables)

    def features(self, x: Tensor, pyramid: Pyramid, tables: Tables) -> Tensor:
        means = mean_by(x, pyramid.parent[1], pyramid.pos[1].shape[0])
        return torch.cat([means, tables["descriptors"].to(x.dtype)], 1) if self.describe else means

    def channels(self, in_channels: int, dim: int) -> int:
        described = descriptors.PER_CELL + descriptors.PER_WINDOW * len(self.sizes)
        return in_channels + 1 + self.describe * described

    def descriptors_of(self, tables: Tables) -> Tensor:
        finest = tables["pos 1"]
        parts = [
            descriptors.describe_cells(tables["pos 0"], tables["parent 1"], finest, self.sizes[0])
        ]
        rows = torch.arange(finest.shape[0])
        for level, size in enumerate(self.sizes, 1):
            if level > 1:
                rows = tables[f"parent {level}"][rows]
            here, windows = tables[f"pos {level}"], tables[f"within {level}"]
            parts.append(descriptors.describe_windows(here, windows, size, finest, rows))
        return torch.cat(parts, 1)


class Geometry(nn.Module):
    """All that a network reads from its data. It has no weights, and is a leaf to `torch.fx`."""

    like: Tensor

    def __init__(self, builder: Builder, in_channels: int, dim: int) -> None:
        super().__init__()
        require_positive(dim=dim)
        if in_channels < 0:
            raise ValueError(f"in_channels must not be negative, not {in_channels}")
        self.builder, self.in_channels, self.dim = builder, in_channels, dim
        self.out_channels = builder.channels(in_channels, dim)
        self.register_buffer("like", torch.empty(0), persistent=False)  # follows the model's dtype

    @uncompiled
    def forward(self, data: PyGData, scan: str = "") -> Pyramid:
        pos = positions(data, scan, self.dim)
        batch = getattr(data, f"{scan}pos_batch" if scan else "batch", None)
        if batch is None:
            batch = pos.new_zeros(len(pos), dtype=torch.long)
        check_points(f"{scan}pos", pos, batch)
        first_batch = getattr(data, "batch", None) if scan else None
        clouds = getattr(data, "num_graphs", 1) if first_batch is None else int(first_batch[-1]) + 1
        sizes = batch.bincount(minlength=clouds)
        if scan and len(sizes) > clouds:
            raise ValueError(f"{scan}pos has {len(sizes)} clouds, but pos has {clouds}")
        if not sizes.all():
            follow = scan and clouds > 1 and not hasattr(data, f"{scan}pos_batch")
            raise ValueError(
                f"The batch has no {scan}pos_batch. Collate with follow_batch=['{scan}pos']."
                if follow
                else f"Cloud {int(sizes.argmin())} of the batch has no points in {scan}pos"
            )
        if (batch.diff() < 0).any():
            raise ValueError("batch must be sorted, as PyG's Batch has it")

        tables = getattr(data, f"{scan}pyramid", None)
        if tables is None or not self._fits(data, tables, pos, sizes):
            built = [self.builder.tables(pos[rows]) for rows in cloud_rows(batch).values()]
            tables = {
                key: torch.cat([one[key] for one in built]).to(pos.device) for key in built[0]
            }
        pyramid = _joined(self._inputs(data, scan, pos), tables)
        return pyramid._replace(x=self.builder.features(pyramid.x, pyramid, tables))

    def _fits(self, data: PyGData, tables: Tables, pos: Tensor, sizes: Tensor) -> bool:
        builders = getattr(data, "pyramid_builder", "")
        return (
            set([builders] if isinstance(builders, str) else builders) == {repr(self.builder)}
            and torch.equal(tables["sizes"][:, 0], sizes)
            and torch.equal(tables["source"], pos)
        )

    def _inputs(self, data: PyGData, scan: str, pos: Tensor) -> Tensor:
        x, points = getattr(data, f"{scan}x", None), len(pos)
        if x is None:
            x = pos.new_empty(points, 0)
        if x.shape != (points, self.in_channels):
            raise ValueError(
                f"{scan}x must be [{points} points, {self.in_channels} features], as in_channels "
                f"says, not {list(x.shape)}"
            )
        if count := int((~x.isfinite()).any(1).sum()):
            raise ValueError(f"{scan}x has {count} points with a feature that is NaN or infinite")
        return torch.cat([x, x.new_ones(points, 1)], 1).to(self.like.dtype)


def positions(data: PyGData, scan: str, dim: int | None = None) -> Tensor:
    pos = getattr(data, f"{scan}pos", None)
    if not isinstance(pos, Tensor):
        raise ValueError(f"A point network takes a PyG Data or Batch that has {scan}pos")
    check_points(f"{scan}pos", pos, None, dim)
    return pos


def _cells(points: np.ndarray, size: float) -> Tensor:
    """Each point's cell, numbered from 0 in an order that does not depend on the points'."""
    # The grid moves with the cloud. Its odd phase keeps rounded coordinates off the borders.
    axes = [((axis - axis.min()) / size + 0.41421356).astype(np.int64) for axis in points.T]
    shape = [int(axis.max()) + 1 for axis in axes]
    if math.prod(shape) < 2**62:
        _, cells = np.unique(np.ravel_multi_index(axes, shape), return_inverse=True)
    else:
        _, cells = np.unique(np.stack(axes, 1), axis=0, return_inverse=True)
    return torch.from_numpy(cells).long().flatten()


def _in_precision_of(pos: Tensor, tables: Tables) -> Tables:
    dtype = torch.promote_types(pos.dtype, torch.float32)
    return {key: t.to(dtype) if key.startswith("pos ") else t for key, t in tables.items()}


def _joined(x: Tensor, tables: Tables) -> Pyramid:
    """Make rows count from the batch's first point, not from each cloud's."""
    sizes = tables["sizes"]
    starts = sizes.cumsum(0) - sizes
    batch = {level: torch.repeat_interleave(counts) for level, counts in enumerate(sizes.T)}
    pyramid = Pyramid(x, {}, batch, {}, {}, {})
    for level in batch:
        pyramid.pos[level] = tables[f"pos {level}"]
        for kind, rows_at, into in (
            ("down", level, level - 1),
            ("within", level, level),
            ("parent", level - 1, level),
        ):
            if (table := tables.get(f"{kind} {level}")) is None:
                continue
            if len(sizes) > 1:
                start = starts[:, into][batch[rows_at]].view(-1, *[1] * (table.ndim - 1))
                table = (table + start).masked_fill_(table < 0, -1)
            getattr(pyramid, kind)[level] = table
    return pyramid
