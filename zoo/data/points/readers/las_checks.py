"""Checks of the sizes in a LAS or LAZ file, which laspy and lazrs allocate without a look.

A failed allocation in Rust ends the process, so these come before either library reads on.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from zoo.data.base import DataError

_SHORTEST_HEADER, _VLR_HEADER, _EVLR_HEADER = 227, 54, 60
_UNCHUNKED = 1
"""The compressor of LASzip 1, whose points are one stream."""
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
"""In point formats 6 to 10, the layers of each item: point, RGB, RGB with NIR, wave packet."""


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


def checked_chunk_size(path: Path, header: Any) -> float:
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


def _chunk_table(path: Path, file: BinaryIO, start: int, vlr: Any) -> list[tuple[int, int]]:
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
