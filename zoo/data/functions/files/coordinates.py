"""Where a file's functions are known: grids or scattered points, masks and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files.archive import Entry
from zoo.data.functions.files.axes import STILL, Shape, length, only, readings, space, space_axes
from zoo.data.functions.files.fields import Stored, in_memory
from zoo.data.functions.manifolds import intrinsic_dimension
from zoo.data.functions.quadrature import (
    Domain,
    Spacing,
    bounding_box,
    coordinate_dtype,
    even_axis,
    interval_of,
    scattered_weights,
)
from zoo.data.functions.samples import Sampling, batches, rows
from zoo.errors import DataError


@dataclass(frozen=True)
class Coordinates:
    """A grid's axes, or arrays of scattered points, or neither if the file has no coordinates."""

    entries: Sequence[Entry] = ()
    axes: tuple[Tensor, ...] = ()

    @property
    def scattered(self) -> bool:
        return bool(self.entries) and not self.axes

    @property
    def shape(self) -> Shape | None:
        return space(self.entries[0]) if self.scattered else tuple(map(len, self.axes)) or None


def read_coordinates(entries: Sequence[Entry], count: int) -> Coordinates:
    axes = [grid_axis(entry) for entry in entries]
    if all(axis is not None for axis in axes):
        return Coordinates(entries, tuple(axis for axis in axes if axis is not None))
    nodes = [node_axes(entry, count) for entry in entries]
    if len({(space(entry), length(entry, "n")) for entry in nodes}) > 1:
        raise nodes[0].error(f"and {nodes[-1]} are not coordinates of the same points.")
    return Coordinates(nodes)


def as_scattered(entry: Entry) -> Entry:
    """The entry as a list of points, if it could be a grid's axis."""
    if entry.axes or not entry.array.is_vector:
        return entry
    return replace(entry, axes="".join("p" if size > 1 else "_" for size in entry.array.shape))


def shared_vector(entry: Entry) -> Tensor | None:
    """The entry as one vector, if it is one or each sample's group has the same copy of one."""
    if entry.array.is_vector:
        return torch.from_numpy(entry.read().astype(np.float64).ravel())
    if entry.array.holds_vectors:
        copies = torch.from_numpy(entry.read().astype(np.float64)).flatten(1)
        return copies[0] if (copies == copies[0]).all() else None
    return None


def grid_axis(entry: Entry) -> Tensor | None:
    axis = None if "p" in entry.axes else shared_vector(entry)
    if axis is None:
        return None
    if not axis.isfinite().all():
        raise entry.error("has NaN or infinite coordinates.")
    for steps, fault in [
        (axis.diff() == 0, "repeats a coordinate"),
        (axis.diff() < 0, "is not in rising order"),
        (
            axis.to(coordinate_dtype(bounding_box(axis[:, None]))).diff() == 0,
            "repeats a coordinate once rounded to float32",
        ),
    ]:
        if steps.any():
            at = int(steps.nonzero()[0]) + 1
            letters = as_scattered(replace(entry, axes="")).axes or "np"
            raise entry.error(
                f"{fault}: {axis[at - 1]:g}, then {axis[at]:g} at index {at}. A grid's axis must "
                f"rise: mend it with its values, or name scattered points as {entry.key}:{letters}."
            )
    return axis


def node_axes(entry: Entry, count: int) -> Entry:
    found = either_lead(entry, STILL, count)
    if not entry.axes:
        found = [r for r in found if len(space(r)) == 1 and length(r, "c") <= 3 < space(r)[0]]
        found = [replace(reading, axes=reading.axes.replace("x", "p")) for reading in found]
    found = [reading for reading in found if length(reading, "c") <= 3]
    return only(entry, found, f"the 1 to 3 coordinates of the points of {count} samples")


def either_lead(entry: Entry, patterns: Sequence[str], count: int) -> list[Entry]:
    """The readings of an array that all samples may share."""
    leads = ["n"] if entry.axes else ["n", ""]
    found = [reading for lead in leads for reading in readings(entry, patterns, lead)]
    return [r for r in found if "n" not in r.axes or length(r, "n") == count]


