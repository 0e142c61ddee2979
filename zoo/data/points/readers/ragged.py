"""Rows of unequal length, such as polygons, from text or from the binary records of PLY and OFF."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from zoo.errors import DataError

_NUMBER = re.compile(rb"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    """The rows, one after another."""
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def width(self) -> int | None:
        """The length of the rows, if they all have the same."""
        longest = int(self.lengths.max(initial=0))
        return longest if longest * len(self.lengths) == len(self.values) else None

    def padded(self) -> np.ndarray:
        """[rows, longest], with NaN after the end of a row."""
        if self.width is not None:
            return self.values.reshape(len(self.lengths), self.width)
        table = np.full((len(self.lengths), self.lengths.max()), np.nan)
        table[np.arange(table.shape[1]) < self.lengths[:, None]] = self.values
        return table

    def sliced(self, start: int, lengths: np.ndarray) -> Self:
        """Of each row, as many values from `start` on as `lengths` says."""
        return type(self)(self.values[ranges(self.starts + start, lengths)], lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray, step: int = 1) -> np.ndarray:
    """For each start, that many numbers which count up from it by `step`, all in one array."""
    shifts = starts - step * (lengths.cumsum() - lengths)
    return np.repeat(shifts, lengths) + np.arange(0, step * lengths.sum(), step)


def triangulate(path: Path, polygons: Ragged) -> np.ndarray:
    """[triangles, 3]: a fan for each polygon. One of fewer than three corners gives none."""
    corners = whole_numbers(path, polygons.values, "a face's corner")
    if polygons.width == 3:
        return corners.reshape(-1, 3)
    starts, counts = polygons.starts, np.maximum(polygons.lengths - 2, 0)
    second = ranges(starts + 1, counts)
    return np.column_stack([corners[at] for at in (np.repeat(starts, counts), second, second + 1)])


def whole_numbers(path: Path, values: np.ndarray, what: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64, copy=False)
    if values.dtype.kind == "f" and (is_wrong := whole != values).any():
        raise DataError(f"{path} is damaged: {what} is {values[is_wrong][0]}, no whole number")
    return whole


def word_starts(text: bytes) -> np.ndarray:
    """The place of the blank before each word, in a text that starts with a blank."""
    is_blank = np.frombuffer(text, np.uint8) <= ord(" ")
    return np.flatnonzero(is_blank[:-1] > is_blank[1:])


def line_starts(text: bytes) -> np.ndarray:
    """The place of the newline before each line."""
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))


def per_line(words: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """How many words each line has, given where both start."""
    return np.diff(np.searchsorted(words, lines), append=len(words))


def number_lines(path: Path, text: bytes, are_indices: bool = False) -> Ragged:
    """The numbers of a text in which every line, the first too, follows a newline."""
    return Ragged(numbers(path, text, are_indices), per_line(word_starts(text), line_starts(text)))


def numbers(path: Path, text: bytes, are_indices: bool = False) -> np.ndarray:
    """Every word of the text as float64. Indices are parsed as int64, which is faster."""
    kind = np.int64 if are_indices and not text.translate(None, b"0123456789 \n") else np.float64
    try:
        # Before 2.3, NumPy stops at a wrong word with no error. It then misses this last number.
        values = np.fromstring(text + b" 1234567891", kind, sep=" ")
        if len(values) and values[-1] == 1234567891:
            return values[:-1]
    except ValueError:
        pass
    words = (found[0] for found in re.finditer(rb"\S+", text))
    wrong = next((word for word in words if not _NUMBER.fullmatch(word)), b"")
    raise DataError(f"{path} is cut off or damaged: {wrong[:40].decode('latin-1')!r} is no number")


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
