"""The reader of delimited text, for tables and for point clouds.

The first rows tell the layout, and pandas parses the rest. It is given only rows of equal width:
it would fill short rows and cut some long ones without a word, and it keeps no line numbers.
"""

import csv
import io
import itertools
import re
import statistics
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.data.tables.cells import SAMPLE_ROWS, Body, Cells, Row, Sheet, transpose
from zoo.data.tables.decimals import likely_decimal
from zoo.data.tables.numbers import Decimal, is_missing, is_number
from zoo.errors import DataError
from zoo.runtime.memory import require_memory

if TYPE_CHECKING:
    import pandas as pd

SEPARATORS = "\t;|,"
"""In the order in which they win a tie. Commas come last, since they may be decimal marks."""
BYTES_PER_CELL, BYTES_PER_STRING = 40, 70
"""The peak of reading and splitting a table, and what a cell adds once it is fetched as text."""
_MAX_FILLED_CELLS = 10**7


def check_separator(separator: str | None) -> str | None:
    separator = "\t" if separator == r"\t" else separator
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise DataError(f"separator must be one character, such as ';', not {separator!r}")
    return separator


def read_utf8(path: Path, encoding: str = "utf-8", errors: str = "strict") -> bytes:
    """The file as UTF-8 with plain line ends, of which one ends it."""
    text = path.read_text(encoding, errors).lstrip("\ufeff")
    if "\0" in text:  # pandas would end a cell there
        raise UnicodeError("text has no NUL")
    return text.encode() + b"\n" * (not text.endswith("\n"))


def split(text: bytes, separator: str, strict: bool = True, first: int = 1) -> Iterator[Row]:
    """The rows that are not empty, from the line `first` on."""
    lines = map(bytes.decode, _from_line(text, first))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first
    try:
        for fields in reader:
            cells: list[Any] = list(map(str.strip, fields))
            if any(cells):
                yield Row(line, cells)
            line = first + reader.line_num
    except csv.Error as error:
        raise DataError(f"line {line} is not valid CSV: {error}. Check its quotes.") from error


def find_separator(text: bytes, among: Sequence[str] = SEPARATORS + " ", first: int = 1) -> str:
    """The one that splits the rows most evenly, from the line `first` on.

    Spaces count only between numbers, and only if no other separator splits the rows.
    """

    def evenness(separator: str) -> tuple[bool, bool, int, int]:
        try:
            rows = list(itertools.islice(split(text, separator, False, first), SAMPLE_ROWS))
        except DataError:  # Under a wrong separator, a wide row is one overlong cell.
            rows = []
        widths = [len(row.cells) for row in rows]
        usual = max(statistics.multimode(widths), default=1)
        if usual == 1 or (separator == " " and not any(map(_has_numbers, rows))):
            return False, False, 0, 0
        below = widths[widths.index(usual) :]  # the titles
        return True, separator != " ", below.count(usual) - len(below), len(below)

    return max(among, key=evenness) if len(among) > 1 else among[0]


def _has_numbers(row: Row) -> bool:
    return len(list(itertools.islice(filter(is_number, row.cells), 2))) == 2


class Delimited(Sheet):
    """UTF-8 text, as `read_utf8` gives it."""

    separator: str

    def __init__(self, text: bytes, separator: str | None = None) -> None:
        first = 1
        if hint := re.match(rb'"?sep=(.[\x80-\xbf]*)"?\n', text):  # Excel's way to state it
            first, separator = 2, separator or check_separator(hint[1].decode())
        self.text, self.separator = text, separator or find_separator(text, first=first)
        rows = split(text, self.separator, first=first)
        self.head = list(itertools.islice(rows, 2 * SAMPLE_ROWS))

    def body(self, start: int) -> Body:
        if not (head := self.head[start : start + SAMPLE_ROWS]):
            return Body([], np.zeros(0, int), np.zeros(0, int))
        first, width = head[0].line, len(head[0].cells)
        text, separator = self.text, self.separator
        if count := _count_even_rows(text, separator, first, width):
            lines = np.arange(first, first + count)
        elif b"\n\n" in text:
            (text, lines), first = _without_empty_lines(text, first), 1
            count = _count_even_rows(text, separator, first, width)
        if count:
            lines, widths = lines[:count], np.broadcast_to(width, count)
        else:
            text, lines, widths = _evened(split(self.text, separator, first=head[0].line))
            separator, first, width = "\t", 1, int(widths.max())
        _require_memory(len(lines), width, BYTES_PER_CELL)
        parser = _Parser(text, separator, first, len(lines), transpose(head, width))
        return Body(parser.columns(), lines, widths)


