"""PCL's PCD: ascii, binary and binary_compressed."""

import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from zoo.data.points.readers.contents import (
    Contents,
    require_all,
    require_distinct,
    require_end,
    require_room,
    require_space,
)
from zoo.errors import DataError

_PADDING = "_"
_TYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_BEST_LZF_RATIO = 88  # three bytes repeat at most 264
_CHANNELS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}

Fields = list[tuple[str, str, int]]
"""The name, the type and the count of each field."""


def read_pcd(path: Path) -> Contents:
    with path.open("rb") as file:
        fields, points, encoding = _header(path, file)
        if encoding not in _READERS:
            raise DataError(f"{path} has DATA {encoding!r}, not ascii, binary or binary_compressed")
        columns = _READERS[encoding](path, file.read(), fields, points)
    columns = {
        name: values[:, 0] if values.shape[1] == 1 else values
        for name, values in columns.items()
        if name != _PADDING
    }
    for name, values in list(columns.items()):
        if name.lower() in ("rgb", "rgba") and values.ndim == 1 and values.itemsize == 4:
            columns[name] = packed = np.ascontiguousarray(values).view(np.uint32)
            for colour, shift in list(_CHANNELS.items())[: len(name)]:
                columns.setdefault(colour, (packed >> shift).astype(np.uint8))
    return Contents.from_columns(path, columns)


def _header(path: Path, file: BinaryIO) -> tuple[Fields, int, str]:
    """Only the fields' names are needed: a field is one float32 unless the header says more."""
    entries: dict[str, list[str]] = {}
    while "data" not in entries:
        if not (line := file.readline(2**16)) or file.tell() > 2**20:
            raise DataError(f"{path} is cut off, or no PCD file: it has no whole header")
        key, *words = line.decode("utf-8-sig", "replace").split() or [""]
        entries[key.lower()] = words
    names = entries.get("fields", entries.get("columns", []))
    kinds, sizes, counts = (
        entries.get(key, [default] * len(names))
        for key, default in (("type", "F"), ("size", "4"), ("count", "1"))
    )
    if not len(names) == len(kinds) == len(sizes) == len(counts) > 0:
        raise DataError(f"{path} is damaged: its FIELDS, SIZE, TYPE and COUNT do not match")
    fields = []
    for name, kind, size, count in zip(names, kinds, sizes, counts, strict=True):
        if (code := kind.lower() + size) not in _TYPES or not count.isdecimal():
            raise DataError(
                f"{path} is damaged: {name} has TYPE {kind}, SIZE {size}, COUNT {count}"
            )
        if name.lower() in ("x", "y", "z") and int(count) != 1:
            raise DataError(f"{path} has COUNT {count} for {name}, where a point needs one number")
        if int(count):
            fields.append((name, f"<{code}", int(count)))
    require_distinct(path, [name for name, _, _ in _unpadded(fields)])
    shape = entries.get("points") or entries.get("width", ["0"]) + entries.get("height", [])
    if not (points := math.prod(map(int, shape))) or not _unpadded(fields):
        raise DataError(f"{path} has no points")
    require_room(path, points, _row_size(_unpadded(fields)) / _BEST_LZF_RATIO)
    return fields, points, " ".join(entries["data"]).lower()


def _text(path: Path, body: bytes, fields: Fields, points: int) -> dict[str, np.ndarray]:
    lines = body.strip(b" \t\r\n\0").splitlines()
    words = len(lines[0].split()) if lines else 0
    if words != sum(count for _, _, count in fields):
        fields = _unpadded(fields)
    require_all(path, words, sum(count for _, _, count in fields), "numbers a point")
    # Text can hold map coordinates to more digits than the float32 that it declares.
    kinds = [
        ("", "f8" if name.lower() in ("x", "y", "z", _PADDING) else kind, (count,))
        for name, kind, count in fields
    ]
    require_room(path, sum(map(bool, lines)), words)  # NumPy allocates a row for each line
    rows = np.loadtxt(lines, kinds, ndmin=1, encoding="latin-1")
    require_all(path, len(rows), points)
    return {name: rows[f"f{at}"] for at, (name, _, _) in enumerate(fields)}


def _binary(path: Path, body: bytes, fields: Fields, points: int) -> dict[str, np.ndarray]:
    size = _row_size(fields)
    require_all(path, min(len(body) // size, points), points)
    require_end(path, body[points * size :], padding=b"\0")  # PCL fills up a page of memory
    rows = np.frombuffer(body, [("", kind, (count,)) for _, kind, count in fields], points)
    return {name: rows[f"f{at}"] for at, (name, _, _) in enumerate(fields)}


def _compressed(path: Path, body: bytes, fields: Fields, points: int) -> dict[str, np.ndarray]:
    """After their two sizes come the fields, one after another, compressed by LZF."""
    import lzf

    packed, size = struct.unpack_from("<II", body)
    if size != points * _row_size(fields):
        fields = _unpadded(fields)
    require_all(path, size, points * _row_size(fields), "bytes of points")
    require_all(path, min(len(body) - 8, packed), packed, "compressed bytes")
    require_space(path, size)
    plain = lzf.decompress(body[8 : 8 + packed], size) or b""
    require_all(path, len(plain), size, "bytes of points")
    columns, at = {}, 0
    for name, kind, count in fields:
        columns[name] = np.frombuffer(plain, kind, points * count, at).reshape(points, count)
        at += columns[name].nbytes
    return columns


def _unpadded(fields: Fields) -> Fields:
    """Writers of text and of compressed data differ in whether they store the padding."""
    return [field for field in fields if field[0] != _PADDING]


def _row_size(fields: Fields) -> int:
    return sum(np.dtype(kind).itemsize * count for _, kind, count in fields)


_READERS = {
    "ascii": _text,
    "binary": _binary,
    "binary_compressed": _compressed,
    "binaryscompressed": _compressed,  # as pypcd spells it
}
