"""From rows of cells to named columns: which row is the header, and which are titles."""

import itertools
import json
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import yaml

from zoo.data.tables.cells import SAMPLE_ROWS, Body, Cells, Row, Sheet, transpose
from zoo.data.tables.numbers import Cell, as_text, is_missing, is_number, parse
from zoo.errors import DataError

TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|(sum|mean|average):?", re.I)


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: Cells
    lines: np.ndarray
    heading: str | None
    """Its cell of the header, which may be empty. None in a file that has no header."""
    dropped: int = 0
    """How many of the file's rows it goes without."""

    def __len__(self) -> int:
        return len(self.lines)

    def first(self, wanted: Callable[[Cell], object]) -> str:
        """The start of a message that points at the first such cell."""
        row = int(self.cells.map(lambda cell: bool(wanted(cell))).argmax())
        content = (
            "is empty" if self.cells[row] == "" else f"holds {as_text(self.cells[row])[:40]!r}"
        )
        return f"line {self.lines[row]}, column {self.name!r}, {content}"

    def word(self, row: int, pattern: re.Pattern) -> str:
        """The row's cell if it matches and no other row has it, and otherwise nothing."""
        if self.cells.parsed is not None or not pattern.fullmatch(as_text(cell := self.cells[row])):
            return ""
        return as_text(cell) if self.cells.map(lambda other: other == cell).sum() == 1 else ""

    @property
    def leave_out(self) -> str:
        return f"leave the column out with {option('ignore', [self.name])}"

    @property
    def keep(self) -> str:
        return f"say that it is a measurement with {option('numeric', [self.name])}"

    def take(self, rows: np.ndarray) -> "Column":
        """With only the rows at these rising positions."""
        dropped = self.dropped + len(self) - len(rows)
        return replace(self, cells=self.cells.take(rows), lines=self.lines[rows], dropped=dropped)


def option(key: str, names: Sequence[str]) -> str:
    """An option that lists columns, quoted for YAML and then for a shell."""

    def quoted(name: str) -> str:
        is_plain = re.fullmatch(r"[^\W\d][\w ()/.%-]*", name) and yaml.safe_load(name) == name
        return name if is_plain else json.dumps(name, ensure_ascii=False)

    listed = f"[{', '.join(map(quoted, names))}]"
    return f"--data.{key} {shlex.quote(listed)}"


def find_columns(sheet: Sheet, header: bool | None, screen: bool = True) -> list[Column]:
    """The columns that are not empty. Those without a name are called `column 1` and so on.

    With `screen`, a first row of numbers is not taken for a sample if it looks like an axis.
    """
    if not (rows := sheet.head):
        raise DataError("it is empty")
    width = max(statistics.multimode(row.filled for row in rows[:SAMPLE_ROWS]))
    if width < 2:
        raise DataError(
            "it has one column, and a table needs features and a target. "
            "If it has more, pass the character between them as --data.separator."
        )
    start = _skip_titles(rows, width)
    if header is None:
        below = rows[start + 1 : start + SAMPLE_ROWS]
        header = _is_header(rows[start], below)
        if screen and not header:
            refuse_axis(rows[start], below)
    if not header:
        # With no header to mark the start, a short row of numbers is a sample that lacks values.
        start = next((at for at in range(start) if _mostly_numbers(rows[at])), start)
    top, body = rows[start], sheet.body(start + header)
    if len(body.lines) < 2:
        raise DataError("it has fewer than two rows of data")
    columns = columns_under(top if header else None, body)
    for column in columns:
        if word := column.word(-1, TOTAL):
            raise DataError(
                f"line {body.lines[-1]} says {word!r}, so it seems to be a summary. Delete it."
            )
    name, count = Counter(column.name for column in columns).most_common(1)[0]
    if count > 1:
        raise DataError(f"line {top.line} names {count} columns {name!r}. Rename all but one.")
    return columns


def columns_under(header: Row | None, body: Body) -> list[Column]:
    """Those that have a name or a value."""
    headings = list(map(heading_of, header.cells)) if header else []
    if header:
        _refuse_long_rows(body, header)
    lacking = [Cells.of([""] * len(body.lines)) for _ in headings[len(body.columns) :]]
    columns = []
    for at, cells in enumerate(body.columns + lacking):
        heading = headings[at] if at < len(headings) else "" if header else None
        if heading or not cells.is_empty:
            columns.append(Column(heading or f"column {at + 1}", cells, body.lines, heading))
    return columns


