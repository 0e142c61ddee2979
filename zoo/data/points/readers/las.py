"""LAS and LAZ, through laspy, with checks of the sizes that it and lazrs allocate unchecked.

A failed allocation in Rust ends the process, so the checks come before either library reads on.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from zoo.data.points.readers.contents import Contents, require_all, require_room, require_space
from zoo.data.points.readers.las_units import metres_per_unit
from zoo.errors import DataError

if TYPE_CHECKING:
    import laspy
    import lazrs

LAS_SUFFIXES = (".las", ".laz")
CHUNK = 1_000_000
_LARGEST_PARALLEL_CHUNK = 2_000_000


_SHORTEST_HEADER, _VLR_HEADER, _EVLR_HEADER = 227, 54, 60
_UNCHUNKED = 1
"""The compressor of LASzip 1, whose points are one stream."""
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
"""In point formats 6 to 10, the layers of each item: point, RGB, RGB with NIR, wave packet."""


def read_las(path: Path) -> Contents:
    # In chunks, so that a compressed file takes memory only for the points that it has.
    header = las_header(path)
    require_space(path, header.point_count * header.point_format.size)
    chunks = [_columns(points) for points in las_records(path)]
    columns = {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in [*chunks[0]]}
    return Contents.from_columns(path, columns)


def las_chunks(path: Path) -> Iterator[Contents]:
    return (Contents.from_columns(path, _columns(points)) for points in las_records(path))


def las_header(path: Path) -> "laspy.LasHeader":
    with _opened(path) as reader:
        return reader.header


def as_measured(path: Path, contents: Contents) -> Contents:
    """A LAS file's points in metres, with NaN for "no data". Other formats tell neither."""
    if path.suffix.lower() not in LAS_SUFFIXES or path.is_dir():
        return contents
    header = las_header(path)
    return replace(with_gaps(contents, header), pos=contents.pos * metres_per_unit(path, header))


def with_gaps(contents: Contents, header: "laspy.LasHeader") -> Contents:
    """With NaN where an extra dimension holds the value that the header sets for "no data"."""
    attributes = dict(contents.attributes)
    for record in header.vlrs.get("ExtraBytesVlr"):
        for extra in record.extra_bytes_structs:
            name = extra.format_name()
            if extra.data_type and extra.no_data is not None and name in attributes:
                mark = extra.no_data if extra.scale is None else extra.no_data * extra.scale
                mark = mark if extra.offset is None else mark + extra.offset
                if (is_gap := attributes[name] == mark).any():
                    attributes[name] = np.where(is_gap, np.nan, attributes[name])
    return replace(contents, attributes=attributes)


def las_records(path: Path) -> Iterator["laspy.ScaleAwarePointRecord"]:
    """laspy's records of all the points, a chunk at a time."""
    found = 0
    with _opened(path) as reader:
        for points in reader.chunk_iterator(CHUNK):
            found += len(points)
            yield points
    require_all(path, found, reader.header.point_count)


@contextmanager
def _opened(path: Path) -> Iterator["laspy.LasReader"]:
    import laspy

    require_sound_header(path)
    try:
        with laspy.open(path) as reader:
            header = reader.header
            least = 0 if header.are_points_compressed else header.point_format.size
            require_room(path, header.point_count, least)
            if not header.point_count:
                raise DataError(f"{path} has no points")
            if header.are_points_compressed:
                # The parallel decompressor allocates a whole chunk, however few points it holds.
                is_small = checked_chunk_size(path, header) <= _LARGEST_PARALLEL_CHUNK
                backends = laspy.LazBackend
                reader.laz_backend = backends.LazrsParallel if is_small else backends.Lazrs
            yield reader
    except laspy.LaspyException as error:
        raise DataError(f"{path} is cut off, or no LAS file: {error}") from error
    except BaseException as error:
        # No check sees damage inside a chunk. Rust's panic is no Exception, and cannot be imported.
        if type(error).__name__ not in ("LazrsError", "PanicException"):
            raise
        raise DataError(f"{path} is cut off or damaged: cannot decompress it ({error})") from error


def _columns(points: "laspy.ScaleAwarePointRecord") -> dict[str, np.ndarray]:
    # X, Y and Z are the stored integers; x, y and z have the header's scale and offset.
    stored = points.point_format.dimension_names
    names = [name.lower() if name in ("X", "Y", "Z") else name for name in stored]
    return {name: np.asarray(points[name]) for name in names}