class _Parser:
    """Has pandas parse rows of equal width: as numbers where it can, and as text on demand."""

    def __init__(
        self, text: bytes, separator: str, first: int, count: int, heads: list[Sequence]
    ) -> None:
        self.text, self.separator, self.first, self.count = text, separator, first, count
        self.heads = heads
        self.texts: dict[int, np.ndarray] = {}
        self.kinds: list[str] = []

    def columns(self) -> list[Cells]:
        decimal = likely_decimal(self.heads)
        has_text = [not (is_number(head[0]) or is_missing(head[0])) for head in self.heads]
        dtype = dict.fromkeys(np.flatnonzero(has_text).tolist(), object)
        columns = []
        for at, (_, series) in enumerate(self._read(decimal=decimal, dtype=dtype).items()):
            values = series.to_numpy()
            kind = values.dtype.kind
            parsed = values if kind in "iuf" else None
            mark: Decimal | None = decimal if kind == "f" else None
            columns.append(Cells(partial(self.fetch, at), self.heads[at], parsed, mark))
            self.kinds.append(kind if columns[-1].is_plain else "O")
            if has_text[at] and _is_all_text(values):
                self.texts[at] = values
        return columns

    def fetch(self, at: int) -> np.ndarray:
        """A column's text. One pass gets that of all columns of its kind, which tend to follow."""
        if at not in self.texts:
            alike = [other for other, kind in enumerate(self.kinds) if kind == self.kinds[at]]
            wanted = [other for other in alike if other not in self.texts]
            _require_memory(self.count, len(wanted), BYTES_PER_STRING)
            frame = self._read(usecols=wanted, dtype=object, na_filter=False)
            self.texts |= {other: frame[other].to_numpy() for other in wanted}
        return self.texts[at]

    def _read(self, **options: object) -> "pd.DataFrame":
        import pandas as pd

        if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):
            options["float_precision"] = "round_trip"  # which is the default since
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # such a column is text
                return pd.read_csv(
                    _from_line(self.text, self.first),
                    sep=self.separator,
                    header=None,
                    nrows=self.count,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    **options,
                )
        except (ValueError, OverflowError) as error:
            raise DataError(f"it is not valid CSV: {str(error).strip()}") from error


def _is_all_text(values: np.ndarray) -> bool:
    """Whether pandas has turned no cell, such as NA, into NaN."""
    from pandas.api.types import infer_dtype

    return infer_dtype(values, skipna=False) == "string"


def _from_line(text: bytes, line: int) -> io.BytesIO:
    stream = io.BytesIO(text)
    for _ in range(line - 1):
        stream.readline()
    return stream


def _without_empty_lines(text: bytes, first: int) -> tuple[bytes, np.ndarray]:
    """The other lines from `first` on, and their numbers."""
    chars = np.frombuffer(text, np.uint8, offset=_from_line(text, first).tell())
    ends = np.flatnonzero(chars == ord("\n"))
    is_empty = np.diff(ends, prepend=-1) == 1
    return np.delete(chars, ends[is_empty]).tobytes(), np.flatnonzero(~is_empty) + first


def _count_even_rows(text: bytes, separator: str, first: int, width: int) -> int:
    """The number of lines from `first` on, if each is a row of that width, and otherwise 0.

    Empty rows may follow them.
    """
    if not separator.isascii():
        return 0
    mark, start = separator.encode(), _from_line(text, first).tell()
    blank = bytes({*range(33), *range(127, 256), *mark, *b'"'} - {*b"\n"})
    end = len(text)
    if empty := re.compile(b"\n[%b]*+\n" % re.escape(blank)).search(text, start):
        end = empty.start() + 1
        if text[end:].translate(None, b" \t\n" + mark):
            return 0
    marks = text.translate(None, bytes({*range(256)} - {*mark, *b'"\n'}))
    marks = marks[_from_line(marks, first).tell() :]
    if b'"' in marks:
        if _has_stray_quote(text, mark, start):
            return 0
        marks = re.sub(rb'"[^"\n]*"', b"", marks.replace(b'""', b""))
    count = marks.count(b"\n") - text.count(b"\n", end)
    is_even = count * width <= len(marks) and marks.startswith((mark * (width - 1) + b"\n") * count)
    return count if is_even else 0


def _has_stray_quote(text: bytes, mark: bytes, start: int) -> bool:
    """Whether some quote neither opens a cell, nor closes one, nor is doubled within one."""
    chars = np.frombuffer(text, np.uint8, offset=start)  # the last is a line end
    quotes = np.flatnonzero(chars == ord('"'))
    is_edge = np.isin(np.arange(256), [*mark, *b'"\n'])
    return not (is_edge[chars[quotes[::2] - 1]].all() and is_edge[chars[quotes[1::2] + 1]].all())


def _evened(rows: Iterator[Row]) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The rows between tabs and filled to one width, and the line and the width that each had."""
    written: list[str] = []
    writer = csv.writer(SimpleNamespace(write=written.append), delimiter="\t", lineterminator="\n")
    lines, widths = [], []
    for line, cells in rows:
        writer.writerow(cells)
        lines.append(line)
        widths.append(len(cells))
    width = max(widths)
    if width * len(widths) > max(_MAX_FILLED_CELLS, 10 * sum(widths)):
        raise DataError(
            f"line {lines[widths.index(width)]} has {width:,} cells, far more than the others. "
            "Check its separators and its end."
        )
    for at in np.flatnonzero(np.array(widths) < width).tolist():
        written[at] = written[at][:-1] + "\t" * (width - widths[at]) + "\n"
    return "".join(written).encode(), np.array(lines), np.array(widths)


def _require_memory(rows: int, width: int, bytes_each: int) -> None:
    what, remedy = f"reading its {rows:,} rows of {width:,} cells", "Keep fewer rows or columns."
    require_memory(bytes_each * rows * width, "cpu", what, remedy, DataError)
