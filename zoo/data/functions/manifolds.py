"""Quadrature on curves and surfaces that are known only by scattered points."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.spatial import cKDTree

FEWEST_POINTS = 16
"""Fewer points show no curve or surface, unless they lie on a line or in a plane."""
FLATNESS = 0.35
"""Points that fill a region spread about 0.7 times as far along one principal axis as along the
one before. Across a curve or a surface they spread less than this share."""
_NEIGHBOURS, _MOST_NEIGHBOURS, _PROBES = 8, 256, 512


def intrinsic_dimension(points: np.ndarray) -> int:
    """1 for points `[count, dim]` on a curve, 2 for those on a surface, and dim if they fill it."""
    from scipy.spatial import cKDTree

    nodes = np.unique(points, axis=0)
    extent = np.ptp(nodes, axis=0)
    if not extent.any():
        return points.shape[1]
    nodes = (nodes - nodes.mean(0))[:, extent > 0] / extent[extent > 0]  # Axes may differ in unit.
    nodes = nodes[np.unique(stand_ins(nodes))]
    spread = np.linalg.svd(nodes, compute_uv=False)
    rank = int((spread > 1e-5 * spread[0]).sum())
    if rank == 1 or len(nodes) < FEWEST_POINTS:
        return rank
    tree = cKDTree(nodes)
    count = min(_neighbour_count(tree), len(nodes))
    distances, around = tree.query(nodes[:: -(-len(nodes) // _PROBES)], count)
    local = nodes[around] - nodes[around].mean(1, keepdims=True)
    spreads = np.linalg.svd(local, compute_uv=False)
    # Neighbourhoods count by their size, so that a boundary layer's many thin cells do not decide.
    sizes = distances[:, -1] ** 2
    for dimension in range(1, rank):
        is_flat = spreads[:, dimension] <= FLATNESS * spreads[:, dimension - 1]
        if sizes[is_flat].sum() > sizes.sum() / 2:
            return dimension
    return rank


def manifold_weights(nodes: np.ndarray, dimension: int) -> np.ndarray:
    """Each distinct point's length on a curve, or its area on a surface.

    That is the size of its Voronoi cell among its neighbours, which are laid flat on the tangent
    line or plane at their true distances. At an edge, a cell ends with the neighbours.
    """
    from scipy.spatial import cKDTree

    tree = cKDTree(nodes)
    near = _neighbour_count(cKDTree(nodes / np.ptp(nodes, axis=0).clip(min=1e-300)))
    count = min(3 * near, len(nodes) - 1)
    weights = []
    for centres in np.array_split(nodes, 1 + len(nodes) * count**2 // 2**21):
        distances, around = tree.query(centres, range(2, count + 2))
        offsets = nodes[around] - centres[:, None]
        nearest = offsets[:, : near // 2 * dimension]
        tangents = np.linalg.eigh(nearest.mT @ nearest)[1][..., -dimension:]
        weights.append((_lengths if dimension == 1 else _areas)(offsets @ tangents, distances))
    return np.concatenate(weights)


def stand_ins(nodes: np.ndarray) -> np.ndarray:
    """For each point, the first that coincides with it up to rounding, as at a seam or a pole."""
    from scipy.spatial import cKDTree

    first = np.arange(len(nodes))
    close = cKDTree(nodes).query_pairs(5e-7 * np.ptp(nodes, axis=0).max(), output_type="ndarray")
    np.minimum.at(first, close[:, 1], close[:, 0])
    return first


def _lengths(offsets: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Half of the way to the next point on either side."""
    along = offsets[..., 0] / distances
    gaps = np.stack([np.where(side * along > 0.5, distances, np.inf) for side in (1, -1)])
    gaps = gaps.min(2)
    return np.where(np.isfinite(gaps), gaps, 0).sum(0) / 2


def _areas(offsets: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The sum of d_j l_j / 4, where l_j is the length of the cell's edge towards neighbour j."""
    directions = offsets / np.linalg.norm(offsets, axis=2, keepdims=True).clip(min=1e-300)
    # That edge is d_j e_j / 2 + t n_j, with n_j normal to e_j. Each neighbour k bounds t, by
    # t (n_j . e_k) <= (d_k - d_j e_j . e_k) / 2.
    slopes = (directions[..., ::-1] * [-1, 1]) @ directions.mT
    room = (distances[:, None] - distances[..., None] * (directions @ directions.mT)) / 2
    reach = distances[:, -1:]
    is_parallel = np.abs(slopes) < 1e-9
    bounds = room / np.where(is_parallel, 1, slopes)
    high = np.where(slopes >= 1e-9, bounds, np.inf).min(2)
    low = np.where(slopes <= -1e-9, bounds, -np.inf).max(2)
    is_edge = (high > low) & ~(is_parallel & (room < -1e-9 * reach[..., None])).any(2)
    # A corner beyond all neighbours lies off the surface, which then ends between the two points.
    high, low = (np.where(np.abs(end) < reach, end, 0) for end in (high, low))
    areas = (distances * (high - low) * is_edge).sum(1) / 4
    return areas.clip(min=distances[:, 0] ** 2 / 16)


def _neighbour_count(tree: "cKDTree") -> int:
    """So many neighbours that they reach across the layers of a mesh whose cells are long.

    With fewer, a stretched grid would fall apart into lines, and would be taken for curves.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import cKDTree

    nodes, count = tree.data, _NEIGHBOURS
    while count < min(_MOST_NEIGHBOURS, len(nodes)):
        around = tree.query(nodes, count)[1].ravel()
        graph = csr_array((np.ones(len(around)), around, np.arange(len(nodes) + 1) * count))
        parts, part = connected_components(graph, directed=False)
        if parts < 3:
            break
        sizes = np.bincount(part)
        centres = np.stack([np.bincount(part, axis) / sizes for axis in nodes.T], 1)
        radii = np.zeros(parts)
        np.maximum.at(radii, part, np.linalg.norm(nodes - centres[part], axis=1))
        is_layer = cKDTree(centres).query(centres, 2)[0][:, 1] < radii
        if is_layer.mean() <= 0.5:
            break
        count *= 2
    return count if count == _NEIGHBOURS else 2 * count
