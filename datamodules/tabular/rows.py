"""From a text file or a workbook to rows of cells."""

import csv
import difflib
import io
import itertools
import re
import statistics
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.base import DataError

Cell = str | float
"""Stripped text, or a number that a workbook stores as one."""

SEPARATORS = "\t;|,"
MAX_TEXT_BYTES = 200 * 10**6
MAX_UNPACKED_BYTES = 1000 * 10**6
SAMPLE_ROWS = 200
"""The rows that decide on the separator and the header."""


class Row(NamedTuple):
    line: int
    cells: list[Cell]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def read_rows(
    path: Path, separator: str | None, encoding: str, sheet: str | None
) -> tuple[list[Row], str | None]:
    """The rows that are not empty, and a text file's separator."""
    path.stat()
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return read_workbook(path, sheet), None
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".parquet", ".json"):
        raise DataError(f"{path.suffix} files are not read. Save the table as CSV or xlsx.")
    return read_text(path, separator, encoding)


def check_separator(separator: str | None) -> str | None:
    separator = "\t" if separator == r"\t" else separator
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise DataError(f"separator must be one character, such as ';', not {separator!r}")
    return separator


def read_text(path: Path, separator: str | None, encoding: str) -> tuple[list[Row], str]:
    """The rows that are not empty, and the separator."""
    _limit(path.stat().st_size, MAX_TEXT_BYTES)
    mend = "Pass its --data.encoding, such as cp1252 or utf-16, or save it as UTF-8 CSV or xlsx."
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DataError(f"it is not {encoding} text. {mend}") from error
    if "\0" in text:
        raise DataError(f"it is not {encoding} text. {mend}")
    if hint := re.match(r'"?sep=(.)"?(?=\n)', text):  # Excel's way to state the separator
        text, separator = text[hint.end() :], separator or hint[1]
    separator = separator or _find_separator(text)
    return list(_split(text, separator, strict=True)), separator


def _split(text: str, separator: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for fields in reader:
            cells: list[Any] = list(map(str.strip, fields))
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"line {line} is not valid CSV: {error}. Check its quotes.") from error


def _find_separator(text: str) -> str:
    """The one that splits the rows most evenly. Commas lose a tie: they may be decimal marks."""

    def evenness(separator: str) -> tuple[bool, int, int]:
        rows = itertools.islice(_split(text[: 10**6], separator, strict=False), SAMPLE_ROWS)
        try:
            widths = [len(row.cells) for row in rows]
        except DataError:  # Under a wrong separator, a wide row is one overlong cell.
            return False, 0, 0
        usual = max(statistics.multimode(widths), default=1)
        if usual == 1:
            return False, 0, 0
        below_title = widths[widths.index(usual) :]
        return True, below_title.count(usual) - len(below_title), len(below_title)

    return max(SEPARATORS, key=evenness)


def read_workbook(path: Path, sheet: str | None) -> list[Row]:
    """The rows that are not empty, of the named sheet or else of the only one with a table."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _limit(sum(entry.file_size for entry in archive.infolist()), MAX_UNPACKED_BYTES)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which we do not read
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return list(_sheet_rows(_find_sheet(book.worksheets, sheet)))
    except (DataError, PermissionError):
        raise
    except Exception as error:  # openpyxl lets the errors of zipfile and of the XML parser through.
        raise DataError(
            "it is cut off, locked by a password or not a workbook. Save it again as xlsx."
        ) from error


def _find_sheet(sheets: list, name: str | None) -> Any:
    if name is not None:
        return sheets[find_name(name, [sheet.title for sheet in sheets], "sheet")]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    tables = [
        sheet
        for sheet in visible
        if sum(row.filled > 1 for row in itertools.islice(_sheet_rows(sheet), SAMPLE_ROWS)) > 1
    ]
    if len(tables) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in tables)
        raise DataError(f"the sheets {titles} each hold a table. Choose one with --data.sheet.")
    return (tables or sheets)[0]


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        row = Row(line, list(map(_cell, values)))
        if row.filled:
            yield row


def _cell(value: Any) -> Cell:
    if type(value) in (int, float):
        return float(value)
    return "" if value is None else str(value).strip()


def _limit(size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"it holds {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f} MB. "
            "Keep fewer rows, or load it yourself and use datamodules.Tensors."
        )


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
