"""What a text file, a workbook and a DataFrame have in common: named columns of cells."""

import difflib
import itertools
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from zoo.data.tables.numbers import Cell, Decimal, parse
from zoo.errors import DataError

SAMPLE_ROWS = 200
"""So many rows decide on the separator, and on the header."""


class Row(NamedTuple):
    line: int
    cells: list[Cell]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True, eq=False)
class Cells:
    """One column's cells. Those of plain numbers are fetched as text only if that is asked for.

    Any work on text is done once for each distinct cell.
    """

    fetch: Callable[[], np.ndarray] = field(repr=False)
    """Gives the cells as an array of objects, whose text may have spaces around it."""
    head: Sequence[Cell]
    """The first cells."""
    parsed: np.ndarray | None = None
    """Integers or floats, if each cell is a plain number or missing, which gives NaN."""
    decimal: Decimal | None = None
    """The mark that `parsed` assumes. It is None if no cell depends on one."""

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> "Cells":
        array = np.array(cells, dtype=object)
        parsed = array.astype(np.float64) if set(map(type, cells)) == {float} else None
        return cls(lambda: array, cells[:SAMPLE_ROWS], parsed)

    @cached_property
    def _factors(self) -> tuple[np.ndarray, list[Cell]]:
        import pandas as pd

        codes, levels = pd.factorize(self.fetch())
        return codes, list(map(_stripped, levels))

    @property
    def levels(self) -> list[Cell]:
        """The distinct cells in the order of their first rows. Stripping may make some equal."""
        return self._factors[1]

    @cached_property
    def is_plain(self) -> bool:
        """Whether every cell is known to be a finite number."""
        return self.parsed is not None and bool(np.isfinite(self.parsed).all())

    @property
    def is_empty(self) -> bool:
        return not self.is_plain and all(c == "" for c in self.head) and set(self.levels) == {""}

    def __getitem__(self, row: int) -> Cell:
        return _stripped(self.fetch()[row])

    def map(self, function: Callable[[Cell], object], dtype: type = bool) -> np.ndarray:
        """The function's value for each row."""
        return np.array(list(map(function, self.levels)), dtype=dtype)[self._factors[0]]

    def numbers(self, decimal: Decimal) -> np.ndarray:
        """The cells as float64, with NaN for one that is no number under that decimal mark."""
        # "inf" is no number and "1e999" is one, which only their text tells apart.
        is_exact = self.is_plain or (self.parsed is not None and not np.isinf(self.parsed).any())
        if is_exact and self.decimal in (None, decimal):
            return np.asarray(self.parsed, np.float64)
        return self.map(lambda cell: parse(cell, decimal), float)

    def take(self, rows: np.ndarray) -> "Cells":
        """Those of the rows at these rising positions."""
        head = [self.head[row] for row in rows[rows < len(self.head)]]
        parsed = None if self.parsed is None else self.parsed[rows]
        return Cells(cache(lambda: self.fetch()[rows]), head, parsed, self.decimal)


def _stripped(cell: Cell) -> Cell:
    return cell.strip() if isinstance(cell, str) else cell


class Body(NamedTuple):
    """The rows below a header that are not empty. Short ones are filled with empty cells."""

    columns: list[Cells]
    lines: np.ndarray
    """Where each row starts in the file, from 1."""
    widths: np.ndarray
    """How many cells each row has there."""


class Sheet(ABC):
    """A file's table, whose layout is found from its first rows before the others are read."""

    head: list[Row]
    """The first 2 `SAMPLE_ROWS` rows that are not empty, or more."""
    separator: str | None = None

    @abstractmethod
    def body(self, start: int) -> Body:
        """The rows from `head[start]` to the file's end."""


def transpose(rows: Sequence[Row], width: int = 0) -> list[Sequence[Cell]]:
    """The rows' columns, of which there are at least `width`."""
    columns: list = list(itertools.zip_longest(*(row.cells for row in rows), fillvalue=""))
    return columns + [("",) * len(rows)] * (width - len(columns))


def plain(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name)).casefold()


def find_name(name: str, known: Sequence[str], kind: str) -> int:
    """The position of a name, forgiving case and spaces where that leaves no doubt."""
    if name in known:
        return known.index(name)
    plains = list(map(plain, known))
    if plains.count(plain(name)) == 1:
        return plains.index(plain(name))
    if nearest := difflib.get_close_matches(plain(name), plains, n=1):
        mend = f"Did you mean {known[plains.index(nearest[0])]!r}?"
    else:
        mend = f"Choose from: {', '.join(known[:30])}{', ...' if known[30:] else '.'}"
    raise DataError(f"there is no {kind} {name!r}. {mend}")
