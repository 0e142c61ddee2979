"""Files whose points can be read a part at a time: LAS, LAZ, .npy and binary PLY without faces."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.points.readers import las
from datamodules.points.readers.arrays import from_array, mapped_array
from datamodules.points.readers.contents import Contents, require_room
from datamodules.points.readers.ply import ply_header

PLY_TYPES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2",
    "int": "i4", "uint": "u4", "float": "f4", "double": "f8",
}  # fmt: skip
_PLY_POINTS = re.compile(
    r"ply\nformat binary_(little|big)_endian .*\n(?:obj_info.*\n)*"
    r"element vertex (\d+)\n((?:property \w+ \S+\n)+)"
    r"(?:element \w+ 0\n(?:property.*\n)*)*end_header"
)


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
    header, offset = ply_header(path)
    if not (found := _PLY_POINTS.match(header)):
        return None
    fields, count = re.findall(r"property (\w+) (\S+)", found[3]), int(found[2])
    layout = np.dtype([(name, PLY_TYPES.get(kind, kind)) for kind, name in fields])
    layout = layout.newbyteorder("<" if found[1] == "little" else ">")
    require_room(path, count, layout.itemsize)
    if offset + count * layout.itemsize != path.stat().st_size:
        return None

    def chunks() -> Iterator[Contents]:
        for start, stop in _parts(count):
            rows = np.fromfile(path, layout, stop - start, offset=offset + start * layout.itemsize)
            yield from_array(path, rows, None)

    return Stream(count, chunks)


def _parts(count: int) -> list[tuple[int, int]]:
    parts = -(-count // las.CHUNK)
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