@dataclass(frozen=True)
class Side:
    """The inputs' or the targets' side of a file."""

    functions: Sequence[Entry]
    coordinates: Coordinates
    shape: Shape
    count: int
    mask: Entry | None = None
    weights: Entry | None = None
    counts: Entry | None = None
    dimension: int | None = None
    """What scattered points sample: 1 for a curve, 2 for a surface. By default they tell."""
    timed: bool = False
    """Whether an axis t is that of trajectories, which may differ in length."""

    def sampling(
        self, domain: Domain | None, spacing: Spacing | None, stride: int, equal_weights: bool
    ) -> Sampling:
        mask, weights = (self.pointwise(entry, stride) for entry in (self.mask, self.weights))
        if self.coordinates.scattered:
            sampling = self.mesh(domain, mask, weights, equal_weights)
        else:
            sampling = self.grid(domain, spacing, stride)
            if equal_weights:
                cells = sampling.weights[:]
                sampling = replace(sampling, weights=torch.full_like(cells, float(cells.mean())))
            if weights is not None:
                # A point that a stride keeps also stands for those that it drops.
                gain = math.prod(self.shape) / math.prod(weights.shape[2:])
                sampling = replace(sampling, weights=replace(weights, gain=gain))
            sampling = replace(sampling, mask=mask, plain=mask is None and weights is None)
        return sampling

    def pointwise(self, entry: Entry | None, stride: int) -> Stored | None:
        if entry is None:
            return None
        found = [r for r in either_lead(entry, ["*"], self.count) if space(r) == self.shape]
        reading = only(entry, found, f"{self.count} samples on points of shape {list(self.shape)}")
        return Stored([reading], stride, scattered=self.coordinates.scattered)

    def grid(self, domain: Domain | None, spacing: Spacing | None, stride: int) -> Sampling:
        for entry in self.functions:
            if len(set(member_shapes(entry, self.timed))) > 1:
                raise entry.error(
                    "differs in shape between samples, so it is not on one grid. Name each "
                    "sample's nodes with points."
                )
            if "p" in entry.axes:
                raise entry.error("lies on scattered points. Name them with points or queries.")
        if self.counts:
            raise self.counts.error("counts scattered points, but these are a grid. Use a mask.")
        axes = self.coordinates.axes
        domain = domain or tuple(interval_of(axis, spacing) for axis in axes)
        domain = domain or ((0.0, 1.0),) * len(self.shape)
        if axes:
            self.require_within(domain, tuple((float(a[0]), float(a[-1])) for a in axes))
        elif len(domain) != len(self.shape):
            raise self.functions[0].error(f"is not on a domain of {len(domain)} dimensions.")
        axes = axes or tuple(
            even_axis(size, interval, spacing or "open")
            for size, interval in zip(self.shape, domain, strict=True)
        )
        return Sampling.grid(tuple(axis[::stride] for axis in axes), domain)

    def mesh(
        self, domain: Domain | None, mask: Stored | None, given: Stored | None, equal_weights: bool
    ) -> Sampling:
        points = Stored(self.coordinates.entries, scattered=True, dtype=torch.float64)
        sizes, positions = self.node_counts(mask, given), torch.arange(points.shape[-1])
        varies = [field.shape[0] > 1 for field in (points, mask, given, sizes) if field is not None]
        weights = torch.zeros(self.count if any(varies) else 1, 1, len(positions))
        corners: list[Tensor] = []
        dimension = self.dimension
        for samples in batches(torch.arange(len(weights)), points):
            valid = (positions < rows(sizes, samples)[:, None]).expand(len(samples), -1)
            if mask is not None:
                valid = valid & (rows(mask, samples)[:, 0] != 0)
            nodes = rows(points, samples).mT.expand(len(samples), -1, -1)
            if not nodes[valid].float().isfinite().all():
                raise self.coordinates.entries[0].error("has NaN or infinite coordinates.")
            if valid.any():
                nodes = nodes.to(coordinate_dtype(bounding_box(nodes[valid])))
                corners += nodes[valid].double().aminmax(dim=0)
            if given is not None:
                weights[samples, 0] = rows(given, samples)[:, 0].where(valid, 0.0)
                continue
            if not (dimension or equal_weights):
                dimension = usual_dimension(nodes, valid)
            for sample, own, kept in zip(samples.tolist(), nodes, valid, strict=True):
                weights[sample, 0, kept] = (
                    equal_share(own[kept], domain)
                    if equal_weights
                    else self.estimate(own[kept], dimension, sample)
                )
        if not corners:
            raise self.coordinates.entries[0].error("has no point that is not masked.")
        box = bounding_box(torch.stack(corners))
        if domain:
            self.require_within(domain, box)
        elif any(low == high for low, high in box):
            raise self.coordinates.entries[0].error("has a constant coordinate. Give the domain.")
        points = replace(points, dtype=coordinate_dtype(domain or box))
        shared = in_memory(points) if points.shape[0] == 1 else points
        if isinstance(shared, Tensor):  # What no sample uses may be NaN.
            shared = shared.where((weights > 0).any(0), shared.new_tensor(box)[:, :1])
        is_manifold = dimension is not None and dimension < len(box)
        return Sampling(
            shared, domain or box, weights, mask, False, dimension if is_manifold else None
        )

    def estimate(self, nodes: Tensor, dimension: int | None, sample: int) -> Tensor:
        try:
            return scattered_weights(nodes, dimension)
        except DataError as error:
            raise self.coordinates.entries[0].error(
                f"has no quadrature in sample {sample}: {error}. Give weights or equal_weights."
            ) from None

    def node_counts(self, *fields: Stored | None) -> Tensor:
        """The points that each sample really has, or one number for all."""
        full, first = math.prod(self.shape), self.coordinates.entries[0]
        others = [field.entries[0] for field in fields if field is not None]
        sizes = own_sizes(first, self.timed)
        for entry in (*self.coordinates.entries, *self.functions, *others):
            if (differing := (own_sizes(entry, self.timed) != sizes).nonzero()).numel():
                raise entry.error(
                    f"and {first} have different numbers of points in "
                    f"{entry.sample(int(differing[0]))}."
                )
        if self.counts is None:
            return sizes
        counts = torch.from_numpy(self.counts.read().astype(np.float64).ravel())
        if len(counts) != self.count or not ((counts >= 1) & (counts <= full)).all():
            raise self.counts.error(f"must be {self.count} counts from 1 to {full}.")
        return torch.minimum(counts.long(), sizes)

    def require_within(self, domain: Domain, box: Domain) -> None:
        inside = len(domain) == len(box) and all(
            max(low - first, last - high) <= 1e-5 * (high - low) + 1e-7 * max(abs(low), abs(high))
            for (low, high), (first, last) in zip(domain, box, strict=True)
        )
        if not inside:
            raise self.coordinates.entries[0].error(
                f"and its fellow coordinates span {box}, which is not within the domain {domain}. "
                "Give a domain that holds the points of every file."
            )


