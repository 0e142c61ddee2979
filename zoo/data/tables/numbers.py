"""Numbers as people write them, with either decimal mark."""

import re
from typing import Literal

from zoo.errors import DataError

Cell = str | float
"""Stripped text, or a number that a workbook stores as one."""
Decimal = Literal[".", ","]

MAX_MAGNITUDE = 1e30

_MISSING = re.compile(r"|\?|n/?a|<na>|null|[+-]?(nan|inf|infinity)|#(n/a|name\?|[\w/]+!)", re.I)
_SPACES = " \u00a0\u202f\u2009'\u2019"


def _pattern(decimal: str, thousands: str) -> re.Pattern:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{3}})+)"
    return re.compile(rf"[+\u2212-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?")


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("\u2212", "-", "," + _SPACES),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACES),
}


def check_decimal(decimal: Decimal | None) -> Decimal | None:
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal must be '.' or ',', not {decimal!r}")
    return decimal


def parse(cell: Cell, decimal: Decimal) -> float | None:
    if isinstance(cell, float):
        return cell
    return float(cell.translate(_TO_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(cell) else None


def is_number(cell: Cell) -> bool:
    """Whether it is one under either decimal mark."""
    return isinstance(cell, float) or any(number.fullmatch(cell) for number in _NUMBER.values())


def is_missing(cell: Cell) -> bool:
    return isinstance(cell, str) and bool(_MISSING.fullmatch(cell))


def is_gap(cell: Cell) -> bool:
    """Whether its value is unknown, and may be imputed. No mean stands in for infinity."""
    return is_missing(cell) and "inf" not in str(cell).lower()


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")
