"""From columns of cells to features and targets. Whatever is in doubt is refused by its line."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from zoo.data.statistics import column_statistics, plain_statistics
from zoo.data.steps import Standardise, Task
from zoo.data.tables.columns import Column, option
from zoo.data.tables.numbers import (
    MAX_MAGNITUDE,
    Cell,
    Decimal,
    as_text,
    is_gap,
    is_missing,
    is_number,
    parse,
)
from zoo.errors import DataError
from zoo.runtime.documents import Document

MAX_CATEGORIES = 100
MAX_ONE_HOT_CELLS = 10**8
MAX_NUMBERED_CLASSES = 20
_BLOCK_ROWS = 4096

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*)|.*[a-z](Id|ID)")
_COUNTER = re.compile(r"(.*[\W_])?(no|nr|number)\.?|index|idx|row|#|unnamed: \d+", re.I)
_QUANTITY = re.compile(r"[-+(]?([$€£¥] ?-?[\d.,]+|[\d.,]+(\s?[%$€£¥°].?|\s[^\d\s]+|\)))\)?")
_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{2,4}([ T].*)?|\d\d?:\d\d(:[\d.]+)?")


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    codes: np.ndarray


@dataclass(frozen=True)
class OneHot:
    """Turns a batch's codes of labels into a column of 0 or 1 for each label.

    A table is held with one column for each feature, which may take a hundredth of the memory.
    NaN is a gap, and stays one in all of its feature's columns.
    """

    labels: tuple[int, ...]
    """How many each feature has. A column of numbers has none."""
    marked: tuple[int, ...] = ()
    """The features of numbers that have gaps. Each has a last column more, which is 1 at those."""

    @classmethod
    def of(cls, features: Sequence[Document]) -> Self:
        """From the `features` of a `TablePreparation`."""
        labels = tuple(len(feature["labels"] or ()) for feature in features)
        return cls(labels, tuple(at for at, each in enumerate(features) if each.get("has_gaps")))

    @cached_property
    def is_label(self) -> Tensor:
        return torch.tensor(self.labels) > 0

    @cached_property
    def bounds(self) -> Tensor:
        """Where each feature's columns start, and where the last end."""
        return torch.tensor([0, *(count or 1 for count in self.labels)]).cumsum(0)

    def __call__(self, x: Tensor) -> Tensor:
        columns = x
        if any(self.labels):
            columns = x.new_zeros(len(x), int(self.bounds[-1])).scatter_(1, *self._entries(x))
            columns = self._with_gaps(columns, x, torch.nan)
        return torch.cat([columns, self._marks(x)], 1) if self.marked else columns

    def standardised(self, x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """`Impute(mean, std)(self(x))`, with no arithmetic for each 0."""
        places, values = self._entries(x)
        zeros = Standardise(mean, std)(torch.zeros_like(mean)).expand(len(x), -1)
        columns = zeros.scatter(1, places, Standardise(mean[places], std[places])(values))
        end = int(self.bounds[-1])
        columns[:, end:] = Standardise(mean[end:], std[end:])(self._marks(x))
        self._with_gaps(columns[:, :end], x, 0)
        return columns

    def _marks(self, x: Tensor) -> Tensor:
        return x[:, list(self.marked)].isnan().to(x.dtype)

    def _with_gaps(self, columns: Tensor, x: Tensor, value: float) -> Tensor:
        """Write a value into all columns of each gap of x."""
        if (gaps := x.isnan()).any():
            columns.masked_fill_(gaps.repeat_interleave(self.bounds.diff(), 1), value)
        return columns

    def _entries(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The column that each feature fills, and its value there."""
        codes = x.where(self.is_label, 0).nan_to_num_().long()
        return self.bounds[:-1] + codes, x.masked_fill(self.is_label, 1)

    def statistics(self, x: Tensor, screen: bool) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of each column of `self(x)`, which is not formed.

        Those of a feature with gaps are of its known values.
        """
        means, stds, measure = [], [], column_statistics if screen else plain_statistics
        statistics = measure(x)
        for at in self.marked:
            known = x[~x[:, at].isnan(), at, None]
            own = measure(known) if len(known) else torch.zeros(2, 1)
            statistics[0][at], statistics[1][at] = own[0][0], own[1][0]
        for codes, count, mean, std in zip(x.T, self.labels, *statistics, strict=True):
            if count:
                mean = codes.long().bincount(minlength=count).double() / len(codes)
                std = (mean * (1 - mean)).sqrt()
                std = std if screen else std.masked_fill(std == 0, 1)
            means.append(mean)
            stds.append(std)
        if self.marked:
            mean, std = measure(self._marks(x))
            means, stds = [*means, mean], [*stds, std]
        return torch.hstack(means), torch.hstack(stds)


class Impute(Standardise):
    """Standardise, and give each gap the training mean, which is then 0."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x).masked_fill_(x.isnan(), 0)


def read_feature(
    column: Column, decimal: Decimal, categorical: bool, numeric: bool, imputes: bool
) -> np.ndarray | Labels:
    """If it `imputes`, a gap is NaN among numbers, and the empty label among labels."""
    read = _read_around_gaps if imputes and not column.cells.is_plain else _read
    values = _labels(column) if categorical else read(column, decimal, numeric)
    if isinstance(values, Labels) and len(values.names) * len(values.codes) > MAX_ONE_HOT_CELLS:
        raise DataError(
            f"column {column.name!r} has {len(values.names):,} labels in {len(values.codes):,} "
            f"rows, too many for one-hot. Merge the rare ones, or {column.leave_out}."
        )
    return values


def encode_features(features: Sequence[np.ndarray | Labels]) -> Tensor:
    """`[n, features]` in float64: numbers as they are, and labels as their codes."""
    parts = [values.codes if isinstance(values, Labels) else values for values in features]
    x = np.empty((len(parts[0]), len(parts)))
    for start in range(0, len(x), _BLOCK_ROWS):  # a block's rows stay in the cache
        rows = slice(start, start + _BLOCK_ROWS)
        x[rows] = np.array([part[rows] for part in parts]).T
    return torch.from_numpy(x)


def encode_target(
    column: Column, decimal: Decimal, categorical: bool, numeric: bool, task: Task | None
) -> np.ndarray | Labels:
    """Labels for classification, or [n, 1] numbers for regression."""
    if categorical and "" in column.cells.levels:
        raise DataError(f"{column.first(lambda cell: cell == '')}, and a class needs a name.")
    values = _labels(column) if categorical else _read(column, decimal, numeric)
    if isinstance(values, Labels):
        if task == "regression":
            raise DataError(
                f"{column.first(lambda _: True)}, which is a label, and regression needs numbers. "
                "Pass --data.task classification, or another --data.target."
            )
    elif task == "classification" or (task is None and _whole(values)):
        levels = np.unique(values)
        if task or len(levels) <= min(MAX_NUMBERED_CLASSES, max(2, len(values) // 3)):
            if 2 * len(levels) > max(len(values), 10):
                raise DataError(
                    f"column {column.name!r} has {len(levels)} values in {len(values)} rows, too "
                    "many for classes. Pass --data.task regression, or another --data.target."
                )
            values = Labels(tuple(map(as_text, levels.tolist())), levels.searchsorted(values))
    if np.ptp(values.codes if isinstance(values, Labels) else values) == 0:
        raise DataError(
            f"column {column.name!r} has the same value in every row. Pass another --data.target."
        )
    return values if isinstance(values, Labels) else values[:, None]


def _read_around_gaps(column: Column, decimal: Decimal, numeric: bool) -> np.ndarray | Labels:
    gaps = column.cells.map(is_gap)
    # Text in a few rows is a remark, which often tells of the target.
    is_remark = 2 * gaps.sum() > len(column) and not any(map(is_number, column.cells.levels))
    if is_remark or not gaps.any():
        return _read(column, decimal, numeric)
    known = _read(column.take(np.flatnonzero(~gaps)), decimal, numeric)
    if isinstance(known, Labels):
        (codes := np.zeros(len(column), int))[~gaps] = known.codes + 1
        return Labels(("", *known.names), codes)
    (numbers := np.full(len(column), np.nan))[~gaps] = known
    return numbers


def _read(column: Column, decimal: Decimal, numeric: bool) -> np.ndarray | Labels:
    """A column is all numbers or all text. `numeric` vouches that it is a measurement."""
    if column.heading == "" and not numeric:
        raise DataError(
            f"{column.name} has no name in the header, as a saved index has none. "
            f"Name it, or {column.leave_out}."
        )
    # A text column's first cell spares the parsing of the others.
    numbers = column.cells.numbers(decimal) if all(map(is_number, column.cells.head[:1])) else None
    if numbers is not None and not np.isnan(largest := max(numbers.max(), -numbers.min())):
        if largest > MAX_MAGNITUDE:
            where = column.first(lambda cell: abs(parse(cell, decimal) or 0) > MAX_MAGNITUDE)
            raise DataError(f"{where}, which is beyond {MAX_MAGNITUDE:g}. Correct or rescale it.")
        if not numeric:
            _refuse_identifier(column, numbers)
        return numbers

    distinct = column.cells.levels
    as_labels = f"read the column as labels with {option('categorical', [column.name])}"
    if any(map(is_missing, distinct)):
        raise DataError(
            f"{column.first(is_missing)}, and {column.cells.map(is_missing).sum():,} of its "
            f"{len(column):,} cells have no value. Fill them in, or {column.leave_out}."
        )
    if all(map(is_number, distinct)):
        raise DataError(
            f"{column.first(lambda cell: parse(cell, decimal) is None)}, but the decimal mark is "
            f"{decimal!r}. Use one mark throughout, and pass it as --data.decimal."
        )
    if any(map(is_number, distinct)):
        mostly_numbers = 2 * column.cells.map(is_number).sum() >= len(column)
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
    if len(labels.names) > min(MAX_CATEGORIES, max(len(column) // 2, 5)):
        raise DataError(
            f"column {column.name!r} has {len(labels.names)} different texts in "
            f"{len(column)} rows, like an identifier. "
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


def as_label(cell: Cell) -> str:
    """Texts that look alike are one label, however their accents and spaces are encoded."""
    return " ".join(unicodedata.normalize("NFKC", as_text(cell)).split())


def _first_label(column: Column, name: str) -> str:
    return column.first(lambda cell: as_label(cell) == name)


def _labels(column: Column) -> Labels:
    texts = {cell: as_label(cell) for cell in column.cells.levels}
    names = sorted(set(texts.values()), key=lambda name: (name.casefold(), name))
    codes = {name: code for code, name in enumerate(names)}
    return Labels(tuple(names), column.cells.map(lambda cell: codes[texts[cell]], int))


def _refuse_identifier(column: Column, numbers: np.ndarray) -> None:
    """In a file that is sorted by its target, a row's number gives the answer away."""
    if column.heading is None:
        from_start = 0 <= numbers[0] <= 1 + column.dropped and (np.diff(numbers) > 0).all()
        suspect = bool(from_start) and _is_consecutive(column, numbers)
    elif _COUNTER.fullmatch(column.name):
        suspect = len(np.unique(numbers)) == len(numbers)
    else:
        suspect = bool(_IDENTIFIER.fullmatch(column.name))
    if suspect and _whole(numbers):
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
