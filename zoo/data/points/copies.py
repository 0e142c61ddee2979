"""Finding clouds that are one shape under two names, and scans that share points."""

from collections.abc import Sequence

import numpy as np

_WAVES = np.random.RandomState(0).normal(0, 1.5, (4, 12))  # whose numbers NumPy never changes
_CHUNK = 2**18
_TOLERANCE = 2e-5
_SKETCH = 1024
_SHARED = 0.02
"""Scans overlap if this share of the smaller one's points are also the other's."""


def signature(pos: np.ndarray, x: np.ndarray, faces: np.ndarray | None = None) -> np.ndarray:
    """A few numbers that stay with the order of the points, their place, their size and format.

    They are the means of 12 plane waves over the centred and scaled points, or over a mesh's faces
    by area. Then, for each feature: its mean, its standard deviation and its covariance with a
    wave. The result is NaN for a cloud that is all in one place.
    """
    count, weights = len(pos) if faces is None else 0, np.ones(len(pos))
    if faces is not None and (areas := face_areas(pos, faces)).any():
        pos, x, weights = pos[faces].mean(1), x[faces].mean(1), areas
    weights = weights / weights.sum()
    if not np.ptp(pos, axis=0).any():
        return np.full(1 + _WAVES.shape[1] + 3 * x.shape[1], np.nan)
    pos, mean = pos - pos[0], weights @ x
    pos, x = pos - weights @ pos, x - mean
    pos /= np.sqrt(weights @ np.einsum("ij,ij->i", pos, pos)) or 1
    waves, covariance = np.zeros(_WAVES.shape[1]), np.zeros(x.shape[1])
    for start in range(0, len(pos), _CHUNK):
        rows = slice(start, start + _CHUNK)
        values = np.cos((pos[rows] @ _WAVES[:3] + _WAVES[3]).astype(np.float32))
        waves += weights[rows] @ values
        covariance += (weights[rows] * values[:, 0]) @ x[rows]
    return np.concatenate([[count], waves, mean, np.sqrt(weights @ x**2), covariance])


def face_areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Twice each triangle's."""
    a, b, c = (vertices[corner, :3] for corner in faces.T)
    return np.linalg.norm(np.cross(b - a, c - a), axis=1)


def copy_links(signatures: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`[links, 2]` between clouds of one signature. `factors` bring their features to one scale."""
    from scipy.spatial import cKDTree

    known = np.flatnonzero(np.isfinite(signatures).all(1))
    if not len(known):
        return np.empty((0, 2), int)
    shape, features = np.split(signatures[known], [1 + _WAVES.shape[1]], axis=1)
    mean, std, covariance = np.split(features * np.tile(factors[known], 3), 3, axis=1)
    pooled = np.sqrt((std**2).mean(0) + mean.var(0)) + 1e-9 * np.abs(mean).max(0) + 1e-300
    # Rounding first makes the many pairs among exact copies one row.
    rows = np.hstack([shape, mean / pooled, covariance / pooled]).round(7)
    rows, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    near = cKDTree(rows).query_pairs(_TOLERANCE, p=np.inf, output_type="ndarray")
    exact = np.column_stack([np.arange(len(known)), first[inverse.ravel()]])
    return known[np.vstack([exact, first[near]])]


def sketch(pos: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The lowest hashes of a scan's points: a sample that keeps the same points of every scan."""
    extent = min(np.ptp(pos, axis=0).max(), 0.1) or 0.1
    step = 10 ** (np.floor(np.log10(extent)) - 3)  # finer than LAS, and coarser than rounding
    hashes = np.zeros(len(pos), np.uint64)
    for column in (*(np.rint(axis / step) for axis in pos.T), *x.T.astype(np.float32)):
        hashes ^= (column + np.float64(0)).astype(np.float64).view(np.uint64)  # no -0.0
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
    lowest = min(2 * _SKETCH, len(hashes))
    return np.unique(np.partition(hashes, lowest - 1)[:lowest])[:_SKETCH]


def overlap_links(sketches: Sequence[np.ndarray]) -> np.ndarray:
    """`[links, 2]` between scans that share points, as buffered tiles of one survey do."""
    hashes = np.concatenate(sketches)
    order = np.argsort(hashes, kind="stable")
    owners = np.repeat(np.arange(len(sketches)), list(map(len, sketches)))[order]
    shared = np.flatnonzero(np.diff(hashes[order]) == 0)
    ends = np.column_stack([owners[shared], owners[shared + 1]])
    pairs, counts = np.unique(ends, axis=0, return_counts=True)

    def compared(a: int, b: int) -> int:
        """Of the smaller scan's points, those that both sketches would have kept."""
        limit = min(sketches[a][-1], sketches[b][-1])
        return min(sketches[scan].searchsorted(limit, "right") for scan in (a, b))

    kept = [n > 2 and n >= _SHARED * compared(*pair) for pair, n in zip(pairs, counts, strict=True)]
    return pairs[np.array(kept, bool)].reshape(-1, 2)


def groups_of(count: int, *links: np.ndarray) -> np.ndarray:
    """A number for each cloud, which linked ones share."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.vstack(links).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1]
