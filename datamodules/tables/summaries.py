"""Rows of statistics under a table, which are no samples: known by their labels or their values."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from zoo.data.tables.columns import TOTAL, Column
from zoo.data.tables.numbers import MAX_MAGNITUDE, Decimal, is_number
from zoo.errors import DataError
from zoo.runtime.documents import Document

MAX_ROWS = 12
"""A summary is looked for in so many last rows."""
MIN_SAMPLES = 5
MAX_CHANCE, MAX_LABELLED_CHANCE = 1e-5, 0.05
"""A row is a summary if a sample would come as near a statistic with at most this probability."""

_QUANTILES = {
    "minimum": 0,
    "maximum": 1,
    "median": 0.5,
    "lower quartile": 0.25,
    "upper quartile": 0.75,
}
_MOMENTS = "sum", "mean", "standard deviation", "variance", "standard error", "count"
_MIXED = "sum or mean"
"""A spreadsheet's last row may add up its amounts and average its prices."""
_STATISTIC = re.compile(
    rf"{TOTAL.pattern}|(avg|median|minimum|maximum|variance|st(d|andard)?[. _]*(dev|err)[\w.]*"
    r"|summe|gesamt|mittelwert|durchschnitt|moyenne|somme|promedio)[.:]?",
    re.I,
)
_SHORT = re.compile(r"(s\.?d|std|sem?|var|cv|min|max|n|count|range|mode|[257][05] ?%)[.:]?", re.I)
"""These may be a sample's name too: a person called Max, or South Dakota."""


def refuse_summary(columns: Sequence[Column], used: Sequence[Column], decimal: Decimal) -> None:
    """Refuse rows of statistics under the samples.

    Args:
        columns: All columns, any of which may hold the statistics' names.
        used: Those whose numbers would be trained on.
        decimal: Their decimal mark.
    """
    lines = columns[0].lines
    last = range(max(1, len(lines) - MAX_ROWS), len(lines))
    labelled = set()
    for column in columns:
        names = {row: column.word(row, _STATISTIC) or column.word(row, _SHORT) for row in last}
        labelled |= {row for row in last if names[row]}
        block = [row for row in last if all(names[below] for below in range(row, last.stop))]
        if any(_STATISTIC.fullmatch(names[row]) for row in block):
            raise _refusal(lines[block[0]], f"says {names[block[0]]!r}")

    measured = [
        _Numbers(column.cells.numbers(decimal))
        for column in used
        if any(map(is_number, column.cells.head))
    ]
    measured = [numbers for numbers in measured if not numbers.counts_rows]
    for start in range(max(MIN_SAMPLES, last.start), last.stop):
        for row in range(start, last.stop):
            filled = [numbers for numbers in measured if abs(numbers.values[row]) <= MAX_MAGNITUDE]
            fitting = [
                name
                for name in (*_MOMENTS, *_QUANTILES, _MIXED)
                if all(numbers.has(name, row, start) for numbers in filled)
            ]
            if not fitting and row not in labelled:
                break
            limit = MAX_LABELLED_CHANCE if row in labelled else MAX_CHANCE
            for name in fitting:
                if _chance(filled, name, row, start) <= limit:
                    raise _refusal(lines[row], f"holds the {name} of each column of numbers")


def _refusal(line: int, evidence: str) -> DataError:
    return DataError(
        f"line {line} {evidence}, so it seems to be a summary. Delete all rows of statistics, "
        "or pass --data.screen false if they are samples."
    )


class _Numbers:
    """A column, whose samples are the rows above `start`. NaN is a cell without a number."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, last = values, values[-4 * MAX_ROWS :]
        self.counts_rows = bool((last[1:] == last[:-1] + 1).all())
        """Row numbers run on beside a summary."""
        self._moments: dict[int, Document] = {}

    @cached_property
    def _known(self) -> np.ndarray:
        is_known = np.abs(self.values) <= MAX_MAGNITUDE
        return self.values if is_known.all() else self.values[is_known]

    @cached_property
    def _shifted(self) -> np.ndarray:
        """Sums of squares about one of the values keep their digits."""
        return self._known - self._known[0]

    def samples(self, start: int) -> np.ndarray:
        below = np.count_nonzero(np.abs(self.values[start:]) <= MAX_MAGNITUDE)
        return self._known[: len(self._known) - below]

    def tolerance(self, row: int) -> float:
        """Half a unit of the cell's last digit, or the rounding of a sum in float32."""
        value = float(self.values[row])
        digits = next((digits for digits in range(30) if round(value, digits) == value), 30)
        return 0.5 * 10.0**-digits + (1e-6 if digits > 4 else 1e-12) * abs(value)

    def has(self, name: str, row: int, start: int) -> bool:
        """Whether the row holds that statistic of the samples, to the digits that it shows."""
        if name == _MIXED:
            return self.has("sum", row, start) or self.has("mean", row, start)
        samples, value, tolerance = self.samples(start), self.values[row], self.tolerance(row)
        if (count := len(samples)) < 2:
            return False
        if name in _QUANTILES:
            rank = _QUANTILES[name] * (count - 1)
            if (below := np.count_nonzero(samples < value - tolerance)) > np.ceil(rank):
                return False
            if (up_to := np.count_nonzero(samples <= value + tolerance)) <= np.floor(rank):
                return False
            if below <= rank <= up_to - 1:
                return True
            return bool(abs(np.quantile(samples, _QUANTILES[name]) - value) <= tolerance)
        if count not in self._moments:
            shifted = self._shifted[:count]
            mean = shifted.mean()
            variances = max(shifted @ shifted - count * mean**2, 0) / np.array([count - 1, count])
            mean, stds = mean + self._known[0], np.sqrt(variances)
            moments = count * mean, mean, stds, variances, stds / np.sqrt(count), count
            self._moments[count] = dict(zip(_MOMENTS, moments, strict=True))
        return bool(np.any(np.abs(self._moments[count][name] - value) <= tolerance))


def _chance(columns: list[_Numbers], name: str, row: int, start: int) -> float:
    """How often a sample would lie as near the row's values, if its columns were independent."""
    chance, is_near_in_all = 1.0, np.ones(start, bool)
    for numbers in columns:
        samples, value, tolerance = (
            numbers.samples(start),
            numbers.values[row],
            numbers.tolerance(row),
        )
        is_near = np.abs(numbers.values[:start] - value) <= tolerance
        is_near_in_all &= is_near
        spread = max(2.5 * samples.std(), abs(value - samples.mean()), 2 * tolerance)
        share = max(is_near.sum() / len(samples), 2 * tolerance / spread)
        # Common values tell nothing: the corner of a grid, or the middle of every rating scale.
        if share < 0.15 and not (name in _QUANTILES and is_near.sum() > 2):
            chance *= share
    return 1.0 if is_near_in_all.any() else chance