def heading_of(cell: Cell) -> str:
    return " ".join(as_text(cell).split())


def _mostly_numbers(row: Row) -> bool:
    return 2 * sum(map(is_number, row.cells)) > row.filled


def _skip_titles(rows: list[Row], width: int) -> int:
    """The position of the first row that is as wide as the table: its header or first sample."""
    start = next(at for at, row in enumerate(rows) if row.filled >= width)
    if start == 0:
        return 0
    # A header that leaves some columns unnamed, such as an index, is narrower than its data.
    above = rows[start - 1]
    if above.filled > max(1, width / 2):
        names, values = _votes(rows[start], rows[start + 1 : start + SAMPLE_ROWS])
        if values >= names:
            return start - 1
    return start


def _votes(row: Row, below: list[Row]) -> tuple[int, int]:
    """How many cells of a row look like names, and how many like the values below them."""
    names = values = 0
    for cell, cells in zip(row.cells, transpose(below, len(row.cells)), strict=False):
        known = [other for other in cells if not is_missing(other)]
        if is_missing(cell) or not known:
            continue
        if 2 * sum(map(is_number, known)) > len(known):
            fits = is_number(cell)
        elif cell in known or 2 * len(set(known)) <= len(known):
            fits = cell in known
        else:
            continue  # Where most values are new, one more new one says nothing.
        names, values = names + (not fits), values + fits
    return names, values


def _is_header(row: Row, below: list[Row]) -> bool:
    names, values = _votes(row, below)
    if names > values or not values:
        return True
    if names or _counts_up(row):
        raise _header_in_doubt(row)
    return False


def _header_in_doubt(row: Row) -> DataError:
    return DataError(
        f"line {row.line} could hold the columns' names or a sample. "
        "Pass --data.header true if it holds names, and false if not."
    )


def refuse_axis(row: Row, below: list[Row]) -> None:
    """Numbers that rise or fall, unlike the rows below, may be names: wavelengths, or depths."""
    width, first = len(row.cells), np.array([_number(c) for c in row.cells if is_number(c)])
    spans = slice(None), slice(-1), slice(1, None)  # the target's name may be any number
    if not any(_is_monotone(first[span]) for span in spans):
        return
    table = np.array([[*map(_number, r.cells), *[np.nan] * width][:width] for r in [row, *below]])
    table = table[:, ~np.isnan(table[0])]
    for span in spans:
        top, rest = table[0, span], table[1:, span]
        rest = rest[np.isfinite(rest).all(axis=1)]
        if len(top) < 3 or len(rest) < 3 or not _is_monotone(top):
            continue
        low, high = rest.min(axis=0), rest.max(axis=0)
        margin = (high - low) * max(1, 30 / len(rest))
        is_far = ((top < low - margin) | (top > high + margin)).mean() > 0.5
        if is_far or (len(top) >= 6 and _is_monotone(rest).mean() < 0.05):
            raise _header_in_doubt(row)


def _number(cell: Cell) -> float:
    numbers = parse(cell, "."), parse(cell, ",")
    return next((number for number in numbers if number is not None), np.nan)


def _is_monotone(rows: np.ndarray) -> np.ndarray:
    return np.abs(np.sign(np.diff(rows)).sum(axis=-1)) == rows.shape[-1] - 1


def _counts_up(row: Row) -> bool:
    """Whole numbers in even steps may be names: years, wavelengths, or pandas' 0, 1, 2."""
    texts = [as_text(cell) for cell in row.cells if cell != ""]
    if len(texts) < 3 or not all(re.fullmatch(r"\d{1,9}", text) for text in texts):
        return False
    steps = {after - before for before, after in itertools.pairwise(map(int, texts))}
    return len(steps) == 1 and min(steps) > 0


def _refuse_long_rows(body: Body, header: Row) -> None:
    beyond = [cells for cells in body.columns[len(header.cells) :] if not cells.is_empty]
    if beyond:
        row = min(cells.map(lambda cell: cell != "").argmax() for cells in beyond)
        raise DataError(
            f"line {body.lines[row]} has more cells than the header on line {header.line}. "
            "Name every column, and put quotes around a cell that holds the separator."
        )
