"""From columns of cells to features and targets. Whatever is in doubt is refused by its line."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.base import DataError
from datamodules.in_memory import Task
from datamodules.tabular.columns import Column, option
from datamodules.tabular.numbers import Decimal, as_text, is_missing, is_number, parse
from datamodules.tabular.rows import Cell

MAX_CATEGORIES = 100
MAX_ONE_HOT_CELLS = 10**8
MAX_NUMBERED_CLASSES = 20
MAX_MAGNITUDE = 1e30

_PLAIN = re.compile(r"[0-9.eE+\-]*")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*)|.*[a-z](Id|ID)")
_COUNTER = re.compile(r"(.*[\W_])?(no|nr|number)\.?|index|idx|row|#|unnamed: \d+", re.I)
_QUANTITY = re.compile(r"[-+(]?([$€£¥] ?-?[\d.,]+|[\d.,]+(\s?[%$€£¥°].?|\s[^\d\s]+|\)))\)?")
_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{2,4}([ T].*)?|\d\d?:\d\d(:[\d.]+)?")


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    codes: np.ndarray


def find_decimal(
    columns: list[Column], separator: str | None, usual: Decimal | None = None
) -> Decimal:
    """The mark of the first number that can be read in one way only, such as 1,5 but not 1,500.

    `usual` settles a doubt.
    """
    doubtful = None
    for column in columns:
        for cell in column.cells:
            if isinstance(cell, float) or not ("." in cell or "," in cell):
                continue
            with_point, with_comma = parse(cell, "."), parse(cell, ",")
            if with_point is None and with_comma is None:
                break  # a column of text
            if with_point is None or with_comma is None:
                return "," if with_point is None else "."
            if doubtful is None and ("," in cell or separator == ";"):
                doubtful = column.first(cell.__eq__)
    if doubtful and usual:
        return usual
    if doubtful:
        raise DataError(
            f"{doubtful}, whose mark may be for decimals or for thousands. "
            "Pass the decimal mark: --data.decimal . or --data.decimal ,"
        )
    return "."


def read_feature(
    column: Column, decimal: Decimal, categorical: bool, numeric: bool
) -> np.ndarray | Labels:
    values = _labels(column) if categorical else _read(column, decimal, numeric)
    if isinstance(values, Labels) and len(values.names) * len(values.codes) > MAX_ONE_HOT_CELLS:
        raise DataError(
            f"column {column.name!r} has {len(values.names):,} labels in {len(values.codes):,} "
            f"rows, too many for one-hot. Merge the rare ones, or {column.leave_out}."
        )
    return values


def encode_features(features: Sequence[np.ndarray | Labels]) -> np.ndarray:
    """Side by side: a column for numbers, and one-hot columns for labels."""
    parts = [
        values.codes[:, None] == np.arange(len(values.names))
        if isinstance(values, Labels)
        else values[:, None]
        for values in features
    ]
    return np.hstack(parts, dtype=np.float64)


def encode_target(
    column: Column, decimal: Decimal, categorical: bool, numeric: bool, task: Task | None
) -> np.ndarray | Labels:
    """Labels for classification, or [n, 1] numbers for regression."""
    if categorical and "" in column.cells:
        raise DataError(f"{column.first(lambda cell: cell == '')}, and a class needs a name.")
    values = _labels(column) if categorical else _read(column, decimal, numeric)
    if isinstance(values, Labels):
        if task == "regression":
            raise DataError(
                f"{column.first(lambda _: True)}, which is a label, and regression needs numbers. "
                "Pass --data.task classification, or another --data.target."
            )
    else:
        levels, codes = np.unique(values, return_inverse=True)
        few = len(levels) <= min(MAX_NUMBERED_CLASSES, max(2, len(values) // 3))
        if task == "classification" or (task is None and few and _whole(levels)):
            values = Labels(tuple(map(as_text, levels.tolist())), codes)
            if 2 * len(levels) > max(len(codes), 10):
                raise DataError(
                    f"column {column.name!r} has {len(levels)} values in {len(codes)} rows, too "
                    "many for classes. Pass --data.task regression, or another --data.target."
                )
    if len(values.names if isinstance(values, Labels) else np.unique(values)) < 2:
        raise DataError(
            f"column {column.name!r} has the same value in every row. Pass another --data.target."
        )
    return values if isinstance(values, Labels) else values[:, None]


def _read(column: Column, decimal: Decimal, numeric: bool) -> np.ndarray | Labels:
    """A column is all numbers or all text. `numeric` vouches that it is a measurement."""
    if column.heading == "" and not numeric:
        raise DataError(
            f"{column.name} has no name in the header, as a saved index has none. "
            f"Name it, or {column.leave_out}."
        )
    numbers = read_numbers(column, decimal)
    if numbers is not None:
        if (np.abs(numbers) > MAX_MAGNITUDE).any():
            where = column.first(lambda cell: abs(parse(cell, decimal) or 0) > MAX_MAGNITUDE)
            raise DataError(f"{where}, which is beyond {MAX_MAGNITUDE:g}. Correct or rescale it.")
        if not numeric:
            _refuse_identifier(column, numbers)
        return numbers

    distinct = set(column.cells)
    as_labels = f"read the column as labels with {option('categorical', [column.name])}"
    if any(map(is_missing, distinct)):
        raise DataError(
            f"{column.first(is_missing)}, and {sum(map(is_missing, column.cells)):,} of its "
            f"{len(column.cells):,} cells have no value. Fill them in, or {column.leave_out}."
        )
    if all(map(is_number, distinct)):
        raise DataError(
            f"{column.first(lambda cell: parse(cell, decimal) is None)}, but the decimal mark is "
            f"{decimal!r}. Use one mark throughout, and pass it as --data.decimal."
        )
    if count := sum(map(is_number, column.cells)):
        mostly_numbers = 2 * count >= len(column.cells)
        raise DataError(
            f"{column.first(lambda cell: is_number(cell) != mostly_numbers)} among "
            f"{'numbers' if mostly_numbers else 'text'}. "
            f"Correct it, {as_labels}, or {column.leave_out}."
        )
    for pattern, kind in (_QUANTITY, "a number with a unit"), (_DATE, "a date or a time"):
        if all(pattern.fullmatch(as_text(cell)) for cell in distinct):
            raise DataError(
                f"{column.first(bool)}, {kind}. "
                f"Write plain numbers, {as_labels}, or {column.leave_out}."
            )
    if numeric:
        raise DataError(f"{column.first(bool)}, but the column is in --data.numeric. Take it out.")
    labels = _labels(column)
    if len(labels.names) > min(MAX_CATEGORIES, max(len(column.cells) // 2, 5)):
        raise DataError(
            f"column {column.name!r} has {len(labels.names)} different texts in "
            f"{len(column.cells)} rows, like an identifier. "
            f"Either {column.leave_out}, or {as_labels}."
        )
    spellings: dict[str, str] = {}
    for name in labels.names:
        if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            raise DataError(
                f"{_first_label(column, other)}, and {_first_label(column, name)}. "
                f"Spell them alike or, if they differ, {as_labels}."
            )
    return labels


def read_numbers(column: Column, decimal: Decimal) -> np.ndarray | None:
    try:
        # Cells in Python's own spelling, as nearly all are, are converted in one call.
        if decimal == "." and _PLAIN.fullmatch("".join(column.cells)):  # type: ignore[arg-type]
            return np.array(column.cells, dtype=np.float64)
    except (TypeError, ValueError):
        pass
    numbers = {cell: parse(cell, decimal) for cell in set(column.cells)}
    return None if None in numbers.values() else np.array([numbers[cell] for cell in column.cells])


def as_label(cell: Cell) -> str:
    """Texts that look alike are one label, however their accents and spaces are encoded."""
    return " ".join(unicodedata.normalize("NFKC", as_text(cell)).split())


def _first_label(column: Column, name: str) -> str:
    return column.first(lambda cell: as_label(cell) == name)


def _labels(column: Column) -> Labels:
    texts = list(map(as_label, column.cells))
    names = sorted(set(texts), key=lambda name: (name.casefold(), name))
    codes = {name: code for code, name in enumerate(names)}
    return Labels(tuple(names), np.array([codes[text] for text in texts]))


def _refuse_identifier(column: Column, numbers: np.ndarray) -> None:
    """In a file that is sorted by its target, a row's number gives the answer away."""
    if not _whole(numbers):
        return
    if column.heading is None:
        from_start = 0 <= numbers[0] <= 1 + column.dropped and (np.diff(numbers) > 0).all()
        suspect = bool(from_start) and _is_consecutive(column, numbers)
    elif _COUNTER.fullmatch(column.name):
        suspect = len(np.unique(numbers)) == len(numbers)
    else:
        suspect = bool(_IDENTIFIER.fullmatch(column.name))
    if suspect:
        raise DataError(
            f"column {column.name!r} looks like an identifier, which a model could learn by heart. "
            f"Either {column.leave_out}, or {column.keep}."
        )


def _is_consecutive(column: Column, numbers: np.ndarray) -> bool:
    """Whether they are consecutive in some order, but for the dropped rows."""
    rows, steps = len(numbers) + column.dropped, np.diff(np.sort(numbers))
    return bool(rows >= 10 and _whole(steps) and steps.all() and steps.sum() < rows)


def _whole(numbers: np.ndarray) -> bool:
    return bool((numbers == numbers.round()).all())
