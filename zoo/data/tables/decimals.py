"""Which of the point and the comma is a file's decimal mark."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from zoo.data.tables.numbers import Cell, Decimal, parse
from zoo.errors import DataError

if TYPE_CHECKING:
    from zoo.data.tables.columns import Column


def find_decimal(
    columns: Sequence["Column"],
    may_group: Callable[["Column", Decimal], bool],
    usual: Decimal | None = None,
    mend: str = "Pass the decimal mark: --data.decimal . or --data.decimal ,",
) -> Decimal:
    """The mark of the first number that can be read in one way only, such as 1,5 but not 1,500.

    Args:
        columns: Those that may hold numbers.
        may_group: Whether a mark may group thousands in a column, where no number tells.
        usual: The mark that settles such a doubt, which is otherwise refused.
        mend: The advice of that refusal.
    """
    if shown := _first_shown(column.cells.head for column in columns)[0]:
        return shown
    # Plain numbers whose mark cannot group are read as text only if another column is in doubt.
    marked = [column for column in columns if column.cells.parsed is None or column.cells.decimal]
    clear = [c for c in marked if c.cells.decimal and not may_group(c, c.cells.decimal)]
    marks, doubt = {column.cells.decimal or "." for column in clear}, None
    for column in (column for column in marked if column not in clear):
        shown, cell = _first_shown([column.cells.levels])
        if shown:
            return shown
        if cell:
            marks.add(_mark(cell))
            if not doubt and (len(marks) > 1 or may_group(column, _mark(cell))):
                doubt = column, cell
    if not doubt:
        return next(iter(marks), ".")
    if decimal := _first_shown(column.cells.levels for column in clear)[0] or usual:
        return decimal
    where = doubt[0].first(lambda cell: cell == doubt[1])
    raise DataError(f"{where}, whose mark may be for decimals or for thousands. {mend}")


def likely_decimal(columns: Iterable[Iterable[Cell]]) -> Decimal:
    """A guess from some cells of each column, which saves time if it is right."""
    shown, cell = _first_shown(columns)
    return shown or _mark(cell)


def _first_shown(columns: Iterable[Iterable[Cell]]) -> tuple[Decimal | None, str]:
    """The mark that some number shows, and the first cell before it that may be read either way."""
    doubtful = ""
    for cells in columns:
        for cell in cells:
            if isinstance(cell, float) or not ("." in cell or "," in cell):
                continue
            with_point, with_comma = parse(cell, "."), parse(cell, ",")
            if with_point is None and with_comma is None:
                break  # a column of text
            if with_point is None or with_comma is None:
                return "," if with_point is None else ".", doubtful
            if not doubtful or ("," in cell and "," not in doubtful):
                doubtful = cell
    return None, doubtful


def _mark(cell: str) -> Decimal:
    return "," if "," in cell else "."
