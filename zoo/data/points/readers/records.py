"""Binary rows of scalars and of lists that start with their length, as PLY and OFF have them."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.data.base import DataError
from zoo.data.points.readers.ragged import Ragged, ranges, whole_numbers


class Property(NamedTuple):
    name: str
    kind: np.dtype
    length: np.dtype | None = None
    """For a list, the type of the number that tells its length."""


Columns = dict[str, np.ndarray | Ragged]


def read_records(
    path: Path, body: np.ndarray, properties: Sequence[Property], count: int, what: str
) -> tuple[Columns, np.ndarray]:
    """The columns of the first `count` rows in the bytes `body`, and the bytes after them."""
    if not count or not properties:
        return {}, body
    try:
        return _equal_rows(path, body, properties, count) or _rows(path, body, properties, count)
    except (struct.error, OverflowError, EOFError) as error:
        raise DataError(
            f"{path} is cut off or damaged: it does not hold the {count:,} {what} that it claims"
        ) from error


def _equal_rows(
    path: Path, body: np.ndarray, properties: Sequence[Property], count: int
) -> tuple[Columns, np.ndarray] | None:
    """Rows whose lists are all as long as the first row's are an array. Others give None."""
    first, size = _list_lengths(path, body, properties, 1)
    if count * size > len(body):
        return None
    rows, lengths = body[: count * size].reshape(count, size), iter(first[0].tolist())
    columns: Columns = {}
    at = 0
    for name, kind, length in properties:
        if length is None:
            columns[name] = rows[:, at : (at := at + kind.itemsize)].view(kind)[:, 0]
            continue
        items = next(lengths)
        if (rows[:, at : (at := at + length.itemsize)].view(length) != items).any():
            return None
        values = rows[:, at : (at := at + items * kind.itemsize)].ravel().view(kind)
        columns[name] = Ragged(values, np.full(count, items))
    return columns, body[count * size :]


def _rows(
    path: Path, body: np.ndarray, properties: Sequence[Property], count: int
) -> tuple[Columns, np.ndarray]:
    table, end = _list_lengths(path, body, properties, count)
    sizes = table @ np.array([p.kind.itemsize for p in properties if p.length is not None])
    sizes += sum((kind if length is None else length).itemsize for _, kind, length in properties)
    at, lengths = sizes.cumsum() - sizes, iter(table.T)
    columns: Columns = {}
    for name, kind, length in properties:
        # A number starts at every byte of this view.
        anywhere = np.ndarray(max(len(body) - kind.itemsize + 1, 0), kind, body, strides=(1,))
        if length is None:
            columns[name] = anywhere[at]
            at += kind.itemsize
        else:
            items = next(lengths)
            columns[name] = Ragged(
                anywhere[ranges(at + length.itemsize, items, kind.itemsize)], items
            )
            at += length.itemsize + items * kind.itemsize
    return columns, body[end:]


def _list_lengths(
    path: Path, body: np.ndarray, properties: Sequence[Property], count: int
) -> tuple[np.ndarray, int]:
    """The lengths [count, lists], and where the rows end.

    Each length tells where the next one lies, so this is the one step that goes row by row.
    """
    steps, skipped = [], 0
    for _, kind, length in properties:
        if length is None:
            skipped += kind.itemsize
        else:
            code = {"i8": "q", "u8": "Q"}.get(length.str[1:], length.char)
            layout = struct.Struct(f"{length.str[0].replace('|', '<')}{skipped}x{code}")
            steps.append((layout.unpack_from, layout.size, kind.itemsize))
            skipped = 0
    found, at, buffer = [], 0, body.data
    for _ in range(count) if steps else ():
        for unpack, size, item_size in steps:
            (items,) = unpack(buffer, at)
            if not items >= 0:
                raise DataError(f"{path} is damaged: a list has the length {items}")
            found.append(items)
            at += size + int(items) * item_size
        at += skipped
    at = at if steps else count * skipped
    if at > len(body):
        raise EOFError
    return whole_numbers(path, np.array(found), "a list's length").reshape(count, len(steps)), at
