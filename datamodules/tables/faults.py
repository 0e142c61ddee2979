"""All that is wrong with a table, in one message, so that one more try is enough."""

from collections.abc import Sequence

import numpy as np

from zoo.data.base import DataError
from zoo.data.tables.columns import Column, option
from zoo.data.tables.numbers import is_missing

SHOWN = 10


class Gaps:
    """The lines that lack a value. A column that is mostly empty is at fault itself instead."""

    def __init__(self, columns: Sequence[Column], labels: Sequence[Column]) -> None:
        """In `labels` only an empty cell is a gap, because NA may be a class."""
        self.rows = np.zeros(len([*columns, *labels][0]), bool)
        """Whether each row lacks a value."""
        self.counts: dict[str, int] = {}
        self.first = ""
        for column in (column for column in [*columns, *labels] if not column.cells.is_plain):
            is_gap = (lambda cell: cell == "") if column in labels else is_missing
            gaps = column.cells.map(is_gap)
            if 0 < 2 * gaps.sum() <= len(column):
                self.rows |= gaps
                self.counts[column.name] = int(gaps.sum())
                self.first = self.first or column.first(is_gap)

    @property
    def among(self) -> str:
        counts = [f"{count:,} in {name!r}" for name, count in self.counts.items()]
        listed = ", ".join(counts[:SHOWN]) + ", ..." * (len(counts) > SHOWN)
        return f"{self.rows.sum():,} of {len(self.rows):,} lines lack a value ({listed})"

    @property
    def fault(self) -> str:
        return (
            f"{self.first}. {self.among}. Fill in the cells, or leave those lines out with "
            "--data.drop_incomplete true."
        )


def refusal(gaps: str, faults: dict[str, str], ignored: list[str], target: str) -> DataError:
    """`faults` are by column. A second --data.ignore replaces the first, so all are listed."""
    lines = list(faults.values())[:SHOWN]
    if len(faults) > SHOWN:
        lines.append(f"{len(faults) - SHOWN:,} more columns have faults.")
    lines += [gaps] if gaps else []
    unwanted = [*ignored, *(name for name in faults if name != target)]
    text = lines[0] if len(lines) == 1 else "\n- ".join(["it has several faults:", *lines])
    if len(unwanted) > max(1, len(ignored)):
        text += f"\nOne option names all columns to leave out: {option('ignore', unwanted)}"
    return DataError(text)
