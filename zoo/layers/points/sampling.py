"""Numba loops that choose a few hundred points of a shape, and find their windows.

Both look at every point for each one chosen. At these sizes that is several times as fast as a
tree. Points come as `axes`, [dim, points], so that the loops run along vectors.
"""

import numpy as np
from numba import njit
from numpy import ndarray

from zoo.layers.jit import cached_njit

_compiled = cached_njit(nogil=True, error_model="numpy")


@njit(inline="always")
def _measure(axes: ndarray, centres: ndarray, centre: int, squares: ndarray) -> None:
    for j in range(axes.shape[1]):
        squares[j] = 0
    for axis in range(len(axes)):
        coordinate = centres[axis, centre]
        for j in range(axes.shape[1]):
            squares[j] += (axes[axis, j] - coordinate) ** 2


@njit(inline="always")
def _rank(values: ndarray, size: int, value: float) -> int:
    rank = 0
    for j in range(size):
        rank += values[j] < value
    return rank


@_compiled
def farthest_points(axes: ndarray, first: int, count: int) -> ndarray:
    """`count` points from `first` on, each the farthest from all those before it."""
    points = axes.shape[1]
    chosen = np.empty(count, np.int64)
    gaps, squares = np.full(points, np.inf, np.float32), np.empty(points)
    # Floats that are not negative sort as their bits do, and a maximum of integers vectorises.
    bits = gaps.view(np.int32)
    for n in range(count):
        chosen[n] = first
        _measure(axes, axes, first, squares)
        for j in range(points):
            gaps[j] = min(gaps[j], np.float32(squares[j]))
        best = np.int64(0)
        for j in range(points):
            best = max(best, (np.int64(bits[j]) << 32) | j)
        first = int(best & 0xFFFFFFFF)
    return chosen


@_compiled
def nearest(axes: ndarray, centres: ndarray, k: int) -> ndarray:
    """The k nearest points to each centre, nearest first and padded with -1."""
    points, groups = axes.shape[1], 2 * k
    table = np.full((centres.shape[1], k), -1, np.int64)
    squares = np.full((points + groups - 1) // groups * groups, np.inf)
    dealt, least = squares.reshape(-1, groups), np.empty(groups)
    rows, kept = np.empty(points, np.int64), np.empty(points)
    for i in range(len(table)):
        _measure(axes, centres, i, squares)
        # Deal the points into groups. The k-th smallest of the groups' minima bounds the k-th
        # distance, and leaves few more than k points to sort.
        least[:] = np.inf
        for turn in range(len(dealt)):
            for group in range(groups):
                least[group] = min(least[group], dealt[turn, group])
        bound = 0.0
        for group in range(groups):
            bound = max(bound, least[group] if _rank(least, groups, least[group]) < k else 0.0)
        size = ties = 0
        for j in range(points):
            if squares[j] <= bound:
                rows[size], kept[size] = j, squares[j]
                ties += squares[j] == bound
                size += (squares[j] < bound) | (ties <= k)  # duplicates could be any number
        for j in range(size):
            rank = _rank(kept, size, kept[j])
            while rank < k and table[i, rank] >= 0:  # taken by a point that is equally far
                rank += 1
            if rank < k:
                table[i, rank] = rows[j]
    return table


# These two stay in Python: Numba takes seconds to compile the assignment of one array to another.
def farthest_points_of_each(clouds: ndarray, firsts: ndarray, count: int) -> ndarray:
    return np.array([farthest_points(*pair, count) for pair in zip(clouds, firsts, strict=True)])


def nearest_in_each(clouds: ndarray, centres: ndarray, k: int) -> ndarray:
    return np.array([nearest(*pair, k) for pair in zip(clouds, centres, strict=True)])


@_compiled
def have_company(clouds: ndarray, reaches: ndarray) -> ndarray:
    """Whether two other points lie within its cloud's reach of each. If of none, then of all."""
    points = clouds.shape[2]
    found = np.zeros((len(clouds), points), np.bool_)
    for cloud in range(len(clouds)):
        x, y, z = clouds[cloud, 0], clouds[cloud, 1], clouds[cloud, 2]
        bound, kept = reaches[cloud] ** 2, 0
        for i in range(points):
            near = 0
            for start in range(0, points, 64):
                for j in range(np.uint64(start), np.uint64(min(start + 64, points))):
                    near += (x[j] - x[i]) ** 2 + (y[j] - y[i]) ** 2 + (z[j] - z[i]) ** 2 <= bound
                if near > 2:
                    break
            found[cloud, i] = near > 2
            kept += near > 2
        for i in range(0 if kept else points):
            found[cloud, i] = True
    return found
