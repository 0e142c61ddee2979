"""Ever coarser copies of a cloud, with the windows that link them.

A builder is a model's `transform`: a loader runs it on each cloud, and the model runs it itself on
clouds that come without a pyramid, or with one that no longer fits them.
"""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batches import PyGData
from zoo.errors import require_positive
from zoo.internals.compiler import uncompiled
from zoo.internals.functorch import readable
from zoo.layers.points import descriptors
from zoo.layers.points.blocks import mean_by
from zoo.layers.points.grid import Grid
from zoo.layers.points.search import check_points, cloud_rows

Tables = dict[str, Tensor]
"""One cloud's pyramid, under keys such as "down 2". Rows count from the cloud's own first."""
Anchor = Literal["origin", "corner"]

_REACH = 4
"""In coarsest cells."""
_MAX_PERIOD = 10_000
"""In finest cells: so far from the origin, float32 resolves a thousandth of one."""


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
    inputs: Tensor | None = None
    """The features of the input's points, with a 1 appended."""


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

    @property
    def builds_batches(self) -> bool:
        """Whether a GPU builds a whole batch's pyramid faster than a loader would."""
        return False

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

    def tables_of(self, clouds: list[Tensor]) -> Tables:
        """Those of each cloud, one after another."""
        built = list(map(self.tables, clouds))
        return {key: torch.cat([one[key] for one in built]) for key in built[0]}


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

    def tables_of(self, clouds: list[Tensor]) -> Tables:
        if len(set(map(len, clouds))) > 1:
            return super().tables_of(clouds)
        with readable(), torch.autocast("cpu", enabled=False):
            stack = self.stacked({"pos": torch.stack(clouds).detach().cpu()})
        return {key: table.flatten(0, 1) for key, table in stack["pyramid"].items()}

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
        axes, order = self._sampled(axes, min(self.counts[0], pos.shape[1]))
        arrays, below = {}, axes
        for level, (count, within) in enumerate(zip(self.counts, self.within, strict=True), 1):
            # A prefix of a farthest-point sample is one too.
            here = np.ascontiguousarray(np.take_along_axis(axes, order[:, None, :count], 2))
            arrays[f"down {level}"] = sampling.nearest_in_each(below, here, self.k)
            if within:
                arrays[f"within {level}"] = sampling.nearest_in_each(here, here, self.k)
            below = here
        tables = {key: torch.from_numpy(rows) for key, rows in arrays.items()}
        chosen = torch.from_numpy(order)
        tables["pos 0"] = placed = self.placed(pos.double(), chosen, tables["down 1"])
        for level, count in enumerate(self.counts, 1):
            tables[f"pos {level}"] = placed.take_along_dim(chosen[:, :count, None], 1)
        return _in_precision_of(pos, tables)

    def _sampled(self, axes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """From [clouds, dim, points]: the coordinates to search in, and the chosen rows."""
        from zoo.layers.points import sampling

        axes -= axes.mean(2, keepdims=True)
        squares = np.square(axes).sum(1)
        axes /= np.sqrt(squares.max(1))[:, None, None].clip(min=1e-150)
        return axes, sampling.farthest_points_of_each(axes, squares.argmax(1), count)

    def placed(self, pos: Tensor, chosen: Tensor, windows: Tensor) -> Tensor:
        """The clouds as the network sees them, given the first level's rows. An export runs it."""
        return in_unit_ball(pos) if self.normalize else pos - pos.mean(1, keepdim=True)

    def features(self, x: Tensor, pyramid: Pyramid, tables: Tables) -> Tensor:
        return torch.cat([x, 2 * pyramid.pos[0].to(x.dtype)], 1)

    def channels(self, in_channels: int, dim: int) -> int:
        return in_channels + 1 + dim


@dataclass(frozen=True)
class Voxels(Builder):
    """Takes the centroids of the cells of ever coarser grids."""

    sizes: tuple[float, ...]
    describe: bool = False
    anchor: Anchor = "origin"
    """The grids are fixed at the coordinates' origin, or move with each cloud's lowest corner."""
    radius: float | None = None
    """Windows end so many of their level's cells away."""
    radial: bool = False
    """Whether the network's kernels turn with the direction from the origin."""

    def __post_init__(self) -> None:
        require_positive(k=self.k)
        sizes = list(self.sizes)
        if not sizes or sizes != sorted(sizes) or not all(0 < size < math.inf for size in sizes):
            raise ValueError(f"voxels must be positive sizes, from fine to coarse, not {sizes}")
        if self.anchor not in get_args(Anchor):
            raise ValueError(f"anchor must be 'origin' or 'corner', not {self.anchor!r}")
        if self.radial and self.anchor != "origin":
            raise ValueError("radial kernels look from the origin, so anchor must be 'origin'")
        if self.radius is not None and not 1 <= self.radius < math.inf:
            raise ValueError(f"radius is counted in cells, from 1 up, and is not {self.radius}")

    @property
    def builds_batches(self) -> bool:
        return self.anchor == "origin" and self.radius is not None

    @property
    def period(self) -> float | None:
        """The shortest shift that maps every grid onto itself. Only radial kernels see it.

        Sizes with no common multiple within float32's reach give that of the finest ones.
        """
        if self.anchor == "corner":
            return None
        cells = 1
        for size in self.sizes:
            ratio = Fraction(size / self.sizes[0]).limit_denominator(_MAX_PERIOD)
            if (more := math.lcm(cells, ratio.numerator)) <= _MAX_PERIOD:
                cells = more
        return cells * self.sizes[0]

    @property
    def reach(self) -> float | None:
        """How far a U-Net on these grids sees in effect, unless they move with the cloud."""
        return _REACH * self.sizes[-1] if self.anchor == "origin" else None

    def build(self, pos: Tensor, batch: Tensor | None = None, clouds: int = 1) -> Tables:
        """With `batch`, rows count from the batch's first, and "batch 2" has a level's clouds."""
        tables, below, finer = {"pos 0": pos}, pos.double(), None
        extent, cells = float((below.amax(0) - below.amin(0)).max()), self.radius
        for level, size in enumerate(self.sizes, 1):
            anchor = below.amin(0) if self.anchor == "corner" else 0.0
            grid = Grid(below, batch, size, anchor, extent, clouds)
            tables[f"parent {level}"], tables[f"pos {level}"] = grid.parent, grid.centroids
            if finer is not None:  # some member is within one cell of its centroid
                radius = cells and max(cells * finer.size, size)
                tables[f"down {level}"] = finer.windows(grid, self.k, radius)
            tables[f"within {level}"] = grid.windows(grid, self.k, cells and cells * size)
            if grid.batch is not None:
                tables[f"batch {level}"] = grid.batch
            below, batch, finer = grid.centroids, grid.batch, grid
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
        rows = torch.arange(finest.shape[0], device=finest.device)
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
        pyramid, tables = self._built_on_device(data, scan) or self._built_by_cloud(data, scan)
        features = self.builder.features(pyramid.x, pyramid, tables)
        return pyramid._replace(x=features, inputs=pyramid.x)

    def _built_on_device(self, data: PyGData, scan: str) -> tuple[Pyramid, Tables] | None:
        """Build a sound batch where it lies. Each check would stall a GPU, so they are made as one.

        Anything else gives None, and the other way names what is wrong with it.
        """
        names = f"{scan}pos", f"{scan}x", f"{scan}pos_batch" if scan else "batch"
        pos, x, batch = (getattr(data, name, None) for name in names)
        if not (isinstance(self.builder, Voxels) and self.builder.builds_batches):
            return None
        if not isinstance(pos, Tensor) or pos.is_cpu or hasattr(data, f"{scan}pyramid"):
            return None
        points, clouds = len(pos), getattr(data, "num_graphs", 1)
        x = pos.new_empty(points, 0) if x is None else x
        batch = pos.new_zeros(points, dtype=torch.long) if batch is None else batch
        shapes = (points, self.dim), (points, self.in_channels), (points,)
        if not points or (pos.shape, x.shape, batch.shape) != shapes:
            return None
        is_sorted = (batch[0] == 0) & (batch[-1] == clouds - 1) & (batch.diff() // 2 == 0).all()
        if not is_sorted & pos.isfinite().all() & x.isfinite().all():
            return None
        with torch.autocast(pos.device.type, enabled=False):
            tables = self.builder.build(pos.detach(), batch, clouds) | {"batch 0": batch}
        pyramid = Pyramid(self._with_ones(x), {}, {}, {}, {}, {})
        for key, table in tables.items():
            kind, _, level = key.partition(" ")
            if level:
                getattr(pyramid, kind)[int(level)] = table
        return pyramid, tables

    def _built_by_cloud(self, data: PyGData, scan: str) -> tuple[Pyramid, Tables]:
        pos = positions(data, scan, self.dim)
        batch, sizes = batch_of(data, scan, pos)
        tables = getattr(data, f"{scan}pyramid", None)
        if tables is None or not self._fits(data, tables, pos, sizes):
            built = self.builder.tables_of([pos[rows] for rows in cloud_rows(batch).values()])
            tables = {key: table.to(pos.device) for key, table in built.items()}
        x = features_of(data, scan, pos, self.in_channels)
        return _joined(self._with_ones(x), tables), tables

    def _fits(self, data: PyGData, tables: Tables, pos: Tensor, sizes: Tensor) -> bool:
        builders = getattr(data, "pyramid_builder", "")
        return (
            set([builders] if isinstance(builders, str) else builders) == {repr(self.builder)}
            and torch.equal(tables["sizes"][:, 0], sizes)
            and torch.equal(tables["source"], pos)
        )

    def _with_ones(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_ones(len(x), 1)], 1).to(self.like.dtype)


def positions(data: PyGData, scan: str, dim: int | None = None) -> Tensor:
    pos = getattr(data, f"{scan}pos", None)
    if not isinstance(pos, Tensor):
        raise ValueError(f"A point network takes a PyG Data or Batch that has {scan}pos")
    check_points(f"{scan}pos", pos, None, dim)
    return pos


def in_unit_ball(pos: Tensor) -> Tensor:
    """Each of [clouds, points, dim], with its mean at 0 and its farthest point at distance 1."""
    pos = pos - pos.mean(1, keepdim=True)
    radius = pos.square().sum(2, keepdim=True).amax(1, keepdim=True).sqrt()
    return pos / radius.where(radius > 0, 1)


def batch_of(data: PyGData, scan: str, pos: Tensor) -> tuple[Tensor, Tensor]:
    """The cloud of each point of a scan, and the points of each cloud."""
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
    return batch, sizes


def features_of(data: PyGData, scan: str, pos: Tensor, in_channels: int) -> Tensor:
    x, points = getattr(data, f"{scan}x", None), len(pos)
    if x is None:
        x = pos.new_empty(points, 0)
    if x.shape != (points, in_channels):
        raise ValueError(
            f"{scan}x must be [{points} points, {in_channels} features], as in_channels "
            f"says, not {list(x.shape)}"
        )
    if count := int((~x.isfinite()).any(1).sum()):
        raise ValueError(f"{scan}x has {count} points with a feature that is NaN or infinite")
    return x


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
