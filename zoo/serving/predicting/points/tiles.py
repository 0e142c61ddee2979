"""A scan of any size, sorted into tiles in a scratch file, and each tile with its surroundings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np

from zoo.data.points.tiling import tile
from zoo.serving.predicting.points.reading import POS, Scan

BLOCK = 2**22
"""About so many points are sorted in memory at once."""


class _Rows:
    """A float64 matrix in a file. It is read, not mapped: mapped pages count as memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.edges = file, [0]

    def append(self, rows: np.ndarray) -> None:
        self.width = rows.shape[1]
        self.put(self.edges[-1], rows)
        self.edges.append(self.edges[-1] + len(rows))

    def put(self, start: int, rows: np.ndarray) -> None:
        self.file.seek(start * self.width * 8)
        self.file.write(np.ascontiguousarray(rows).data)

    def get(self, start: int, stop: int) -> np.ndarray:
        self.file.seek(start * self.width * 8)
        return np.frombuffer(self.file.read((stop - start) * self.width * 8)).reshape(
            -1, self.width
        )


class Tiles:
    """Each point is in exactly one. Up to `BLOCK` points, they are those of `LabelledScans`."""

    def __init__(self, store: _Rows, blocks: Iterable[np.ndarray], size: int) -> None:
        self.store, boxes = store, []
        for block in blocks:
            for members in tile(block[:, POS], size):
                store.append(rows := block[members])
                boxes.append([(axis.min(), axis.max()) for axis in rows.T[POS]])
        self.lows, self.highs = np.moveaxis(np.array(boxes), 2, 0)

    def __len__(self) -> int:
        return len(self.lows)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.store.get(*self.store.edges[index : index + 2])

    def typical(self) -> np.ndarray:
        return self[np.linalg.norm(self.highs - self.lows, axis=1).argsort()[len(self) // 2]]

    def around(self, index: int, count: int, radius: float = np.inf) -> np.ndarray:
        """The `count` points of other tiles that are nearest to this one's box, within `radius`."""
        low, high = self.lows[index], self.highs[index]
        gaps = _squared_gaps(self.lows, self.highs, low, high)
        found, distances, reach = self.store.get(0, 0), np.empty(0), radius**2 if count else 0
        for other in gaps.argsort():
            if gaps[other] >= reach:
                break
            if other != index:
                rows = self[other]
                own = _squared_gaps(rows[:, POS], rows[:, POS], low, high)
                found = np.concatenate([found, rows[own < reach]])
                distances = np.concatenate([distances, own[own < reach]])
                if len(found) >= count:
                    nearest = np.argpartition(distances, count - 1)[:count]
                    found, distances = found[nearest], distances[nearest]
                    reach = distances.max()
        return found


@contextmanager
def tiled(
    scan: Scan, size: int, folder: Path | None, advance: Callable[[int], object]
) -> Iterator[Tiles]:
    """The scratch files are in `folder`, and have no name: they go when the process does."""
    scratch = partial(SpooledTemporaryFile, 2**26, dir=str(folder) if folder else None)
    with scratch() as file:
        with scratch() as unsorted_file:
            unsorted = _Rows(unsorted_file)
            for rows in scan.rows():
                unsorted.append(rows)
                advance(len(rows))
            count = -(-unsorted.edges[-1] // max(BLOCK, size))
            tiles = Tiles(_Rows(file), _blocks(unsorted, scan.sample[:, POS], count), size)
        yield tiles


def _blocks(store: _Rows, sample: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The points of each of `count` boxes. Each part of the store is first sorted by box."""
    edges = []
    for start, stop in pairwise(store.edges):
        rows = store.get(start, stop)
        members = _split(rows[:, POS], np.arange(len(rows)), sample, count)
        store.put(start, rows[np.concatenate(members)])
        edges.append(start + np.cumsum([0, *map(len, members)]))
    for box in range(count):
        block = np.concatenate([store.get(*part[box : box + 2]) for part in edges])
        if len(block):
            yield block


def _split(
    pos: np.ndarray, members: np.ndarray, sample: np.ndarray, count: int
) -> list[np.ndarray]:
    """The members in each of `count` boxes, which hold equal shares of the sample."""
    if count == 1:
        return [members]
    half, axis = count // 2, np.ptp(sample, axis=0).argmax()
    middle = len(sample) * half // count
    sample = sample[np.argpartition(sample[:, axis], middle)]
    is_low = pos[members, axis] < sample[middle, axis]
    return [
        *_split(pos, members[is_low], sample[: middle + 1], half),
        *_split(pos, members[~is_low], sample[middle:], count - half),
    ]


def _squared_gaps(
    lows: np.ndarray, highs: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Between each of many boxes and one."""
    squares = np.zeros(len(lows))
    for axis in range(3):
        squares += np.maximum(lows[:, axis] - high[axis], low[axis] - highs[:, axis]).clip(0) ** 2
    return squares