def require_sound_header(path: Path) -> None:
    """The records before and after the points must fit in the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size < _SHORTEST_HEADER or file.read(4) != b"LASF":
            raise DataError(f"{path} is cut off, or no LAS file: it has no whole header")
        start, points_at, records = _unpack(path, file, 94, "<HII")
        if not max(start, _SHORTEST_HEADER) + records * _VLR_HEADER <= points_at <= size:
            raise _damaged(
                path, f"{records:,} records and points from byte {points_at:,} on do not fit"
            )
        (minor,) = _unpack(path, file, 25, "B")
        at, extended = _unpack(path, file, 235, "<QI") if minor >= 4 else (0, 0)
        for _ in range(extended):
            at += _EVLR_HEADER + (_unpack(path, file, at + 20, "<Q")[0] if at < size else 0)
            if at > size:
                raise _damaged(path, "its extended records do not fit")


def checked_chunk_size(path: Path, header: "laspy.LasHeader") -> float:
    """The most points that a chunk of a LAZ file claims, once its chunks are found to add up."""
    import lazrs

    if not (records := header.vlrs.get("LasZipVlr")):
        raise _damaged(path, "it does not say how its points are compressed")
    stored, form = records[0].record_data, header.point_format
    vlr, items = lazrs.LazVlr(stored), _items(stored)
    if items != _items(
        lazrs.LazVlr.new_for_compression(form.id, form.num_extra_bytes).record_data()
    ):
        raise _damaged(path, f"its compressed fields are not those of point format {form.id}")
    if stored[0] == _UNCHUNKED:
        if form.id >= 6:
            raise _damaged(path, f"it has no chunks, which point format {form.id} needs")
        return math.inf

    start = header.offset_to_point_data + 8
    with path.open("rb") as file:
        table = _chunk_table(path, file, start, vlr)
        counts = [count for count, _ in table]
        if not vlr.uses_variable_size_chunks() and counts:  # the last one holds what is left
            counts[-1] = min(counts[-1], header.point_count - sum(counts[:-1]))
        if sum(counts) != header.point_count or min(counts) < 0:
            raise _damaged(
                path, f"its header claims {header.point_count:,} points, and its chunks do not"
            )
        layers = sum(_LAYERS.get(kind, size) for kind, size in items)  # one for each extra byte
        layout = f"<{form.size}xI{layers}I"  # the first point, the count, the layers' sizes
        for count, (_, length) in zip(counts, table, strict=True):
            if form.id >= 6 and count:
                claimed, *sizes = _unpack(path, file, start, layout)
                if claimed != count or struct.calcsize(layout) + sum(sizes) != length:
                    raise _damaged(
                        path, f"the chunk at byte {start:,} differs from the chunk table"
                    )
            start += length
    return max(count for count, _ in table)


def _chunk_table(
    path: Path, file: BinaryIO, start: int, vlr: "lazrs.LazVlr"
) -> list[tuple[int, int]]:
    """The points and the bytes of each chunk. The first one begins at `start`."""
    import lazrs

    size = path.stat().st_size
    (at,) = _unpack(path, file, start - 8, "<q")
    if at <= start - 8:  # a writer that could not go back has put the place at the end
        (at,) = _unpack(path, file, size - 8, "<q")
    if not start <= at <= size - 8:
        raise _damaged(path, "its chunk table is missing")
    _, chunks = _unpack(path, file, at, "<II")
    if chunks > at - start:
        raise _damaged(path, f"its chunk table claims {chunks:,} chunks in {at - start:,} bytes")
    file.seek(start - 8)
    table = lazrs.read_chunk_table(file, vlr)
    if sum(length for _, length in table) > at - start:
        raise _damaged(path, "its chunks are longer than its points' data")
    return table


def _items(record: bytes) -> list[tuple[int, int]]:
    """The type and the size of each part of a compressed point."""
    (count,) = struct.unpack_from("<H", record, 32)
    return list(struct.iter_unpack("<HH2x", record[34 : 34 + 6 * count]))


def _unpack(path: Path, file: BinaryIO, at: int, layout: str) -> tuple[int, ...]:
    file.seek(at)
    if len(data := file.read(struct.calcsize(layout))) < struct.calcsize(layout):
        raise _damaged(path, "it ends too soon")
    return struct.unpack(layout, data)


def _damaged(path: Path, reason: str) -> DataError:
    return DataError(f"{path} is cut off or damaged: {reason}")