def usual_dimension(nodes: Tensor, valid: Tensor) -> int:
    """The median over the first meshes: one that is coarse or odd must not decide for all."""
    meshes = [own[kept] for own, kept in zip(nodes[:5], valid, strict=False) if kept.any()]
    found = sorted(intrinsic_dimension(mesh.double().numpy()) for mesh in meshes)
    return found[len(found) // 2] if found else nodes.shape[-1]


def equal_share(nodes: Tensor, domain: Domain | None) -> float:
    """Of the domain's volume, or else of the nodes' own box, which no other sample changes."""
    if not len(nodes):
        return 0.0
    box = domain or bounding_box(nodes)
    return math.prod(high - low or 1.0 for low, high in box) / len(nodes)


def member_shapes(entry: Entry, timed: bool) -> list[Shape]:
    """The array's shape as it would be if all samples were like each, but for their lengths."""
    members, axes = entry.array.members, entry.axes if timed else entry.axes.replace("t", "c")
    shapes = (zip(axes, (len(members), *member.shape), strict=True) for member in members)
    return [tuple(1 if letter == "t" else size for letter, size in shape) for shape in shapes]


def own_sizes(entry: Entry, timed: bool) -> Tensor:
    """Each sample's number of points, or one number if they are alike."""
    shapes = member_shapes(entry, timed)
    if len(set(shapes)) <= 1:
        return torch.tensor([math.prod(space(entry))])
    first, *others = space_axes(entry.axes)
    if others or len({shape[:first] + shape[first + 1 :] for shape in shapes}) > 1:
        raise entry.error("may differ between samples only along one axis of points.")
    return torch.tensor([shape[first] for shape in shapes])
