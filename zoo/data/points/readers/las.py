"""LAS and LAZ, through laspy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.base import DataError
from zoo.data.points.readers.contents import Contents, require_all, require_room, require_space
from zoo.data.points.readers.las_checks import checked_chunk_size, require_sound_header
from zoo.data.points.readers.las_units import metres_per_unit

LAS_SUFFIXES = (".las", ".laz")
CHUNK = 1_000_000
_LARGEST_PARALLEL_CHUNK = 2_000_000


def read_las(path: Path) -> Contents:
    # In chunks, so that a compressed file takes memory only for the points that it has.
    header = las_header(path)
    require_space(path, header.point_count * header.point_format.size)
    chunks = [_columns(points) for points in las_records(path)]
    columns = {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in [*chunks[0]]}
    return Contents.from_columns(path, columns)


def las_chunks(path: Path) -> Iterator[Contents]:
    return (Contents.from_columns(path, _columns(points)) for points in las_records(path))


def las_header(path: Path) -> Any:
    with _opened(path) as reader:
        return reader.header


def as_measured(path: Path, contents: Contents) -> Contents:
    """A LAS file's points in metres, with NaN for "no data". Other formats tell neither."""
    if path.suffix.lower() not in LAS_SUFFIXES or path.is_dir():
        return contents
    header = las_header(path)
    return replace(with_gaps(contents, header), pos=contents.pos * metres_per_unit(path, header))


def with_gaps(contents: Contents, header: Any) -> Contents:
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


def las_records(path: Path) -> Iterator[Any]:
    """laspy's records of all the points, a chunk at a time."""
    found = 0
    with _opened(path) as reader:
        for points in reader.chunk_iterator(CHUNK):
            found += len(points)
            yield points
    require_all(path, found, reader.header.point_count)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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


def _columns(points: Any) -> dict[str, np.ndarray]:
    # X, Y and Z are the stored integers; x, y and z have the header's scale and offset.
    stored = points.point_format.dimension_names
    names = [name.lower() if name in ("X", "Y", "Z") else name for name in stored]
    return {name: np.asarray(points[name]) for name in names}
