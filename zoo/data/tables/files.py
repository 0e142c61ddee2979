"""A table's file: delimited text or a workbook."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.tables.cells import SAMPLE_ROWS, Body, Cells, Row, Sheet, find_name, transpose
from zoo.data.tables.delimited import Delimited, read_utf8
from zoo.data.tables.numbers import Cell
from zoo.errors import DataError

MAX_TEXT_BYTES = 200 * 10**6
MAX_UNPACKED_BYTES = 1000 * 10**6


def read_sheet(path: Path, separator: str | None, encoding: str, sheet: str | None) -> Sheet:
    size = path.stat().st_size
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return Worksheet(_read_workbook(path, sheet))
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".parquet", ".json"):
        raise DataError(f"{path.suffix} files are not read. Save the table as CSV or xlsx.")
    _limit(size, MAX_TEXT_BYTES)
    try:
        text = read_utf8(path, encoding)
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"it is not {encoding} text. "
            "Pass its --data.encoding, such as cp1252 or utf-16, or save it as UTF-8 CSV or xlsx."
        ) from error
    return Delimited(text, separator)


class Worksheet(Sheet):
    def __init__(self, rows: list[Row]) -> None:
        self.head = rows

    def body(self, start: int) -> Body:
        rows = self.head[start:]
        lines, widths = [row.line for row in rows], [len(row.cells) for row in rows]
        return Body(list(map(Cells.of, transpose(rows))), np.array(lines), np.array(widths))


def _read_workbook(path: Path, sheet: str | None) -> list[Row]:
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
