"""Files whose points can be read a part at a time: LAS, LAZ, .npy and binary PLY without faces."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.data.points.readers import las
from zoo.data.points.readers.arrays import from_array, mapped_array
from zoo.data.points.readers.contents import Contents
from zoo.data.points.readers.ply import mapped_vertices


class Stream(NamedTuple):
    points: int
    chunks: Callable[[], Iterator[Contents]]


def stream(path: Path, columns: Sequence[str] | None) -> Stream | None:
    """None for a file that has to be read whole."""
    suffix = path.suffix.lower()
    if suffix in las.LAS_SUFFIXES:
        return Stream(las.las_header(path).point_count, partial(las.las_chunks, path))
    found = _npy(path, columns) if suffix == ".npy" else _ply(path) if suffix == ".ply" else None
    return found if found and found.points > las.CHUNK else None


def _npy(path: Path, columns: Sequence[str] | None) -> Stream | None:
    array = mapped_array(path)
    if array.ndim != (1 if array.dtype.names else 2):
        return None
    count = len(array)

    def chunks() -> Iterator[Contents]:
        for start, stop in _parts(count):  # mapped afresh, since mapped pages count as memory
            yield from_array(path, np.array(mapped_array(path)[start:stop]), columns)

    return Stream(count, chunks)


def _ply(path: Path) -> Stream | None:
    if not (vertices := mapped_vertices(path)):
        return None
    count = len(next(iter(vertices.values())))

    def chunks() -> Iterator[Contents]:
        for start, stop in _parts(count):
            part = {name: np.array(v[start:stop]) for name, v in mapped_vertices(path).items()}
            yield Contents.from_columns(path, part)

    return Stream(count, chunks)


def _parts(count: int) -> list[tuple[int, int]]:
    parts = -(-count // las.CHUNK)
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
