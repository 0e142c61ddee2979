"""Quadrature weights of grids and of scattered points, and the domain that a grid stands for."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.manifolds import intrinsic_dimension, manifold_weights, stand_ins
from zoo.errors import DataError

Interval = tuple[float, float]
Domain = tuple[Interval, ...]
Spacing = Literal["closed", "open", "centred"]

# The steps from a domain's low end to the first point, and from the last point to its high end.
MARGINS = {"closed": (0.0, 0.0), "open": (0.0, 1.0), "centred": (0.5, 0.5)}

# Share of a grid's step by which coordinates may be off, as those saved in float32 are.
TOLERANCE = 0.01


def coordinate_dtype(domain: Sequence[Sequence[float]]) -> torch.dtype:
    """float32, unless the domain lies so far from zero that this would move its points."""
    is_far = any(max(abs(low), abs(high)) > 64 * (high - low) > 0 for low, high in domain)
    return torch.float64 if is_far else torch.float32


def bounding_box(points: Tensor) -> Domain:
    """The (low, high) of each coordinate of `[count, dim]` points."""
    low, high = points.aminmax(dim=0)
    return tuple(zip(low.tolist(), high.tolist(), strict=True))


def even_axis(count: int, interval: Interval, spacing: Spacing) -> Tensor:
    (low, high), (before, after) = interval, MARGINS[spacing]
    steps = torch.arange(count, dtype=torch.float64) + before
    return low + (high - low) * steps / max(count - 1 + before + after, 1)


def same_axes(ours: Sequence[Tensor], theirs: Sequence[Tensor], domain: Domain) -> bool:
    """Whether two grids are one, up to the rounding of their coordinates."""
    return list(map(len, ours)) == list(map(len, theirs)) and all(
        (a.cpu() - b.cpu()).abs().max() <= TOLERANCE * (high - low) / len(a)
        for a, b, (low, high) in zip(ours, theirs, domain, strict=True)
    )


def uniform_step(axis: Tensor) -> float | None:
    """The step of an evenly spaced axis, and None for any other."""
    if len(axis) < 2:
        return None
    step = float(axis[-1] - axis[0]) / (len(axis) - 1)
    even = axis[0] + step * torch.arange(len(axis), dtype=torch.float64)
    return step if (axis - even).abs().max() <= TOLERANCE * step else None


def interval_of(axis: Tensor, spacing: Spacing | None = None) -> Interval:
    """The interval that an axis samples. Without a spacing, the one with the roundest ends.

    So i/n, (i + 1/2)/n and i/(n - 1) all give (0, 1). An uneven axis gives its own ends.
    """
    first, last, step = float(axis[0]), float(axis[-1]), uniform_step(axis)
    if not step:
        return first, last
    margins = [MARGINS[spacing]] if spacing else MARGINS.values()
    intervals = [(first - before * step, last + after * step) for before, after in margins]
    magnitude = math.ceil(math.log10(last - first))
    slack = min(TOLERANCE * step, 1e-6 * max(abs(first), abs(last)))
    for unit in [math.pi] + [10.0 ** (magnitude - digits) for digits in range(4)]:
        for low, high in intervals:
            ends = round(round(low / unit) * unit, 15), round(round(high / unit) * unit, 15)
            if max(abs(ends[0] - low), abs(ends[1] - high)) <= slack:
                return ends
    return intervals[0]


def axis_weights(axis: Tensor, interval: Interval) -> Tensor:
    """The length of each point's cell: the trapezoid rule, if both ends are points.

    An even axis that leaves out an end has equal weights (the rectangle or midpoint rule), so that
    a norm on it is the plain one that papers report.
    """
    axis, (low, high) = axis.double(), interval
    step = uniform_step(axis)
    if step and max(axis[0] - low, high - axis[-1]) > TOLERANCE * step:
        return torch.full_like(axis, (high - low) / len(axis))
    middles = (axis[1:] + axis[:-1]) / 2
    return torch.cat([axis.new_tensor([low]), middles, axis.new_tensor([high])]).diff()


def grid_weights(axes: tuple[Tensor, ...], domain: Domain) -> Tensor:
    """The product of the axes' weights, [*grid]."""
    factors = [axis_weights(axis, interval) for axis, interval in zip(axes, domain, strict=True)]
    return functools.reduce(lambda product, factor: product[..., None] * factor, factors).float()


def scattered_weights(points: Tensor, dimension: int | None = None) -> Tensor:
    """Each of the points' `[count, dim]` share of the region, surface or curve that they sample.

    Args:
        dimension: 1 for a curve, 2 for a surface, or dim. By default the points tell.
    """
    nodes, owners = np.unique(points.double().numpy(), axis=0, return_inverse=True)
    (count, dim), owners = nodes.shape, owners.ravel()
    dimension = dimension or intrinsic_dimension(nodes)
    if count <= dimension or np.count_nonzero(np.ptp(nodes, axis=0)) < dimension:
        raise DataError(f"its points do not fill {dimension} dimensions")
    if dimension < dim:
        distinct, owners = np.unique(stand_ins(nodes)[owners], return_inverse=True)
        weights = manifold_weights(nodes[distinct], dimension)
    elif dim == 1:
        gaps = np.diff(nodes[:, 0])
        weights = (np.append(gaps, 0) + np.append(0, gaps)) / 2
    else:
        weights, nearest = simplex_weights(nodes)
        owners = nearest[owners]
    return torch.from_numpy(weights[owners] / np.bincount(owners)[owners]).float()


def simplex_weights(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights that are exact for linear functions on the triangulation, and each node's stand-in.

    Each Delaunay simplex gives its corners equal shares of its volume. One that is far longer than
    the spacing at its corners bridges a hole or a bay, and is left out.
    """
    from scipy.spatial import Delaunay, QhullError, cKDTree

    (count, dim), extent = nodes.shape, np.ptp(nodes, axis=0)
    nodes = (nodes - nodes.min(0)) / extent  # The axes may have different units.
    try:
        mesh = Delaunay(nodes)
    except QhullError:
        raise DataError(f"its points do not fill {dim} dimensions") from None
    corners = nodes[mesh.simplices]
    volumes = abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) / math.factorial(dim)
    longest = np.linalg.norm(corners[:, :, None] - corners[:, None], axis=-1).max((1, 2))
    spacing = cKDTree(nodes).query(nodes, [min(count, 4 * dim)])[0][:, 0]
    inside = longest <= 2 * spacing[mesh.simplices].max(1)
    kept, every = (
        np.bincount(mesh.simplices.ravel(), part.repeat(dim + 1), count)
        for part in (volumes * inside, volumes)
    )
    # Qhull skips a point that all but coincides with another.
    nearest = np.arange(count)
    nearest[mesh.coplanar[:, 0]] = mesh.coplanar[:, 2]
    return np.where(kept > 0, kept, every) * extent.prod() / (dim + 1), nearest
