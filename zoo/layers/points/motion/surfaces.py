"""A scan as small planes, its ground, and its clusters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from zoo.layers.points.grid import Grid

VOXEL = 0.15
_NEIGHBOURS, _CENTRE_STEP = 12, 12.0
_GROUND_CELL, _GROUND_SLOPE, _GROUND_CELLS, _LOW_OUTLIERS = 1.0, 0.1, 30, 2


@dataclass(frozen=True, eq=False)
class Surface:
    """The centroids of a scan's voxels, each with the plane through its nearest neighbours.

    Attributes:
        pos: The centroids, `[voxels, 3]`.
        normal: Unit normals, of either sign.
        axes: The neighbours' standard deviations along their principal axes, from the least.
        neighbours: Their rows, `[voxels, k]`.
        parent: The voxel of each point of the scan.
    """

    pos: ndarray
    normal: ndarray
    axes: ndarray
    neighbours: ndarray
    parent: ndarray

    @classmethod
    def of(cls, points: ndarray) -> "Surface":
        pos, parent = thinned(points, VOXEL)
        neighbours = nearest(pos, _NEIGHBOURS)[1]
        patches = pos[neighbours]
        patches -= patches.mean(1, keepdims=True)
        variances, vectors = np.linalg.eigh(patches.swapaxes(1, 2) @ patches / patches.shape[1])
        return cls(pos, vectors[..., 0], np.sqrt(variances.clip(0)), neighbours, parent)

    @cached_property
    def tree(self) -> cKDTree:
        return tree_of(self.pos)

    @cached_property
    def sizes(self) -> ndarray:
        """The points in each voxel."""
        return np.bincount(self.parent)

    @cached_property
    def flatness(self) -> ndarray:
        """Near 1 on a plane, and near 0 on a line or in foliage."""
        return (self.axes[:, 1] - self.axes[:, 0]) / (self.axes[:, 2] + 1e-6)

    def moved(self, motion: ndarray) -> "Surface":
        normal = self.normal @ motion[:3, :3].T
        return Surface(move(self.pos, motion), normal, self.axes, self.neighbours, self.parent)


def move(pos: ndarray, motion: ndarray) -> ndarray:
    """Apply a rigid motion, `[4, 4]`."""
    return pos @ motion[:3, :3].T + motion[:3, 3]


def centred(pos: ndarray, next_pos: ndarray) -> tuple[ndarray, ndarray]:
    """Both scans about a place near the first one's middle, which one stray point does not move."""
    centre = np.round(np.median(pos, axis=0) / _CENTRE_STEP) * _CENTRE_STEP
    return pos - centre, next_pos - centre


def tree_of(pos: ndarray) -> cKDTree:
    return cKDTree(pos, balanced_tree=False, compact_nodes=False)


def nearest(pos: ndarray, k: int) -> tuple[ndarray, ndarray]:
    """The distances and rows of each point's k nearest, or of all if there are fewer."""
    return tree_of(pos).query(pos, range(1, min(k, len(pos)) + 1))


def sum_by(values: ndarray, group: ndarray, groups: int) -> ndarray:
    """The sum of the rows of a matrix in each group."""
    rows = np.arange(len(group))
    return coo_array((np.ones(len(group)), (group, rows)), (groups, len(group))) @ values


def mean_by(values: ndarray, group: ndarray, groups: int) -> ndarray:
    return sum_by(values, group, groups) / np.bincount(group, minlength=groups).clip(1)[:, None]


def thinned(pos: ndarray, size: float) -> tuple[ndarray, ndarray]:
    """The centroids of a grid's cells, and each point's cell, numbered from 0."""
    if not len(pos):
        return pos, np.zeros(0, np.int64)
    points = torch.tensor(pos, dtype=torch.float64, device="cpu")
    grid = Grid(points, None, size, 0.0, float(np.ptp(pos)))
    return grid.centroids.numpy(), grid.parent.numpy()


def heights(pos: ndarray) -> ndarray:
    """Each point's height above the ground, or above what is lowest nearby if that was removed.

    The ground under a cell is the third least of z + slope * distance, over the lowest points of
    the cells around it: reflections put a few points far below the road.
    """
    centroids, cell = thinned(pos[:, :2], _GROUND_CELL)
    count = len(centroids)
    lowest = np.full(count, np.inf)
    np.minimum.at(lowest, cell, pos[:, 2])
    distances, rows = nearest(centroids, _GROUND_CELLS)
    bounds = np.sort(lowest[rows] + _GROUND_SLOPE * distances, axis=1)
    return pos[:, 2] - bounds[:, min(_LOW_OUTLIERS, count - 1)][cell]


def clusters(pos: ndarray, gap: float) -> ndarray:
    """Each point's cluster, numbered from 0. Steps of about `gap` or less connect a cluster."""
    centroids, cell = thinned(pos, gap / 2)
    links = tree_of(centroids).query_pairs(gap, output_type="ndarray")
    graph = incidence(links[:, 0], links[:, 1], (len(centroids), len(centroids)))
    return connected_components(graph, directed=False)[1][cell]


def incidence(rows: ndarray, columns: ndarray, shape: tuple[int, int]) -> csr_array:
    """A sparse matrix that is true at these entries."""
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
